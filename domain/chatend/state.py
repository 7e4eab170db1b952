"""`Chatend`, the read-only face of a session's state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Any

from kcode_session_history.domain import times
from kcode_session_history.domain.chatend.aggregate import (
    INGRESS_PERCENT,
    INGRESS_START_PERCENT,
    LIVE_PERCENT,
    Aggregate,
)
from kcode_session_history.domain.chatend.boxes import (
    BoxContent,
    BoxOwner,
    BoxRepresentation,
    BoxState,
)
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import Event, PendingKind, ToolInvoked
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId, PendingId
from kcode_session_history.domain.chatend.ledger import Box, Ledger
from kcode_session_history.domain.chatend.metadata import SessionMetadata
from kcode_session_history.domain.chatend.projection import ContextProjection, SessionStatus
from kcode_session_history.domain.chatend.read_only import DictView, ListView
from kcode_session_history.domain.chatend.tool_slots import ToolState, tool_state
from kcode_session_history.domain.checks import (
    adapter,
    require_count,
    require_list,
    require_mapping,
    validating,
)
from kcode_session_history.domain.errors import InvalidInputError, NotFoundError
from kcode_session_history.domain.messages import export
from kcode_session_history.domain.messages.formats.dialects import MessageFormat, require_format
from kcode_session_history.domain.messages.transcript import transcript_of


class Chatend:
    """A session's events, its boxes, and the exact model input that they give.

    Get one from `Session.state`. The footer shows the clock's time, or, in a state that is
    detached from any clock, the time of its last event.
    """

    def __init__(self, aggregate: Aggregate, clock: Callable[[], str] | None = None) -> None:
        self._aggregate: Callable[[], Aggregate] = lambda: aggregate
        self._clock = clock

    @property
    def metadata(self) -> SessionMetadata:
        """The session's identity, with its current kind and context size."""
        return self._ledger.metadata

    @property
    def next_id(self) -> EventId:
        """The ID that the next event gets."""
        return len(self._ledger.events) + 1

    @property
    def events(self) -> Sequence[Event]:
        """Every event, oldest first."""
        return ListView(self._ledger.events)

    @property
    def boxes(self) -> Mapping[BoxId, BoxState]:
        """Every box, retired ones too, in ascending order."""
        return DictView(self._ledger.boxes, Box.snapshot, self._aggregate().lock)

    @property
    def pending(self) -> Mapping[PendingId, PendingKind]:
        """Every pending node and object."""
        return DictView(self._ledger.pending, PendingKind, self._aggregate().lock)

    @property
    def tools(self) -> Mapping[str, ToolState]:
        """The slots of each tool that owns a box."""
        ledger = self._ledger
        return DictView(ledger.tool_boxes, partial(tool_state, ledger), self._aggregate().lock)

    @property
    def tool_layouts(self) -> Mapping[str, Sequence[BoxId]]:
        """The boxes that each tool shows together."""
        return DictView(self._ledger.layouts, list, self._aggregate().lock)

    @property
    def source_terminated(self) -> bool:
        """Whether the source conversation has ended."""
        return self._ledger.source_terminated

    @property
    def history_ingress_started(self) -> bool:
        """Whether ingress has begun."""
        return self._ledger.history_ingress_started

    @property
    def completed_session_object(self) -> str | None:
        """The archive ID that a `session_completed` event or `mark_completed` gave."""
        return self._ledger.completed_session_object

    @property
    def live_context_limit(self) -> int:
        """70% of the context size: the limit of a live session."""
        return self._aggregate().limit(LIVE_PERCENT)

    @property
    def forced_ingress_context_limit(self) -> int:
        """75% of the context size: past it, a live session should be ended."""
        return self._aggregate().limit(INGRESS_START_PERCENT)

    @property
    def ingress_initial_context_limit(self) -> int:
        """75% of the context size: the most that ingress should start with."""
        return self._aggregate().limit(INGRESS_START_PERCENT)

    @property
    def ingress_context_limit(self) -> int:
        """The whole context size: the ceiling of ingress."""
        return self._aggregate().limit(INGRESS_PERCENT)

    @property
    def active_context_limit(self) -> int:
        """The ingress limit for the two ingress kinds, and the live limit for all others."""
        return self._aggregate().active_limit()

    @property
    def message_format(self) -> MessageFormat | None:
        """The format of the newest active message, or `None`."""
        with transcript_of(self._aggregate()) as transcript:
            return transcript.newest_format()

    def event(self, event_id: EventId) -> Event | None:
        """Get an event, or `None`."""
        events = self._ledger.events
        known = 1 <= require_count(event_id, "event_id") <= len(events)
        return events[event_id - 1] if known else None

    def box_state(self, box_id: BoxId) -> BoxState | None:
        """Get a box, or `None`."""
        return self.boxes.get(require_count(box_id, "box_id"))

    def active_boxes(self) -> Iterator[BoxState]:
        """Go through the boxes that are not retired, in ascending order."""
        return (box for box in self.boxes.values() if box.active)

    def unfinished_tools(self) -> list[ToolInvoked]:
        """List the tool calls that have no completion yet."""
        with self._aggregate().lock:
            return self._ledger.calls.all()

    def render(self) -> str:
        """Give the exact model input."""
        return self._aggregate().render(self._now())

    def projection(self) -> ContextProjection:
        """Give the model input in parts, with its sizes."""
        return self._aggregate().projection(self._now())

    def status(self) -> SessionStatus:
        """Give the sizes, usage and cost. Its time does not grow with the session."""
        return self._aggregate().status(self._now())

    def messages(self, format: MessageFormat) -> list[Any]:
        """Give the context as a provider's messages. A call is only there with its result."""
        with transcript_of(self._aggregate()) as transcript:
            return export.Export(transcript, require_format(format)).messages()

    def request(self, format: MessageFormat) -> dict[str, Any]:
        """Give `messages` as keywords for the provider's SDK, with Anthropic's `system` apart."""
        return export.request(self.messages(format), format)

    def stored_messages(self, last: int | None = None) -> list[Any]:
        """Give the active messages, or the last few, as shown: none converted, none left out."""
        with transcript_of(self._aggregate()) as transcript:
            return transcript.items(None if last is None else require_count(last, "last"))

    def stored_message_ids(self, last: int | None = None) -> list[BoxId]:
        """List the box of each of `stored_messages`."""
        with transcript_of(self._aggregate()) as transcript:
            return transcript.box_ids(None if last is None else require_count(last, "last"))

    def projection_with_new_boxes(
        self,
        boxes: Iterable[tuple[str, BoxOwner, BoxContent | str]],
        *,
        updates: Mapping[BoxId, BoxContent | str] | None = None,
        recorded_at: str | datetime = "preview",
    ) -> ContextProjection:
        """Preview the context with more boxes, each `(name, owner, content)`, and then updates."""

        def decide(draft: Draft) -> None:
            for box in require_list(boxes, "boxes"):
                if not isinstance(box, tuple | list) or len(box) != 3:
                    raise InvalidInputError("each of boxes must be (name, owner, content)")
                draft.create_box(*box)
            changes = {} if updates is None else require_mapping(updates, "updates")
            for box_id in sorted(require_count(key, "a box ID") for key in changes):
                draft.update_box(box_id, changes[box_id])

        return self._preview(decide, times.time_text(recorded_at, "recorded_at"))

    def projection_with_box_representations(
        self, desired: Mapping[BoxId, BoxRepresentation]
    ) -> ContextProjection:
        """Preview what `Session.apply_box_representations` would give."""
        return self._preview(lambda draft: draft.apply_representations(desired), "preview")

    def at(self, event_id: EventId) -> "Chatend":
        """Give a detached copy as of an event. At 0 it is empty."""
        if require_count(event_id, "event_id") >= self.next_id:
            raise NotFoundError(f"event {event_id} does not exist")
        aggregate = self._aggregate()
        past = Aggregate(aggregate.initial_metadata, aggregate.pricing)
        return Chatend(past.apply(aggregate.ledger.events[:event_id]))

    def to_dict(self) -> dict[str, Any]:
        """Give the whole state as JSON, in the form that the Rust implementation uses."""
        with self._aggregate().lock:
            return {
                "metadata": _json(SessionMetadata, self.metadata),
                "nextId": self.next_id,
                "events": _json(list[Event], self._ledger.events),
                "boxes": _json(dict[BoxId, BoxState], dict(self.boxes)),
                "pending": _json(dict[str, PendingKind], self._ledger.pending),
                "tools": _json(dict[str, ToolState], dict(self.tools)),
                "toolLayouts": dict(self.tool_layouts),
                "sourceTerminated": self.source_terminated,
                "historyIngressStarted": self.history_ingress_started,
                "completedSessionObject": self.completed_session_object,
            }

    def __repr__(self) -> str:
        return f"<Chatend {self.metadata.session_id} with {self.next_id - 1} events>"

    @property
    def _ledger(self) -> Ledger:
        return self._aggregate().ledger

    def _now(self) -> str:
        if self._clock:
            return self._clock()
        # An upload has no time of its own.
        recorded = (event.recorded_at for event in reversed(self._ledger.events))
        text = next(filter(None, recorded), self.metadata.created_at)
        return times.format_time(moment) if (moment := times.parse(text)) else text

    @validating
    def _preview(self, decide: Callable[[Draft], object], recorded_at: str) -> ContextProjection:
        aggregate = self._aggregate()
        with aggregate.lock:
            draft = Draft(aggregate.ledger, recorded_at)
            decide(draft)
            return aggregate.branch(draft.events).projection(self._now())


def detach(state: Chatend) -> None:
    """Keep a state as it is now while its aggregate goes on. It replays only if it is read."""
    live = state._aggregate()
    metadata, pricing = live.initial_metadata, live.pricing
    events, length = live.ledger.events, len(live.ledger.events)
    state._aggregate = cache(lambda: Aggregate(metadata, pricing).apply(events[:length]))


def _json(kind: Any, subject: object) -> Any:
    return adapter(kind).dump_python(subject, mode="json")
