"""The list of completed sessions: a file that is only appended to, and an index over it."""

import os
from collections.abc import Callable
from contextlib import suppress

from kcode_session_history.application.ports.catalog import Position
from kcode_session_history.domain.control.records import CompletionReceipt
from kcode_session_history.domain.control.state import Key
from kcode_session_history.infrastructure.codecs import receipt_lines
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import (
    Files,
    MissingFileError,
    ignoring_disk_errors,
    storage_error,
)
from kcode_session_history.infrastructure.memory.memory_indexes import MemoryReceipts

_COMPARED_BYTES = 256
_SHORTCUTS = 100


class FileReceipts:
    """The receipts file. Only new lines are read, unless the file has been edited."""

    def __init__(self, files: Files, layout: Layout, is_live: Callable[[str], bool]) -> None:
        self._is_live, self._shortcuts = is_live, _SHORTCUTS
        self._files = files
        self._layout = layout
        self._path = layout.receipts
        self._index = MemoryReceipts()
        self._end = 0
        self._last_bytes = b""
        """The bytes before `_end`. If they differ, the file was edited."""
        self._seen: object = None

    def append(self, receipt: CompletionReceipt) -> CompletionReceipt:
        line, files = receipt_lines.encode(receipt), self._files
        with files.locked(self._path, os.O_RDWR | os.O_CREAT) as fd:
            self._catch_up(fd)
            if listed := self._index.find(Key("archive", receipt.session_object_id)):
                return listed
            if not self._end:
                # Sync before the first write, so that a non-empty file is always durably named.
                files.sync_directory(self._layout.root, on_behalf_of=self._path)
            if self._last_bytes and not self._last_bytes.endswith(b"\n"):
                line = b"\n" + line
            files.append(fd, self._path, line, self._end, files.disk.size(fd))
            self._index.append(receipt)
            last_bytes = (self._last_bytes + line)[-_COMPARED_BYTES:]
            self._end, self._last_bytes = self._end + len(line), last_bytes
            with ignoring_disk_errors():  # the receipt is stored, so the call must not fail now
                self._seen = self._state(fd)
        return receipt

    def find(self, key: Key) -> CompletionReceipt | None:
        # A short-lived process that works on a few sessions need not read the whole list.
        if self._shortcuts and key.kind == "session" and self._seen is None:
            self._shortcuts -= 1
            if self._is_live(key.value):
                return None
        return self.current().find(key)

    def all(self) -> list[CompletionReceipt]:
        return self.current().all()

    def page(self, after: Position | None, limit: int | None) -> list[CompletionReceipt]:
        return self.current().page(after, limit)

    def check(self) -> tuple[receipt_lines.ReceiptScan, int]:
        """Read the whole list afresh, and go on past damage. Return the file's size too."""
        data = b""
        with suppress(MissingFileError), self._files.locked(self._path) as fd:
            data = self._files.read(fd)
        return receipt_lines.scan(data, 0, self._path), len(data)

    def current(self) -> MemoryReceipts:
        """Return the index, updated with every receipt written so far."""
        # Every session read calls this, so the usual case takes only one system call.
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
        """Index new receipts. The caller holds the file's lock, which also excludes our threads."""
        state, read = self._state(fd), self._files.read
        if state == self._seen:
            return
        last_bytes = read(fd, self._end - len(self._last_bytes), len(self._last_bytes))
        grown = (
            state[0] > self._end and last_bytes == self._last_bytes and last_bytes.endswith(b"\n")
        )
        index, start = (self._index, self._end) if grown else (MemoryReceipts(), 0)
        found = receipt_lines.scan(read(fd, start), start, self._path)
        if found.damage:
            raise found.damage[0]
        if found.receipts and not self._files.read_only:
            # A receipt lets us delete a session, and its writer may have died before its sync.
            self._files.sync(fd, self._path)
        for receipt in found.receipts:
            index.append(receipt)
        size = min(found.end, _COMPARED_BYTES)
        last_bytes = read(fd, found.end - size, size)
        self._index, self._end, self._last_bytes, self._seen = index, found.end, last_bytes, state
