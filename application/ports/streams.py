"""The ports for a session's two streams of events: its log and its journal."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eventsourcing.persistence import AggregateRecorder, StoredEvent

from kcode_session_history.domain.errors import ConflictError

LOG_FORMAT_VERSION = "0.2.1"


@dataclass(frozen=True, slots=True)
class LogHeader:
    """A log's identity."""

    session_id: str
    created_at: str

    def to_dict(self) -> dict[str, str]:
        """Give the header as logs and archives hold it."""
        return {
            "formatVersion": LOG_FORMAT_VERSION,
            "sessionId": self.session_id,
            "createdAt": self.created_at,
        }


class LogInfo(NamedTuple):
    """A log as it is now: `length` counts its events, and `size` is roughly its bytes."""

    header: LogHeader
    length: int
    sealed: bool
    size: int
    stamp: object = None
    """Differs after the log was edited from outside, if the store can tell."""


class Fence(NamedTuple):
    """The grounds on which a write was allowed. The store checks them under the session's lock."""

    journal_version: int | None = None
    """The version that the journal must still have. It is 0 if there is no journal."""
    claimant: str | None = None
    """The claimant that is writing, which must still be alive."""
    now: int = 0
    """The `instant` of the write. With a claimant, the store keeps it as `last_activity`."""


class FencedError(ConflictError):
    """The grounds of a write no longer hold, so it must be decided again. Nothing was written."""


class Logs(AggregateRecorder):
    """Each session's events. A version is a position, and `state` is JSON: `{"role","text"}`.

    `insert_events` takes one session's next events, all or none. It locks for itself, and raises
    `IntegrityError` if they do not start at the next position, `ConflictError` if the log is
    sealed, and `NotFoundError` if it is gone. It refuses a payload that is empty or ends in
    white space, with `InvalidInputError`. `select_events` of an unknown log returns nothing.
    """

    checks_fences = False
    """Whether `insert_events` honours the keyword `fence`, and the two activity methods work.

    Without that, each write locks the session and reads its journal first, and `claim_timeout` is
    refused.
    """

    @abstractmethod
    def create(self, header: LogHeader, events: Sequence[StoredEvent] = ()) -> None:
        """Make a log with its first events, whole or not at all. Raise `ConflictError` if taken."""

    @abstractmethod
    def info(self, session_id: str) -> LogInfo:
        """Describe a log, or raise `NotFoundError`."""

    @abstractmethod
    def seal(self, session_id: str, length: int) -> None:
        """End a log, if it is not yet sealed. Raise `IntegrityError` at another length."""

    def reopen(self, session_id: str) -> None:
        """Take writes again after a failed sync."""

    def is_sealed(self, session_id: str) -> bool:
        """Tell whether a log is sealed, or raise `NotFoundError`."""
        return self.info(session_id).sealed

    def note_activity(self, session_id: str, now: int) -> None:
        """Keep the instant of a write by a claim's holder. It need not outlast a power cut."""

    def last_activity(self, session_id: str) -> int | None:
        """Return the instant that was last kept."""
        return None


class Journals(AggregateRecorder):
    """Each session's control events, read and written under the session's lock.

    Versions only ever grow. After `replace`, a reader that asks for what follows its version gets
    the replacement, which is safe because each event carries a whole record.
    """

    @abstractmethod
    def replace(self, events: Sequence[StoredEvent]) -> None:
        """Append one session's next events and drop all the earlier ones, atomically."""

    def is_unchanged(self, session_id: str, version: int) -> bool:
        """Tell, with no lock, that a journal still ends at a version. If in doubt, say no."""
        return False

    def raw_journal(self, session_id: str) -> bytes:
        """Give a journal as it is stored, a record to a line, even if it is damaged."""
        return b""
