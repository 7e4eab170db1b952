"""The ports for the two indexes: of the sessions in progress, and of the completed ones."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from kcode_session_history.domain.control.records import (
    CompletionReceipt,
    Phase,
    SessionCommand,
    SessionRecord,
    StopRequest,
)
from kcode_session_history.domain.control.state import Control, Key
from kcode_session_history.domain.times import instant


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

    def first_due(self, now: int, *skipped: str) -> SessionRecord | None:
        """Return the due, pending session with the least (updated_at, ID), but for some IDs.

        One is due once this `instant` reaches its next attempt, or if its `updated_at` is more than
        `MAX_CLOCK_SKEW` ahead of it.
        """

    def page(
        self, phase: Phase | None, after: Position | None, limit: int | None
    ) -> list[SessionRecord]:
        """List records by the position of their `updated_at` and ID."""

    def compactable(self) -> list[str]:
        """Name sessions whose journals compaction would shorten: all, or one start-up's share."""
