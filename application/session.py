"""`Session`, the handle through which one session's log is written."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from threading import RLock
from typing import Any, Self, TypeAlias, TypeVar

from kcode_session_history.application.object_data import ObjectData, ObjectStream
from kcode_session_history.application.repositories.stored_log import StoredLog
from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.aggregate import Chatend, LedgerLease
from kcode_session_history.domain.chatend.boxes import BoxContent, BoxOwner, BoxRepresentation
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import Event, EventKind, PendingKind
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId, PendingId
from kcode_session_history.domain.chatend.metadata import SessionKind
from kcode_session_history.domain.chatend.objects import ObjectLocation
from kcode_session_history.domain.chatend.read_only import DictView
from kcode_session_history.domain.chatend.tool_slots import ToolSlotInput, apply_tool_slots
from kcode_session_history.domain.checks import coerce, require_count, require_text
from kcode_session_history.domain.errors import CapacityExceededError, ConflictError
from kcode_session_history.domain.messages.adding import (
    add_messages,
    pop_messages,
    require_messages,
)
from kcode_session_history.domain.messages.fitting import (
    FitResult,
    Fitting,
    Summaries,
    Summarizer,
    pin,
)
from kcode_session_history.domain.messages.formats.dialects import MessageFormat
from kcode_session_history.domain.messages.gauges import IMAGE_TOKENS
from kcode_session_history.domain.messages.usage import add_receipt, read_usage

T = TypeVar("T")
Time: TypeAlias = str | datetime | None


class Session:
    """One session's log. Get one from `SessionHistory`; threads may share it.

    Each write is one atomic batch, synced before `state` changes. A refused write changes nothing.
    Once another handle has written, this one raises `ConflictError` until `refresh()`.
    `recorded_at` is text or a `datetime`, and by default the clock's time.
    """

    def __init__(self, log: StoredLog, on_close: Callable[[StoredLog], None]) -> None:
        self._log = log
        self._on_close = on_close
        self._lease = LedgerLease(log.ledger)
        self._state = Chatend(self._lease, log.backend.clock_text)
        self._lock = RLock()
        self._final: tuple[dict[PendingId, ObjectLocation], bool] | None = None

    @property
    def id(self) -> str:
        """The session's ID."""
        return self._log.id

    @property
    def state(self) -> Chatend:
        """The live, read-only state. After `close` it stays as it was."""
        return self._state

    @property
    def objects(self) -> Mapping[PendingId, ObjectLocation]:
        """The staged objects."""
        objects = self._final[0] if self._final else self._log.objects
        return DictView(objects, lambda location: location, self._log.ledger.lock)

    @property
    def is_sealed(self) -> bool:
        """Whether the log has been ended."""
        return self._final[1] if self._final else self._log.sealed

    def create_box(
        self, name: str, owner: BoxOwner, content: BoxContent | str, *, recorded_at: Time = None
    ) -> BoxId:
        """Add a box to the end of the context."""
        return self._commit(lambda draft: draft.create_box(name, owner, content), recorded_at)

    def update_box(
        self, box_id: BoxId, content: BoxContent | str, *, recorded_at: Time = None
    ) -> EventId | None:
        """Replace a box's content. If it is the same, write nothing and give `None`."""
        return self._commit(lambda draft: draft.update_box(box_id, content), recorded_at)

    def rename_box(self, box_id: BoxId, name: str, *, recorded_at: Time = None) -> EventId:
        """Give a box a new name."""
        return self._add(lambda: kinds.BoxRenamed(box_id=box_id, name=name), recorded_at)

    def dehydrate_boxes(
        self, box_ids: Iterable[BoxId], *, recorded_at: Time = None
    ) -> list[EventId]:
        """Hide the content of each box. Nothing is lost."""
        box_ids = _repeatable(box_ids)
        return self._commit(lambda draft: draft.dehydrate_boxes(box_ids), recorded_at)

    def summarize_box(self, box_id: BoxId, text: str, *, recorded_at: Time = None) -> EventId:
        """Show a summary in place of a box's content."""
        return self._add(lambda: kinds.BoxSummarized(box_id=box_id, text=text), recorded_at)

    def rehydrate_box(self, box_id: BoxId, *, recorded_at: Time = None) -> EventId:
        """Show a box's content again."""
        return self._add(lambda: kinds.BoxRehydrated(box_id=box_id), recorded_at)

    def retire_box(self, box_id: BoxId, *, recorded_at: Time = None) -> EventId:
        """Take a box out of the context for good. The log keeps it."""
        return self._add(lambda: kinds.BoxRetired(box_id=box_id), recorded_at)

    def apply_box_representations(
        self, desired: Mapping[BoxId, BoxRepresentation], *, recorded_at: Time = None
    ) -> list[EventId]:
        """Show each box as desired, skipping those that already are."""
        return self._commit(lambda draft: draft.apply_representations(desired), recorded_at)

    def apply_tool_slots(
        self,
        tool_instance: str,
        slots: Iterable[ToolSlotInput],
        *,
        layout_slots: Iterable[str] | None = None,
        recorded_at: Time = None,
    ) -> list[EventId]:
        """Bring a tool's boxes to its whole list of slots, writing only what differs."""
        slots, layout_slots = _repeatable(slots), _repeatable(layout_slots)
        return self._commit(
            lambda draft: apply_tool_slots(draft, tool_instance, slots, layout_slots), recorded_at
        )

    def add_messages(
        self,
        messages: Iterable[object],
        *,
        format: MessageFormat | str,
        strict: bool = True,
        pinned: bool = False,
        recorded_at: Time = None,
    ) -> list[BoxId]:
        """Add a box for each of a provider's messages, and track their tool calls.

        Without `strict`, any JSON is stored, and calls are tracked only where they match.
        """
        items = require_messages(messages)
        return self._commit(
            lambda draft: add_messages(draft, items, format, strict=strict, pinned=pinned),
            recorded_at,
        )

    def pop_messages(self, count: int | None = 1, *, recorded_at: Time = None) -> list[Any]:
        """Retire the newest messages, or with `None` all of them, and give them, oldest first."""
        return self._commit(lambda draft: pop_messages(draft, count), recorded_at)

    def record_usage(
        self,
        usage: object,
        *,
        model: str | None = None,
        format: MessageFormat | None = None,
        sent_at: EventId | None = None,
        recorded_at: Time = None,
    ) -> EventId:
        """Record OpenAI's or Anthropic's usage object as a receipt, before or after its reply.

        `sent_at` is the last event that the request held. Give it if more than the reply followed.
        """
        now = self._log.backend.clock_text()
        counts = read_usage(usage, model, self._log.ledger.pricing)
        return self._commit(
            lambda draft: add_receipt(draft, counts, now, format, sent_at), recorded_at
        )

    def fit(
        self,
        limit: int | None = None,
        *,
        format: MessageFormat | None = None,
        summarize: Summarizer | None = None,
        image_tokens: int = IMAGE_TOKENS,
        recorded_at: Time = None,
    ) -> FitResult:
        """Shorten boxes until the text, or the messages in a format, are under a limit in tokens.

        If nothing fits, no box changes: it records and raises a `CapacityExceededError`.
        """
        with self._using() as log:
            fitting = Fitting(log.ledger, log.backend.clock_text(), limit, format, image_tokens)
        summaries: Summaries = {}
        if summarize is not None:
            self._commit(lambda _: None, "")  # a handle that cannot write pays for no summary
            summaries = fitting.gather_summaries(summarize)
        result = self._commit(lambda draft: fitting.decide(draft, summaries), recorded_at)
        if result.tokens_after > result.limit:
            raise CapacityExceededError(
                f"the context needs at least {result.tokens_after} tokens, "
                f"and the limit is {result.limit}"
            )
        return result

    def pin_box(self, box_id: BoxId, pinned: bool = True, *, recorded_at: Time = None) -> EventId:
        """Keep `fit` from shortening a box, or with `False` let it again."""
        return self._commit(lambda draft: pin(draft, box_id, pinned), recorded_at)

    def record(self, kind: EventKind, *, recorded_at: Time = None) -> EventId:
        """Append one event of any kind."""
        return self._add(lambda: kind, recorded_at)

    def commit_events(self, events: Iterable[Event]) -> None:
        """Append events that are numbered from `state.next_id`, all or none."""
        events = _repeatable(events)
        self._commit(lambda draft: draft.add_events(events), "")

    def repair_unfinished_tools(self, *, recorded_at: Time = None) -> list[EventId]:
        """Close every open tool call as interrupted."""
        if self.is_sealed and not self._state.unfinished_tools():
            return []
        return self._commit(Draft.repair_unfinished_tools, recorded_at)

    def allocate_pending_node(self, *, recorded_at: Time = None) -> PendingId:
        """Reserve a temporary ID for a node of an outside database."""
        return self._commit(lambda draft: draft.allocate(PendingKind.NODE), recorded_at)

    def stage_object(
        self,
        data: ObjectData,
        *,
        media_type: str,
        file_name: str | None = None,
        transport: object = None,
        recorded_at: Time = None,
    ) -> PendingId:
        """Store bytes, or the rest of a binary file, in constant memory."""
        with self._using() as log:
            time = log.backend.time_text(recorded_at)
            return log.stage(data, media_type, file_name, transport=transport, recorded_at=time)

    def read_object(self, pending_id: PendingId | str) -> bytes:
        """Give an object's verified bytes."""
        with self._using() as log:
            return b"".join(log.read(pending_id))

    def open_object(self, pending_id: PendingId | str) -> ObjectStream:
        """Verify an object, and open it as a binary file. Memory use is constant."""
        with self._using() as log:
            return ObjectStream(lambda: log.read(pending_id), log.describe(pending_id))

    def seal(self) -> None:
        """End the log. It is refused while a tool call is open or an object is damaged."""
        with self._using() as log:
            log.seal()

    def archive_bytes(self) -> bytes:
        """Give the log, the boxes and the exact context as one JSON document."""
        with self._using() as log:
            log.verify_objects()
            return b"".join(log.archive())

    def mark_completed(self, session_object_id: str) -> None:
        """Set `state.completed_session_object`, in this handle only."""
        archive_id = require_text(session_object_id, "session_object_id")
        with self._using() as log:
            log.reusable = False
            log.ledger.completed_session_object = archive_id

    def configure_context(self, kind: SessionKind, effective_context_tokens: int) -> None:
        """Change the kind and size, in this handle only. `SessionConfigured` does so for good."""
        kind = coerce(SessionKind, kind)
        size = require_count(effective_context_tokens, "effective_context_tokens", 1)
        with self._using() as log, log.ledger.lock:
            log.reusable = False
            log.ledger.configure(kind, size)

    def refresh(self) -> None:
        """Take in what other handles have written."""
        with self._using() as log:
            log.refresh()

    def close(self) -> None:
        """End this handle, so that the next `open_session` can carry on from its state."""
        with self._lock:
            if self._final is None:
                log = self._log
                self._final = dict(log.objects), log.sealed
                if log.reusable:
                    self._lease.end()
                self._on_close(log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    def _add(self, build: Callable[[], EventKind], recorded_at: Time) -> EventId:
        return self._commit(lambda draft: draft.add(build()), recorded_at)

    def _commit(self, decide: Callable[[Draft], T], recorded_at: Time) -> T:
        with self._lock:
            log = self._open_log()
            return log.commit(decide, log.backend.time_text(recorded_at))

    @contextmanager
    def _using(self) -> Iterator[StoredLog]:
        with self._lock:
            yield self._open_log()

    def _open_log(self) -> StoredLog:
        if self._final:
            raise ConflictError(f"this handle of session {self.id} is closed")
        self._log.backend.require_open()
        return self._log


def commit(session: Session, decide: Callable[[Draft], T]) -> T:
    """Store a decision of an adapter's own as one batch. It may be made more than once."""
    return session._commit(decide, None)


def _repeatable(given: T) -> T:
    """Let a decision be made again after an upload came between: an iterator would be spent."""
    return list(given) if isinstance(given, Iterator) else given  # type: ignore[return-value]
