"""The feed as a list in memory."""

from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from threading import RLock

from kcode_session_history.domain.feed_entries import FeedEntry
from kcode_session_history.infrastructure.feed_positions import covering, positioned


class MemoryFeed:
    """The entries, and the marked sessions."""

    def __init__(self) -> None:
        self._entries: list[FeedEntry] = []
        self._by_session: dict[str, FeedEntry] = {}
        self._indexed = 0
        self._marked: set[str] = set()
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = RLock()

    def mark(self, session_id: str) -> None:
        """Note that a session is about to change."""
        self._marked.add(session_id)

    def marked(self) -> Collection[str]:
        return [*self._marked]

    def unmark(self, session_id: str) -> None:
        self._marked.discard(session_id)

    def newest(self, session_id: str) -> FeedEntry | None:
        with self._lock:
            self._by_session |= {it.session_id: it for it in self._entries[self._indexed :]}
            self._indexed = len(self._entries)
            return self._by_session.get(session_id)

    def append(self, entries: Sequence[FeedEntry]) -> Collection[str]:
        with self._lock:
            accepted, left_out = positioned(entries, self._head(), self.newest)
            self._entries += accepted
        return left_out

    def assign_positions(self) -> None:
        pass

    def read(self, after: int, limit: int) -> tuple[list[FeedEntry], int]:
        with self._lock:
            places = covering(self._entries, after, limit, attrgetter("end"))
            return self._entries[places.start : places.stop], self._head()

    def entries(self) -> Iterator[FeedEntry]:
        return iter(self._entries.copy())

    def _head(self) -> int:
        return self._entries[-1].end if self._entries else 0
