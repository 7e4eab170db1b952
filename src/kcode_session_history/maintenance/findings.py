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
    """The sorts of finding. All but `TORN_TAIL` are problems."""

    DAMAGED = "damaged"
    """Stored data is wrong or missing."""
    UNSUPPORTED = "unsupported"
    """It is intact, but a later version wrote it."""
    UNREADABLE = "unreadable"
    """The disk or the database would not give it."""
    ORPHAN = "orphan"
    """A log has events, but no lifecycle record lists it."""
    TORN_TAIL = "torn-tail"
    """A crash left part of a write that was never acknowledged. The next writer cuts it."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is amiss. `path` and `offset` say where, in a store that has files."""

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
        """Describe an error. Its own place, if it has one, comes before the given one."""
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
        """Describe what lies between the last whole record and the end of a file."""
        message = f"{size - end} byte(s) that were never acknowledged"
        return cls(FindingKind.TORN_TAIL, message, session_id, path, end)

    def __str__(self) -> str:
        place = self.path or (f"session {self.session_id}" if self.session_id else "the store")
        offset = "" if self.offset is None else f" at offset {self.offset}"
        return f"{self.kind}: {place}{offset}: {self.message}"
