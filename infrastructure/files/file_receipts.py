"""The list of completed sessions: a file that is only appended to, and an index over it."""

import os
from contextlib import suppress

from kcode_session_history.application.ports.catalog import Position
from kcode_session_history.domain.control.records import CompletionReceipt
from kcode_session_history.domain.control.state import Key
from kcode_session_history.infrastructure.codecs import receipt_lines
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import (
    Files,
    MissingFileError,
    storage_error,
)
from kcode_session_history.infrastructure.memory.memory_indexes import MemoryReceipts

_LANDMARK_BYTES = 256


class FileReceipts:
    """Reads only what was appended, unless somebody has edited the file."""

    def __init__(self, files: Files, layout: Layout) -> None:
        self._files = files
        self._layout = layout
        self._path = layout.receipts
        self._index = MemoryReceipts()
        self._end = 0
        self._landmark = b""
        """The bytes before `_end`. If they differ, the file was edited."""
        self._seen: object = None

    def append(self, receipt: CompletionReceipt) -> CompletionReceipt:
        line, files = receipt_lines.encode(receipt), self._files
        with files.locked(self._path, os.O_RDWR | os.O_CREAT) as fd:
            self._catch_up(fd)
            if listed := self._index.find(Key("archive", receipt.session_object_id)):
                return listed
            if not self._end:
                # Before the write, so that a list with anything in it has a durable name.
                files.sync_directory(self._layout.root, on_behalf_of=self._path)
            if self._landmark and not self._landmark.endswith(b"\n"):
                line = b"\n" + line
            files.append(fd, self._path, line, self._end, files.disk.size(fd))
            self._end += len(line)
            self._landmark = (self._landmark + line)[-_LANDMARK_BYTES:]
            self._index.append(receipt)
            with suppress(OSError):  # the receipt is listed, whatever happens now
                self._seen = self._state(fd)
        return receipt

    def find(self, key: Key) -> CompletionReceipt | None:
        return self.current().find(key)

    def all(self) -> list[CompletionReceipt]:
        return self.current().all()

    def page(self, after: Position | None, limit: int | None) -> list[CompletionReceipt]:
        return self.current().page(after, limit)

    def current(self) -> MemoryReceipts:
        """Give the index, with every receipt that is listed by now."""
        # Every read of a session asks, so the usual answer takes one system call.
        try:
            if self._files.disk.status(self._path) == self._seen:
                return self._index
        except OSError as error:
            raise storage_error(error, self._path) from error
        with suppress(MissingFileError), self._files.locked(self._path) as fd:
            self._catch_up(fd)
        return self._index

    def _state(self, fd: int) -> tuple[int, object]:
        return self._files.disk.size(fd), self._files.disk.stamp(fd)

    def _catch_up(self, fd: int) -> None:
        """The file's lock is held, and it keeps this process's other threads out too."""
        state, read = self._state(fd), self._files.read
        if state == self._seen:
            return
        landmark = read(fd, self._end - len(self._landmark), len(self._landmark))
        grown = state[0] > self._end and landmark == self._landmark and landmark.endswith(b"\n")
        index, start = (self._index, self._end) if grown else (MemoryReceipts(), 0)
        found = receipt_lines.scan(read(fd, start), start, self._path)
        if found.damage:
            raise found.damage[0]
        if found.receipts and not self._files.read_only:
            # A receipt lets us delete a session, and its writer may have died before its sync.
            self._files.sync(fd, self._path)
        for receipt in found.receipts:
            index.append(receipt)
        size = min(found.end, _LANDMARK_BYTES)
        self._landmark = read(fd, found.end - size, size)
        self._index, self._end, self._seen = index, found.end, state
