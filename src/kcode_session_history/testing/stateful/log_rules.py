"""The rules that write to a session's log: boxes, tools, objects and the seal."""

from contextlib import suppress
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from kcode_session_history import ConflictError, NotFoundError, Session
from kcode_session_history import chatend as c
from kcode_session_history.testing import strategies
from kcode_session_history.testing.differences import require_same
from kcode_session_history.testing.model.model_session import ModelSession
from kcode_session_history.testing.model.refusals import RefusedError, need
from kcode_session_history.testing.stateful import comparing
from kcode_session_history.testing.stateful.two_workers import (
    MOSTLY,
    WORKERS,
    TwoWorkers,
    both,
    must_refuse,
    sessions,
)

_OPEN = sessions(lambda session: not session.log.sealed)
_WITH_BOXES = sessions(lambda session: session.log.active() and not session.log.sealed)
_BOXES = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4, None])
"""An index into a session's boxes, which wraps around. `None` picks a box that does not exist."""
# These are equal in Python, or differ only in key order, so they test the "unchanged" check.
_ALIKE = [1, 1.0, True, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
_CONTENTS = st.sampled_from([c.BoxContent("same", metadata=it) for it in _ALIKE])
_CONTENTS |= strategies.box_contents()
_RESHAPING = ("box_dehydrated", "box_summarized", "box_rehydrated", "capacity_error")
_TOOLS = st.sampled_from(["editor", "browser"])
_CALLS = {
    "tool_instance": _TOOLS,
    "tool_name": st.sampled_from(["read", "call_ktool"]),
    "invocation_id": st.sampled_from([None, "9", "10"]),
}
_SLOTS = st.lists(
    st.tuples(st.sampled_from(["Page", "File"]), _CONTENTS, MOSTLY.map(lambda it: not it)),
    max_size=3,
)


class LogRules(TwoWorkers):
    """Each worker keeps its own handle to each session, so that handles become stale."""

    @rule(
        worker=WORKERS,
        session=_OPEN,
        name=strategies.names(),
        owner=strategies.box_owners(tools=False),
        content=_CONTENTS,
    )
    def create_box(
        self, worker: int, session: int, name: str, owner: c.BoxOwner, content: c.BoxContent
    ) -> None:
        """Add a box."""
        self._write(worker, session, "create_box", name, owner, content)

    @rule(worker=WORKERS, session=_WITH_BOXES, box=_BOXES, contents=st.lists(_CONTENTS, max_size=2))
    def update_box(
        self, worker: int, session: int, box: int | None, contents: list[c.BoxContent]
    ) -> None:
        """Replace a box's content."""
        self._ensure_boxes(worker, session)
        for content in contents:
            self._write(worker, session, "update_box", self._box(session, box), content)

    @rule(
        worker=WORKERS,
        session=_WITH_BOXES,
        box=_BOXES,
        change=st.sampled_from(["summarize_box", "rename_box", "rehydrate_box", "retire_box"]),
        text=strategies.names(),
    )
    def change_box(
        self, worker: int, session: int, box: int | None, change: str, text: str
    ) -> None:
        """Summarize, rename, rehydrate or retire a box."""
        self._ensure_boxes(worker, session)
        arguments = [text] if change in ("summarize_box", "rename_box") else []
        self._write(worker, session, change, self._box(session, box), *arguments)

    @rule(worker=WORKERS, session=_WITH_BOXES, boxes=st.lists(_BOXES, min_size=1, max_size=2))
    def dehydrate_boxes(self, worker: int, session: int, boxes: list[int | None]) -> None:
        """Hide boxes, all or none."""
        self._ensure_boxes(worker, session)
        self._write(worker, session, "dehydrate_boxes", [self._box(session, it) for it in boxes])

    @rule(
        worker=WORKERS,
        session=_WITH_BOXES,
        wishes=st.lists(strategies.box_representations(), min_size=1, max_size=3),
    )
    def apply_box_representations(
        self, worker: int, session: int, wishes: list[c.BoxRepresentation]
    ) -> None:
        """Set the representations of the newest boxes."""
        self._ensure_boxes(worker, session)
        desired = dict(zip(reversed(self._session(session).log.active()), wishes, strict=False))
        self._write(worker, session, "apply_box_representations", desired)

    @rule(
        worker=WORKERS, session=_OPEN, tool=_TOOLS, slots=_SLOTS, step=st.sampled_from([0, 1, -1])
    )
    def apply_tool_slots(
        self,
        worker: int,
        session: int,
        tool: str,
        slots: list[tuple[str, c.BoxContent, bool]],
        step: int,
    ) -> None:
        """Set a tool's slots, and lay them out forwards, backwards or not at all."""
        wanted = [c.ToolSlotInput(f"slot {at}", *slot) for at, slot in enumerate(slots)]
        layout = [slot.slot for slot in wanted if not slot.retired][::step] if step else None
        self._write(worker, session, "apply_tool_slots", tool, wanted, layout_slots=layout)

    @rule(
        worker=WORKERS,
        session=_OPEN,
        calls=st.lists(st.builds(c.ToolInvoked, **_CALLS), max_size=3),
        ends=st.lists(st.builds(c.ToolCompleted, **_CALLS), max_size=2),
    )
    def call_tools(
        self, worker: int, session: int, calls: list[c.ToolInvoked], ends: list[c.ToolCompleted]
    ) -> None:
        """Begin and end tool calls, whether or not they match."""
        for kind in (*calls, *ends):
            self._write(worker, session, "record", kind)

    @rule(worker=WORKERS, session=sessions(lambda it: it.log.calls))
    def repair_unfinished_tools(self, worker: int, session: int) -> None:
        """Close every open call."""
        if not self._session(session).log.sealed:
            self._write(worker, session, "repair_unfinished_tools")

    @rule(
        worker=WORKERS,
        session=_OPEN,
        kind=strategies.standalone_kinds() | st.just(c.HistoryIngressStarted()) | st.none(),
    )
    def record(self, worker: int, session: int, kind: c.EventKind | None) -> None:
        """Record an event that names no box, or with `None` allocate a pending node."""
        if kind is None:
            self._write(worker, session, "allocate_pending_node")
        else:
            self._write(worker, session, "record", kind)

    @rule(worker=WORKERS, session=_OPEN, key=st.sampled_from("ab"), abandoned=st.booleans())
    def write_batch(self, worker: int, session: int, key: str, abandoned: bool) -> None:
        """Create and hide a box in one batch, once for each ID. An exception abandons both."""
        subject = self._session(session)
        log, content = subject.log, c.BoxContent("in a batch")
        if (handle := self._handle(worker, subject)) is None:
            return
        first = log.batch_start(key) or log.next_id
        writes = first == log.next_id and not abandoned

        def predict() -> None:
            if writes:
                need(not log.sealed, "the session is sealed")
                subject.need_writer(worker)

        def call() -> None:
            with suppress(InterruptedError), handle.batch(key) as batch:
                box_id = batch.create_box("Page", c.BoxOwner.USER, content)
                require_same(
                    "the IDs", [box_id, *batch.dehydrate_boxes([box_id])], [first, first + 1]
                )
                if abandoned:
                    raise InterruptedError

        if both(predict, call) and writes:
            end = c.Note(
                label="session-history.batch", value={"idempotency_id": key, "first_event": first}
            )
            for kind in (
                *log.create_box("Page", c.BoxOwner.USER, content),
                c.BoxDehydrated(box_id=first),
                end,
            ):
                log.append(kind, self.model.now_text())

    @rule(worker=WORKERS, session=_OPEN, data=st.binary(max_size=16), upload=st.booleans())
    def stage_object(self, worker: int, session: int, data: bytes, upload: bool) -> None:
        """Store an object, as an upload or through a handle."""
        history, subject = self._worker(worker), self._session(session)
        handle = None if upload else self._handle(worker, subject)

        def predict() -> c.PendingAllocated:
            need(not subject.log.sealed, "the session is sealed")
            need(handle or subject.phase == "active", f"the session is {subject.phase}")
            need(handle or not subject.unfinished(), "a command is unfinished")
            if handle is None:
                subject.forgive(worker)
            subject.need_writer(worker)
            return subject.log.allocation(c.PendingKind.OBJECT)

        def call() -> c.PendingId:
            if handle:
                return handle.stage_object(data, media_type="image/png")
            return history.stage_object(subject.id, data, media_type="image/png")

        if answers := both(predict, call):
            kind, pending_id = answers
            require_same("the pending ID", pending_id, kind.pending_id)
            subject.log.append(kind, self.model.now_text() if handle else "")
            subject.log.objects[pending_id] = data

    @precondition(lambda self: any(len(it.log.events) > 3 for it in self.model.live()))
    @rule(worker=WORKERS, session=sessions(lambda it: len(it.log.events) > 3))
    def seal(self, worker: int, session: int) -> None:
        """Seal a log."""
        subject = self._session(session)
        handle = self._handle(worker, subject)

        def predict() -> None:
            if not subject.log.sealed:
                subject.need_writer(worker)
                need(not subject.log.calls, "a call is open")

        if handle and both(predict, handle.seal):
            subject.log.sealed = True

    def _ensure_boxes(self, worker: int, session: int) -> None:
        for _ in range(2 - len(self._session(session).log.active())):
            content = c.BoxContent("same", metadata=_ALIKE[0])
            self.create_box(worker, session, "Page", c.BoxOwner.CONTROLLER, content)

    def _box(self, session: int, box: int | None) -> int:
        log = self._session(session).log
        known = list(log.boxes)
        return known[box % len(known)] if known and box is not None else log.next_id

    def _handle(self, worker: int, session: ModelSession) -> Session | None:
        """Return an up-to-date handle, after checking that a stale one refuses to write."""
        history, key = self._worker(worker), (worker, session.id)
        handle, probe = self._handles.get(key), c.Note(label="too late")
        if not session.live:
            with must_refuse(RefusedError("the session is complete", ConflictError, NotFoundError)):
                (handle or history.open_session(session.id)).record(probe)
            return None
        if handle is None:
            handle = self._handles[key] = history.open_session(session.id)
            session.forgive(worker)
        # An upload has no timestamp, and does not make other handles stale.
        elif any(event.recorded_at for event in session.log.events[handle.state.next_id - 1 :]):
            with must_refuse(RefusedError("another handle has written")):
                handle.record(probe)
            handle.refresh()
        elif session.log.sealed:
            handle.refresh()
        return handle

    def _write(self, worker: int, number: int, name: str, *given: Any, **options: Any) -> None:
        session = self._session(number)
        log, first = session.log, session.log.next_id
        if (handle := self._handle(worker, session)) and (
            answers := both(
                lambda: _decide(session, worker, name, given, options),
                lambda: getattr(handle, name)(*given, **options),
            )
        ):
            kinds, answer = answers
            for kind in kinds:
                log.append(kind, self.model.now_text())
            if isinstance(answer, c.PendingId):
                answer = answer.number
            ids = answer if isinstance(answer, list) else [answer] if answer else []
            require_same(f"the answer to {name}", ids, list(range(first, log.next_id)))
            if kinds:
                comparing.check_state(handle.state, log)


def _decide(
    session: ModelSession, worker: int, name: str, given: Any, options: Any
) -> list[c.EventKind]:
    log = session.log
    try:
        kinds: list[c.EventKind] = getattr(log, name)(*given, **options)
    except RefusedError as refusal:
        refusal.errors += (ConflictError,) * log.sealed
        raise
    need(not log.sealed, "the session is sealed")
    if kinds:
        session.need_writer(worker, all(kind.type in _RESHAPING for kind in kinds))
    return kinds
