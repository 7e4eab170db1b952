"""Marks a journal while it is written, so that a writer's death cannot mislead the next reader.

A process that is killed between its write and its sync leaves a record that everybody can see, but
that a power cut would take. An idempotent replay would acknowledge it. So a reader that finds new
records and the mark finishes the syncs first, and no other reader pays for any.

A mark is never synced: after a power cut, all that can be seen is durable.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import Files, MissingFileError

_SUFFIX = ".writing"


class Intents:
    """The marks of one store. Each is used under its session's lock."""

    def __init__(self, files: Files, layout: Layout) -> None:
        self._files = files
        self._layout = layout

    @contextmanager
    def writing(self, session_id: str) -> Iterator[None]:
        """Mark a journal for a block that writes and syncs. If that fails, the mark stays."""
        self.settle(session_id)
        with self._files.open(self._path(session_id), os.O_RDWR | os.O_CREAT):
            pass
        yield
        with suppress(StorageError):  # the write is done, and a stale mark only costs a sync
            self._files.remove(self._path(session_id))

    def settle(self, session_id: str) -> None:
        """Make durable whatever an interrupted writer left of a journal."""
        files, journal = self._files, self._layout.journal(session_id)
        if not files.read_only and files.exists(self._path(session_id)):
            with suppress(MissingFileError), files.open(journal) as fd:
                files.sync(fd, journal)
                files.sync_directory(self._layout.sessions, on_behalf_of=journal)
            files.remove(self._path(session_id))

    def marked(self, names: Iterable[str]) -> list[str]:
        """Pick the marked sessions out of a listing of the run directory."""
        return [name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)]

    def _path(self, session_id: str) -> str:
        return f"{self._layout.run}/{session_id}{_SUFFIX}"
