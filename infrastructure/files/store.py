"""A data directory as a store."""

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from threading import Lock

from kcode_session_history.application.ports import Store
from kcode_session_history.domain.chatend.events import allocates_object
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.checks import is_plain_id
from kcode_session_history.domain.control.aggregate import Key
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import CompletionReceipt
from kcode_session_history.domain.errors import (
    CorruptionError,
    NotFoundError,
    StorageError,
    UnsupportedFormatError,
)
from kcode_session_history.infrastructure.files import scratch
from kcode_session_history.infrastructure.files.archive import FileArchive
from kcode_session_history.infrastructure.files.control_journal import FileJournals
from kcode_session_history.infrastructure.files.disk import Disk
from kcode_session_history.infrastructure.files.feed import ChangeFeed, FileCatalog
from kcode_session_history.infrastructure.files.files import Files, MissingFileError, logger
from kcode_session_history.infrastructure.files.layout import Layout, SessionFiles
from kcode_session_history.infrastructure.files.pending_objects import FileObjects
from kcode_session_history.infrastructure.files.receipts import FileReceipts
from kcode_session_history.infrastructure.files.session_log import FileLogs
from kcode_session_history.infrastructure.log_mapper import LogMapper

_CLAIMANT = ".claimant"


class FileStore(Store):
    """Sessions as files. A claimant is alive for as long as its own file is locked."""

    logs: FileLogs
    journals: FileJournals
    objects: FileObjects
    receipts: FileReceipts

    def __init__(
        self, layout: Layout, *, read_only: bool = False, disk: Disk | None = None
    ) -> None:
        self.read_only = read_only
        self.layout = layout
        self.files = files = Files(disk or Disk(), read_only=read_only)
        self._feed = ChangeFeed(files, layout)
        self.logs = FileLogs(files, layout)
        self.journals = FileJournals(files, layout, self._feed)
        self.objects = FileObjects(files, layout)
        self.receipts = FileReceipts(files, layout)
        self.archive = FileArchive(files, layout)
        self.catalog = FileCatalog(files, layout, self._feed, self._forget)
        self._presence: scratch.Scratch | None = None
        self._presence_lock = Lock()

    @classmethod
    def open(
        cls, root: str | os.PathLike[str], *, read_only: bool = False, disk: Disk | None = None
    ) -> "FileStore":
        """Open a data directory. Unless it is read-only, make what is missing."""
        layout = Layout(os.path.abspath(root))
        store = cls(layout, read_only=read_only, disk=disk)
        if not read_only:
            for directory in (layout.sessions, layout.archive, layout.run):
                store.files.make_directory(directory)
        elif not any(map(store.files.exists, (layout.sessions, layout.receipts))):
            raise NotFoundError(f"there is no session history at {layout.root}")
        return store

    @contextmanager
    def lock(self, session_id: str) -> Iterator[None]:
        log = self.layout.log(session_id)
        with ExitStack() as stack:
            while True:
                with suppress(MissingFileError):
                    stack.enter_context(self.files.locked(log))
                    break
                # A session without a log is guarded by the directory, under which logs appear.
                with suppress(MissingFileError):
                    stack.enter_context(self.files.locked(self.layout.sessions, os.O_RDONLY))
                if not self.files.exists(log):
                    break
                stack.close()
            yield

    def named_lock(self, name: str) -> AbstractContextManager[object]:
        return self.files.locked(f"{self.layout.run}/{name}.lock", os.O_RDWR | os.O_CREAT)

    def claimant(self) -> str:
        with self._presence_lock:
            self._presence = self._presence or scratch.Scratch(
                self.files, self.layout.run, _CLAIMANT
            )
            return self._presence.name

    def holder(self, claimant: str) -> Holder:
        if self._presence and claimant == self._presence.name:
            return Holder.US
        path = f"{self.layout.run}/{claimant}{_CLAIMANT}"
        alive = is_plain_id(claimant) and scratch.in_use(self.files, path)
        return Holder.ANOTHER if alive else Holder.DEAD

    def commit(self, receipt: CompletionReceipt, objects: Collection[EventId]) -> CompletionReceipt:
        session_id = receipt.session_id
        if session_id is None:
            return self.receipts.append(receipt)
        self._feed.announce(session_id)
        listed = self.receipts.append(receipt)
        if listed.session_id == session_id:
            try:
                self._delete(session_id, [self.layout.object(session_id, it) for it in objects])
            except StorageError as error:
                logger.warning("the next start-up will delete session %s: %s", session_id, error)
        return listed

    def recover(self) -> None:
        files, layout = self.files, self.layout
        running = files.names(layout.run)
        scratch.sweep(files, layout.run, running, _CLAIMANT)
        names = files.names(layout.sessions)
        scratch.sweep(files, layout.sessions, names)
        for session_id, found in layout.group(names).items():
            if self.receipts.find(Key("session", session_id)):
                self.receipts.sync()
                with self.lock(session_id):
                    self._delete(session_id, [*found.objects.values(), *found.temporary])
            elif found.objects or found.temporary:
                self.remove_strays(session_id, found)

    def remove_strays(self, session_id: str, found: SessionFiles) -> None:
        """Remove the object files that no event refers to. A damaged log keeps them all."""
        decode = LogMapper().to_domain_event
        with (
            suppress(CorruptionError, UnsupportedFormatError, NotFoundError),
            self.lock(session_id),
        ):
            events = self.logs.select_events(session_id)
            self.logs.info(session_id)
            strays = [
                path
                for event_id, path in found.objects.items()
                if event_id > len(events) or not allocates_object(decode(events[event_id - 1]).kind)
            ]
            for path in (*strays, *found.temporary):
                logger.warning("%s: removing an object that no event refers to", path)
                self.files.remove(path)

    def close(self) -> None:
        with self._presence_lock:
            if self._presence:
                self._presence.close()
                self._presence = None

    def _delete(self, session_id: str, objects: list[str]) -> None:
        # The log goes last, because it is the lock.
        for path in (*objects, self.layout.journal(session_id), self.layout.log(session_id)):
            self.files.remove(path)
        self.files.sync_directory(self.layout.sessions)
        self._forget(session_id)

    def _forget(self, session_id: str) -> None:
        self.logs.forget(session_id)
        self.journals.forget(session_id)
