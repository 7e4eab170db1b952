"""`AsyncSession`, and the streams of objects."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TypeAlias, TypeVar

from kcode_session_history.aio._bridge import Wrapper, opening_twin, twin
from kcode_session_history.aio._threads import (
    blocking,
    entered,
    holding_a_batch,
    in_batch_thread,
    in_thread,
    in_waiting_thread,
)
from kcode_session_history.application.batch import Batch
from kcode_session_history.application.event_writer import EventWriter, Time
from kcode_session_history.application.object_data import ObjectStream
from kcode_session_history.application.ports.blobs import CHUNK_BYTES
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.chatend.objects import ObjectLocation
from kcode_session_history.domain.messages.fitting import FitResult
from kcode_session_history.domain.messages.formats.dialects import MessageFormat
from kcode_session_history.domain.messages.gauges import IMAGE_TOKENS

W = TypeVar("W", Session, Batch)

AsyncSummarizer: TypeAlias = Callable[[BoxState], Awaitable[str | None] | str | None]
"""Gives a box's summary, or `None` to hide it. A plain function runs in a worker thread."""


class AsyncObjectStream(Wrapper[ObjectStream]):
    """Stored data, verified before the first byte is read."""

    def __init__(self, sync: ObjectStream) -> None:
        super().__init__(sync)
        self.size, self.media_type, self.file_name = sync.size, sync.media_type, sync.file_name

    read = twin(ObjectStream.read)
    close = twin(ObjectStream.close)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Go through the rest of the data, a megabyte at a time, and then close."""
        async with self:
            while chunk := await self.read(CHUNK_BYTES):
                yield chunk


class AsyncEventWriter(Wrapper[W]):
    """The calls that only write events, awaited."""

    create_box = twin(EventWriter.create_box)
    update_box = twin(EventWriter.update_box)
    rename_box = twin(EventWriter.rename_box)
    dehydrate_boxes = twin(EventWriter.dehydrate_boxes)
    summarize_box = twin(EventWriter.summarize_box)
    rehydrate_box = twin(EventWriter.rehydrate_box)
    retire_box = twin(EventWriter.retire_box)
    apply_box_representations = twin(EventWriter.apply_box_representations)
    apply_tool_slots = twin(EventWriter.apply_tool_slots)

    add_messages = twin(EventWriter.add_messages)
    pop_messages = twin(EventWriter.pop_messages)
    record_usage = twin(EventWriter.record_usage)
    pin_box = twin(EventWriter.pin_box)

    record = twin(EventWriter.record)
    commit_events = twin(EventWriter.commit_events)
    repair_unfinished_tools = twin(EventWriter.repair_unfinished_tools)

    allocate_pending_node = twin(EventWriter.allocate_pending_node)

    async def fit(
        self,
        limit: int | None = None,
        *,
        format: MessageFormat | None = None,
        summarize: AsyncSummarizer | None = None,
        image_tokens: int = IMAGE_TOKENS,
        recorded_at: Time = None,
    ) -> FitResult:
        """Shorten boxes until the context is under a limit. The summarizer may be async."""
        return await (in_waiting_thread if summarize else in_thread)(
            self.sync.fit,
            limit,
            format=format,
            summarize=blocking(summarize) if callable(summarize) else summarize,
            image_tokens=image_tokens,
            recorded_at=recorded_at,
        )


class AsyncBatch(AsyncEventWriter[Batch]):
    """A `Batch` whose calls are awaited."""

    @property
    def is_repeat(self) -> bool:
        """Whether this batch's ID has been written before, so that it will write nothing."""
        return self.sync.is_repeat

    @property
    def state(self) -> Chatend:
        """The state that the calls so far lead to."""
        return self.sync.state


class AsyncSession(AsyncEventWriter[Session]):
    """A `Session` whose methods are awaited. Its properties are in memory, so they are not."""

    @property
    def id(self) -> str:
        """The session's ID."""
        return self.sync.id

    @property
    def state(self) -> Chatend:
        """The live, read-only state."""
        return self.sync.state

    @property
    def objects(self) -> Mapping[PendingId, ObjectLocation]:
        """The staged objects."""
        return self.sync.objects

    @property
    def is_sealed(self) -> bool:
        """Whether the log has been ended."""
        return self.sync.is_sealed

    stage_object = twin(Session.stage_object)
    read_object = twin(Session.read_object)
    open_object = opening_twin(Session.open_object, AsyncObjectStream)

    seal = twin(Session.seal)
    archive_bytes = twin(Session.archive_bytes)
    mark_completed = twin(Session.mark_completed)
    configure_context = twin(Session.configure_context)
    refresh = twin(Session.refresh)
    close = twin(Session.close)

    @asynccontextmanager
    async def batch(self, idempotency_id: str | None = None) -> AsyncIterator[AsyncBatch]:
        """Collect the calls of an `async with` block into one atomic write, with one sync."""
        async with entered(self.sync.batch(idempotency_id), in_batch_thread) as batch:
            with holding_a_batch():
                yield AsyncBatch(batch)
