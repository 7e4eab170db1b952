"""What the application needs from a store.

Every method may raise `StorageError`, and none lets another library's error out. A write is
durable when it returns or, in a store with transactions, when the outermost `transaction` or
`lock` ends. Locks are taken in this order: a named lock, then one session's lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from eventsourcing.persistence import AggregateRecorder, StoredEvent

from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import (
    CompletionReceipt,
    Phase,
    SessionCommand,
    SessionRecord,
    StopRequest,
)
from kcode_session_history.domain.control.state import Control, Key
from kcode_session_history.domain.errors import CorruptionError
from kcode_session_history.domain.times import instant

LOG_FORMAT_VERSION = "0.2.1"
CHUNK_BYTES = 1024 * 1024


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


class ObjectInfo(NamedTuple):
    """Describes a stored object. `offset` is where its data starts, in a store that has files."""

    file_name: str
    media_type: str
    size: int
    offset: int = 0


class StagedObject(Protocol):
    """Data that is stored, but is not yet any event's object."""

    size: int

    def place(self, event_id: EventId, file_name: str) -> None:
        """Make it this event's object, in place of any left-over. The session's lock is held."""


class Objects(Protocol):
    """Each session's staged objects, streamed. A missing or damaged one is a `CorruptionError`."""

    def stage(
        self, session_id: str, chunks: Iterable[bytes], file_name: str, media_type: str
    ) -> AbstractContextManager[StagedObject]:
        """Store data, without the session's lock. Unless it is placed, it is dropped on exit."""

    def describe(self, session_id: str, event_id: EventId) -> ObjectInfo:
        """Check an object's header and length."""

    def read(self, session_id: str, event_id: EventId) -> Iterator[bytes]:
        """Stream an object. If its hash is wrong, raise before the end."""


class Archive(Protocol):
    """Permanent, immutable storage for what completed sessions leave."""

    def put(self, chunks: Iterable[bytes]) -> str:
        """Store data durably, and give an ID that no other data has."""

    def read(self, archive_id: str) -> Iterator[bytes]:
        """Stream data. Raise `NotFoundError`, or `CorruptionError` before the end."""


class Position(NamedTuple):
    """A place in the listing: ascending positions go newest first, then by ID."""

    age: int
    id: str

    @classmethod
    def of(cls, updated_at: str | None, listed_id: str) -> "Position":
        """Give the place of a session, or of an archive."""
        return cls(-instant(updated_at), listed_id)


class Receipts(Protocol):
    """The completed sessions."""

    def append(self, receipt: CompletionReceipt) -> CompletionReceipt:
        """List a receipt, unless its archive ID is listed. Give the one that is listed."""

    def find(self, key: Key) -> CompletionReceipt | None:
        """Find the first receipt that has this among its `keys_of`."""

    def all(self) -> list[CompletionReceipt]:
        """List the receipts in commit order."""

    def page(self, after: Position | None, limit: int | None) -> list[CompletionReceipt]:
        """List receipts by the position of their commit time and archive ID."""


class Listing(NamedTuple):
    """What the catalog knows about one session in progress."""

    record: SessionRecord
    command_head: SessionCommand | None
    stop_head: StopRequest | None
    compactable: bool

    @classmethod
    def of(cls, control: Control) -> "Listing":
        """Describe a session."""
        return cls(control.record, control.command_head, control.stop_head, control.compactable)


class Catalog(Protocol):
    """An index over the journals, so that no query has to read them."""

    def outdated(self) -> Collection[str]:
        """Name the sessions that changed elsewhere. Each stays so until it is put or dropped."""

    def put(self, listing: Listing, new_keys: Iterable[Key]) -> None:
        """Index a session, under its lock. A key may have been given before."""

    def drop(self, session_id: str) -> None:
        """Forget a session and its keys, if it is known."""

    def find(self, key: Key) -> str | None:
        """Give the ID of the session that has a key."""

    def command_heads(self) -> list[SessionCommand]:
        """List the command heads, in any order."""

    def stop_heads(self) -> list[StopRequest]:
        """List the stop heads, in any order."""

    def first_due(self, now: int) -> SessionRecord | None:
        """Give the pending session, due at this `instant`, with the least (updated_at, ID)."""

    def page(
        self, phase: Phase | None, after: Position | None, limit: int | None
    ) -> list[SessionRecord]:
        """List records by the position of their `updated_at` and ID."""

    def compactable(self) -> list[str]:
        """Name sessions whose journals compaction would shorten: all, or one start-up's share."""


class Store(ABC):
    """One open connection to stored sessions. Any number of threads share it."""

    read_only: bool
    keeps_catalog = False
    """Whether the catalog is stored, so that a listing says nothing of the journal's health."""
    logs: Logs
    journals: Journals
    objects: Objects
    receipts: Receipts
    archive: Archive
    catalog: Catalog

    def transaction(self) -> AbstractContextManager[object]:
        """Make this thread's writes atomic, in a store that can. Calls may nest."""
        return nullcontext()

    def on_rollback(self, undo: Callable[[], object]) -> None:  # noqa: B027 (as `transaction`)
        """Call `undo` if this thread's transaction fails, before another thread gets its locks."""

    @abstractmethod
    def lock(self, session_id: str) -> AbstractContextManager[object]:
        """Keep every other thread and process from a session, in a transaction. Calls may nest."""

    @abstractmethod
    def named_lock(self, name: str) -> AbstractContextManager[object]:
        """Hold one of a few store-wide locks, in a transaction."""

    @abstractmethod
    def claimant(self) -> str:
        """Give the name that this connection puts on its claims. It is alive until `close`."""

    @abstractmethod
    def holder(self, claimant: str) -> Holder:
        """Tell whether a claimant is `US`, `ANOTHER` that lives, or `DEAD`."""

    @abstractmethod
    def commit(self, receipt: CompletionReceipt, objects: Collection[EventId]) -> CompletionReceipt:
        """List a receipt and then, if the listed one is its session's, delete that session.

        The session's lock is held. Give the listed receipt. `objects` are the session's objects.
        """

    @abstractmethod
    def session_ids(self) -> Collection[str]:
        """Name every session that has a log or a journal, whatever state they are in."""

    def needs_recovery(self) -> Collection[str]:
        """Name the outdated sessions that may hold a claim or need compaction. More do no harm."""
        return self.catalog.outdated()

    def check_catalog(self, control: Control) -> None:  # noqa: B027 (as `keeps_catalog`)
        """Raise `CorruptionError` if a stored catalog disagrees with a locked session's journal."""

    def check_receipts(self) -> tuple[list[CompletionReceipt], list[CorruptionError]]:
        """Give the receipts that can be read, and all that is wrong with the list."""
        return self.receipts.all(), []

    def recover(self) -> None:  # noqa: B027 (most stores have nothing to do)
        """Clear away what crashes left: temporary data, and the rest of half-done deletions."""

    @abstractmethod
    def close(self) -> None:
        """Let go of everything, the claimant too."""
