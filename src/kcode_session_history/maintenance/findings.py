"""What a check can find."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from kcode_session_history.domain.errors import (
    CorruptionError,
    StorageError,
    UnsupportedFormatError,
)


class FindingKind(StrEnum):
    """The kinds of finding. All but `TORN_TAIL` are problems."""

    DAMAGED = "damaged"
    """Stored data is wrong or missing."""
    UNSUPPORTED = "unsupported"
    """The data is intact, but a later version wrote it."""
    UNREADABLE = "unreadable"
    """The disk or the database failed to read the data."""
    ORPHAN = "orphan"
    """A log has events, but no lifecycle record lists it."""
    TORN_TAIL = "torn-tail"
    """A crash left part of a write that was never acknowledged. The next writer truncates it."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong. `path` and `offset` say where, in a store that has files."""

    kind: FindingKind
    message: str
    session_id: str | None = None
    path: str | None = None
    offset: int | None = None

    @classmethod
    def of(
        cls,
        error: StorageError,
        session_id: str | None = None,
        path: str | None = None,
        offset: int | None = None,
    ) -> Self:
        """Build a finding from an error. The error's own location overrides the given one."""
        if isinstance(error, CorruptionError):
            return cls(
                FindingKind.DAMAGED, error.problem, session_id, error.path or path, error.offset
            )
        message = str(error).removeprefix(f"{path}: ")
        if isinstance(error, UnsupportedFormatError):
            return cls(FindingKind.UNSUPPORTED, message, session_id, path, offset)
        return cls(FindingKind.UNREADABLE, message, session_id, path)

    @classmethod
    def torn_tail(cls, session_id: str | None, path: str | None, end: int, size: int) -> Self:
        """Build a finding for the bytes between the last complete record and the end of a file."""
        message = f"{size - end} byte(s) that were never acknowledged"
        return cls(FindingKind.TORN_TAIL, message, session_id, path, end)

    def __str__(self) -> str:
        place = self.path or (f"session {self.session_id}" if self.session_id else "the store")
        offset = "" if self.offset is None else f" at offset {self.offset}"
        return f"{self.kind}: {place}{offset}: {self.message}"
