"""Every error that the library raises."""


class SessionHistoryError(Exception):
    """The base of all of this library's errors."""


class InvalidInputError(SessionHistoryError, ValueError):
    """An argument is malformed or past a limit. Nothing was written."""


class NotFoundError(SessionHistoryError):
    """The session, box, object, command or stop does not exist."""


class ConflictError(SessionHistoryError):
    """The call is well formed, but the current state does not allow it."""


class CapacityExceededError(SessionHistoryError):
    """The context does not fit its limit."""


class StorageError(SessionHistoryError):
    """The disk or the database failed."""


class SyncFailedError(StorageError):
    """A write could not be made durable. Its target refuses further writes until it is reopened."""


class CorruptionError(StorageError):
    """Stored data is damaged. `path` and `offset` say where, if that is known."""

    def __init__(self, problem: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(problem, path, offset)
        self.problem = problem
        self.path = path
        self.offset = offset

    def __str__(self) -> str:
        file = "" if self.path is None else f"{self.path}: "
        place = "" if self.offset is None else f" at offset {self.offset}"
        return f"{file}{self.problem}{place}"


class UnsupportedFormatError(StorageError):
    """Stored data is intact, but in a format that this version does not know."""


DAMAGE = (CorruptionError, UnsupportedFormatError)
"""The errors that mean stored data is unreadable, so that retrying will not help."""
