"""The ports for a session's two streams of events: its log and its journal."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eventsourcing.persistence import AggregateRecorder, StoredEvent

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


class Logs(AggregateRecorder):
    """Each session's events. A version is a position, and `state` is JSON: `{"role","text"}`.

    `insert_events` takes one session's next events, all or none. It locks for itself, and raises
    `IntegrityError` if they do not start at the next position, `ConflictError` if the log is
    sealed, and `NotFoundError` if it is gone. `select_events` of an unknown log gives nothing.

    Where a claimant can die while its process runs on, a session on which it had a claim is
    *fenced*: that connection's writes to the log raise `ConflictError`, until it claims again.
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

    def unfence(self, session_id: str) -> None:
        """Take writes again after a lost claim, if somebody has since done the claimed work."""


class Journals(AggregateRecorder):
    """Each session's control events, read and written under the session's lock.

    Versions only ever grow. After `replace`, a reader that asks for what follows its version gets
    the replacement, which is safe because each event carries a whole record.
    """

    @abstractmethod
    def replace(self, events: Sequence[StoredEvent]) -> None:
        """Append one session's next events and drop all the earlier ones, atomically."""

    def raw_journal(self, session_id: str) -> bytes:
        """Give a journal as it is stored, a record to a line, even if it is damaged."""
        return b""
