"""Temporary files that stay locked while their writer lives, so abandoned ones can be found."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Self
from uuid import uuid4

from kcode_session_history.application.interruptions import this_thread
from kcode_session_history.infrastructure.files.operations import (
    Files,
    MissingFileError,
    ignoring_disk_errors,
    translated,
)

SUFFIX = ".scratch"


class Scratch:
    """A new, locked file. It is removed on exit unless it has been published."""

    def __init__(self, files: Files, directory: str, suffix: str = SUFFIX) -> None:
        if suffix == SUFFIX:
            files.before_scratch()
        self.size = 0
        self._files = files
        self._published = False
        self._process, self.fd, self.path = os.getpid(), -1, ""
        self._held = this_thread.held
        self._held[self] = self
        self._create(directory, suffix)

    @translated
    def _create(self, directory: str, suffix: str) -> None:
        disk = self._files.disk
        while True:
            self.name = uuid4().hex
            self.path = os.path.join(directory, self.name + suffix)
            try:
                self.fd = disk.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
                disk.lock(self.fd)
                if disk.exists(self.path):
                    return
            except BaseException:
                self.release()
                raise
            fd, self.fd = self.fd, -1
            disk.close(fd)  # A sweep removed it as abandoned before we locked it.

    def write(self, chunks: Iterable[bytes]) -> None:
        """Add data, without syncing it."""
        for chunk in chunks:
            self.overwrite(chunk, self.size)
            self.size += len(chunk)

    @translated
    def overwrite(self, data: bytes, offset: int) -> None:
        """Write data at an offset, without syncing it."""
        self._files.write(self.fd, data, offset)

    @translated
    def sync(self) -> None:
        """Make the data durable. If that fails, only this file is lost."""
        self._files.disk.sync(self.fd)

    @translated
    def rename(self, path: str) -> None:
        """Move the file to its final path. It stays locked until exit."""
        self._files.disk.rename(self.path, path)
        self._published = True

    def publish(self, path: str) -> None:
        """Rename the file, and make that durable."""
        self.rename(path)
        self._files.sync_directory(os.path.dirname(path), on_behalf_of=path)

    def outlast_call(self) -> None:
        """Keep the file until `release`, whatever becomes of the call that made it."""
        del self._held[self]

    def release(self) -> None:
        """Unlock and close the file, and remove it unless it was renamed."""
        disk = self._files.disk
        if self.fd >= 0:
            if not self._published and self._process == os.getpid():
                with ignoring_disk_errors():
                    disk.remove(self.path)
            with ignoring_disk_errors():
                disk.unlock(self.fd)
            fd, self.fd = self.fd, -1
            with ignoring_disk_errors():
                disk.close(fd)
        self._held.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def write_whole(files: Files, directory: str, path: str, chunks: Iterable[bytes]) -> None:
    """Replace a file atomically and durably, using a scratch file in the swept `directory`."""
    with Scratch(files, directory) as scratch:
        scratch.write(chunks)
        scratch.sync()
        scratch.publish(path)


def in_use(files: Files, path: str, *, or_else_remove: bool = False) -> bool:
    """Return whether a scratch file's writer still holds its lock."""
    with suppress(MissingFileError), files.open(path) as fd:
        if files.disk.is_locked(fd):
            return True
        if or_else_remove:
            files.remove(path)
    return False


def sweep(files: Files, directory: str, names: Iterable[str], suffix: str = SUFFIX) -> None:
    """Remove the scratch files whose writers have died."""
    for name in names:
        if name.endswith(suffix):
            in_use(files, os.path.join(directory, name), or_else_remove=True)
