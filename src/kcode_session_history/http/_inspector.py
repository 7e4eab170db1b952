"""The inspector's private routes. Only its page uses them, so they may change with it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Annotated, Any

from eventsourcing.application import LRUCache
from fastapi import APIRouter, Query, Request, Response

from kcode_session_history._reports import edges, gist, owner_name
from kcode_session_history.application.services.queries import SessionView
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.events import (
    BoxChange,
    BoxCreated,
    Event,
    ProviderReceipt,
)
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.tokens import estimate_tokens
from kcode_session_history.domain.control import checkpoints
from kcode_session_history.domain.control.records import Phase
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import LifecycleMachine
from kcode_session_history.http._answers import answer, new_router
from kcode_session_history.http._page import page
from kcode_session_history.http._throttle import Throttle
from kcode_session_history.wiring import SessionHistory

_PLOT_STEPS = 500
_MATCHES = 100
_READS_AT_ONCE = 2
_Count = Annotated[int, Query(ge=0)]


def create_inspector(history: SessionHistory) -> APIRouter:
    """Create the router for the inspector's page and the data that it reads."""
    router = new_router()
    router.get("/")(page)
    throttle = Throttle(_READS_AT_ONCE)
    # A log only grows, so a cached view stays valid for the events that it has.
    views: LRUCache[str, SessionView] = LRUCache(2)
    inputs: LRUCache[tuple[str, int | None], list[tuple[int, bool, str]]] = LRUCache(2)

    def read(session_id: str, at: int | None = None) -> SessionView:
        with suppress(KeyError):
            view = views.get(session_id)
            if view.record.phase is Phase.COMPLETE or (at is not None and at <= len(view.events)):
                return view
        views.put(session_id, view := history.read(session_id))
        return view

    def control(id: str) -> Response:
        record = history.get(id)
        return answer(
            {
                "record": record.changed(state=checkpoints.without_snapshots(record.state)),
                "commands": history.commands(id),
                "stops": history.stops(id),
                "edges": edges(LifecycleMachine),
            }
        )

    def log(id: str, known: int | None) -> Response:
        view = read(id)
        return answer(None if len(view.events) == known else _log(view))

    def model_input(id: str, at: int, shown: int | None) -> Response:
        """Return the model input, minus the first `kept` items, which the page already shows."""
        state = read(id, at).state
        if state is None:
            raise ConflictError(f"session {id} has no chatendMetadata, so it cannot be replayed")
        context = state.at(at).projection()
        items = [(item.box_id, item.marker, item.text) for item in context.items]
        kept = 0
        with suppress(KeyError):
            kept = sum(takewhile(bool, map(eq, items, inputs.get((id, shown), evict=True))))
        inputs.put((id, at), items)
        about = {"footer": context.footer, "status": asdict(context.status)}
        return answer({"kept": kept, "items": items[kept:], **about})

    @router.get("/inspector/find")
    def find(prefix: str) -> Response:
        return answer(history.find_ids(prefix)[:_MATCHES])

    @router.get("/inspector/control")
    async def get_control(request: Request, id: str) -> Response:
        return await throttle.run(request, id, partial(control, id))

    @router.get("/inspector/log")
    async def get_log(request: Request, id: str, known: int | None = None) -> Response:
        return await throttle.run(request, id, partial(log, id, known))

    @router.get("/inspector/input")
    async def get_input(
        request: Request, id: str, at: _Count, shown: int | None = None
    ) -> Response:
        return await throttle.run(request, id, partial(model_input, id, at, shown))

    return router


def _log(view: SessionView) -> dict[str, Any]:
    """Describe a log using arrays, which are far smaller than JSON objects at 10,000 events."""
    events = [
        (event.recorded_at, event.kind.type, gist(event.kind), getattr(event.kind, "box_id", None))
        for event in view.events
    ]
    if view.state is None or view.context is None:
        return {"events": events, "title": _title(view.events), "status": None}
    shown = {item.box_id: item.approximate_tokens for item in view.context.items if not item.marker}
    return {
        "events": events,
        "title": _title(view.events),
        "status": asdict(view.context.status),
        "boxes": [_box(box, shown.get(box.id, 0)) for box in view.state.boxes.values()],
        "sizes": list(_sizes(view.state)),
        "openCalls": [call.tool_name for call in view.state.unfinished_tools()],
    }


def _box(box: BoxState, tokens: int) -> tuple[object, ...]:
    state = box.representation.kind if box.active else "retired"
    hidden = 0 if state == "hydrated" else estimate_tokens(box.canonical.content.text)
    return box.id, box.name, owner_name(box.owner), state, box.stale and box.active, tokens, hidden


def _title(events: Sequence[Event]) -> str | None:
    boxes = (event.kind for event in events if isinstance(event.kind, BoxCreated))
    return next((box.content.text[:200] for box in boxes if box.owner.kind == "user"), None)


def _sizes(state: Chatend) -> Iterator[tuple[int, int, int]]:
    """Yield (event ID, tokens, limit) for each plotted event, in a single replay."""
    events = state.events
    ledger, done = Ledger(state.at(0).metadata), 0
    for event_id in _plotted(events):
        status = Chatend(ledger.apply(events[done:event_id])).status()
        yield event_id, status.current_context_tokens, status.context_limit_tokens
        done = event_id


def _plotted(events: Sequence[Event]) -> list[int]:
    """Choose the events to plot: all of a short log, or even steps and peaks of a long one."""
    step = len(events) // _PLOT_STEPS + 1
    picked = {*range(0, len(events), step), len(events)}
    # The context shrinks only at a change or a receipt, so it peaks just before one.
    for causes in (BoxChange, ProviderReceipt):
        before = (event.id - 1 for event in reversed(events) if isinstance(event.kind, causes))
        picked.update({event_id // step: event_id for event_id in before}.values())
    return sorted(picked)
