"""Tells a start-up whether it must go through every session, or can skip that.

A process has a claimant's file before it changes the sessions directory, and removes it when it
closes. So there is nothing to clean up unless one of these has happened since the last full check:

- A process has died, and left its file.
- The machine has restarted, which can lose whatever was not synced.
- The directory has changed since, as when the Rust implementation has used it, or files have been
  restored. If a running process explains that, its file names are checked, but not its journals.
"""

from contextlib import suppress
from typing import NamedTuple

from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import (
    Files,
    ignoring_disk_errors,
    translated,
)


class Likeness(NamedTuple):
    """Whether a note is from this run of the machine, and of the directory as it is."""

    same_boot: bool
    same_files: bool


class CleanState:
    """The note that a full check leaves. Losing it costs only another check."""

    def __init__(self, files: Files, layout: Layout) -> None:
        self._files, self._layout, self._path = files, layout, f"{layout.run}/clean"

    def compare(self) -> Likeness:
        """Compare the note with the present."""
        noted = self._files.read_file(self._path).split(b"\n")
        boot, directory = self._facts()
        return Likeness(noted[0] == boot, noted[1:] == [directory])

    def note(self) -> None:
        """Say that the directory is clean as it is now."""
        with suppress(StorageError), ignoring_disk_errors():
            # Otherwise a change in the same tick of the clock would leave the time as it is.
            self._files.disk.backdate(self._layout.sessions)
            self._files.overwrite(self._path, b"\n".join(self._facts()))

    def renew(self) -> None:
        """Take this process's own changes into the note, if there is one."""
        with suppress(StorageError):
            if self.compare().same_boot:
                self.note()

    def withdraw(self) -> None:
        """Make the next start-up check everything."""
        self._files.remove(self._path)

    @translated
    def _facts(self) -> tuple[bytes, bytes]:
        disk = self._files.disk
        return b"%d" % disk.boot(), repr(disk.status(self._layout.sessions)).encode()
