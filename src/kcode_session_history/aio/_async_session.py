"""`AsyncSession`, and the streams of objects."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeAlias

from kcode_session_history.aio._bridge import Wrapper, opening_twin, twin
from kcode_session_history.aio._threads import blocking, in_thread, in_waiting_thread
from kcode_session_history.application.object_data import ObjectStream
from kcode_session_history.application.ports.blobs import CHUNK_BYTES
from kcode_session_history.application.session import Session, Time
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.chatend.objects import ObjectLocation
from kcode_session_history.domain.messages.fitting import FitResult
from kcode_session_history.domain.messages.formats.dialects import MessageFormat
from kcode_session_history.domain.messages.gauges import IMAGE_TOKENS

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


class AsyncSession(Wrapper[Session]):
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

    create_box = twin(Session.create_box)
    update_box = twin(Session.update_box)
    rename_box = twin(Session.rename_box)
    dehydrate_boxes = twin(Session.dehydrate_boxes)
    summarize_box = twin(Session.summarize_box)
    rehydrate_box = twin(Session.rehydrate_box)
    retire_box = twin(Session.retire_box)
    apply_box_representations = twin(Session.apply_box_representations)
    apply_tool_slots = twin(Session.apply_tool_slots)

    add_messages = twin(Session.add_messages)
    pop_messages = twin(Session.pop_messages)
    record_usage = twin(Session.record_usage)
    pin_box = twin(Session.pin_box)

    record = twin(Session.record)
    commit_events = twin(Session.commit_events)
    repair_unfinished_tools = twin(Session.repair_unfinished_tools)

    allocate_pending_node = twin(Session.allocate_pending_node)
    stage_object = twin(Session.stage_object)
    read_object = twin(Session.read_object)
    open_object = opening_twin(Session.open_object, AsyncObjectStream)

    seal = twin(Session.seal)
    archive_bytes = twin(Session.archive_bytes)
    mark_completed = twin(Session.mark_completed)
    configure_context = twin(Session.configure_context)
    refresh = twin(Session.refresh)
    close = twin(Session.close)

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
