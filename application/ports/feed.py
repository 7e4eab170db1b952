"""The port for the feed: every change of a store, under one growing position."""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from kcode_session_history.domain.feed_entries import FeedEntry


class Feed(Protocol):
    """The entries of the feed, and the marks on the sessions that may need more.

    Every write to a log or a journal, and every receipt, marks its session. Marks may be lost in a
    crash, if the store then marks every session.
    """

    def marked(self) -> Collection[str]:
        """List the marked sessions. With none, it must be cheap at any number of sessions."""

    def unmark(self, session_id: str) -> None:
        """Remove the mark of a locked session."""

    def newest(self, session_id: str) -> FeedEntry | None:
        """Return a session's newest entry."""

    def append(self, entries: Sequence[FeedEntry]) -> Collection[str]:
        """Store entries durably, and return the sessions whose entries were left out.

        A session's entries are left out if another writer has stored one with the same `serial`.
        """

    def assign_positions(self) -> None:
        """Give their positions to the entries that `append` left without. They are for good."""

    def read(self, after: int, limit: int) -> tuple[list[FeedEntry], int]:
        """Return the entries with the `limit` changes after a position, and the last position."""

    def entries(self) -> Iterator[FeedEntry]:
        """Go through every entry in order. One that has no position yet has the `end` 0."""
