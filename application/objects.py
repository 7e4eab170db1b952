"""Takes uploads, and serves objects and archives, before and after completion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from kcode_session_history.application.final_records import read_final_records
from kcode_session_history.application.object_data import ObjectData, ObjectStream, StoredObject
from kcode_session_history.application.ports import ObjectInfo
from kcode_session_history.application.service import Service
from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.checks import require_filled
from kcode_session_history.domain.control import commands
from kcode_session_history.domain.control.records import CompletionReceipt, SessionRecord
from kcode_session_history.domain.errors import NotFoundError

T = TypeVar("T")
_Source = tuple[Callable[[], Iterator[bytes]], ObjectInfo]


class Objects(Service):
    """Objects by session ID, for callers that hold no `Session`."""

    def stage_object(
        self, id: str, data: ObjectData, *, media_type: str, file_name: str | None = None
    ) -> PendingId:
        """Upload bytes or a binary file to an active session that has no unfinished command."""
        with self._accepting_upload(id) as record:
            pass  # refused now, nothing is streamed in vain
        name = "uploaded-object" if file_name is None else file_name
        self._store.logs.unfence(id)
        with self._changing_log(record, "stage_object") as log:
            return log.stage(data, media_type, name, upload_lock=self._accepting_upload(id))

    def read_object(self, id: str, pending_id: PendingId | str) -> StoredObject:
        """Give an object's verified bytes, from a completed session too."""

        def read(source: _Source) -> StoredObject:
            chunks, info = source
            return StoredObject(b"".join(chunks()), info.media_type, info.file_name)

        return self._with_object(id, PendingId(pending_id), read)

    def open_object(self, id: str, pending_id: PendingId | str) -> ObjectStream:
        """Verify an object, and open it as a binary file. Memory use is constant."""
        return self._with_object(id, PendingId(pending_id), lambda source: ObjectStream(*source))

    def read_archive(self, archive_id: str) -> bytes:
        """Give a session's archive, or an object that a receipt names."""
        return b"".join(self._archived(archive_id))

    def open_archive(self, archive_id: str) -> ObjectStream:
        """Verify what `read_archive` would give, and open it as a binary file."""
        return ObjectStream(lambda: self._archived(archive_id))

    @contextmanager
    def _accepting_upload(self, session_id: str) -> Iterator[SessionRecord]:
        with self._controls.edit(session_id, "stage_object") as control:
            commands.check_upload(control)
            yield control.record

    def _archived(self, archive_id: str) -> Iterator[bytes]:
        self._backend.require_open()
        return self._backend.archive.read(require_filled(archive_id, "archive_id"))

    def _with_object(
        self, session_id: str, pending_id: PendingId, use: Callable[[_Source], T]
    ) -> T:
        def live(record: SessionRecord) -> T:
            with self._borrow_log(record) as log:
                info = log.describe(pending_id)
            return use((lambda: self._store.objects.read(record.id, pending_id.number), info))

        def completed(receipt: CompletionReceipt) -> T:
            records = read_final_records(self._backend.archive, receipt)
            if records is None or pending_id not in records.objects:
                raise NotFoundError(f"the archive has no object {pending_id} of {session_id}")
            about, archive_id = records.objects[pending_id], receipt.object_ids[pending_id]
            info = ObjectInfo(about.file_name, about.media_type, about.size)
            return use((lambda: self._archived(archive_id), info))

        return self._live_or_completed(session_id, live, completed)
