"""Reads a few of a session's events, whether it is in progress or archived."""

from collections.abc import Sequence
from typing import NamedTuple

from eventsourcing.persistence import StoredEvent

from kcode_session_history.application.repositories.archives import ArchivedSession
from kcode_session_history.application.repositories.finder import FoundSession, SessionFinder
from kcode_session_history.application.repositories.weights import WeightedCache
from kcode_session_history.domain.chatend.identifiers import EventId

_CACHE_BYTES = 32 * 1024 * 1024


class Excerpt(NamedTuple):
    """Some stored events, and whether their session is complete."""

    events: Sequence[StoredEvent]
    is_complete: bool


class EventRanges:
    """An archive can only be read whole, so the last few are kept for the next page."""

    def __init__(self, finder: SessionFinder) -> None:
        self._finder = finder
        self.reset()

    def reset(self) -> None:
        """Start with nothing in memory."""
        self._archives = WeightedCache(_CACHE_BYTES)

    def read(self, session_id: str, after: EventId, last: EventId) -> Excerpt:
        """Return the events after one and up to another, as far as there are any."""

        def read(found: FoundSession) -> Excerpt:
            if isinstance(found, ArchivedSession):
                return Excerpt(self._archived(found)[after:last], is_complete=True)
            return Excerpt(found.events_between(after, last), is_complete=False)

        return self._finder.read(session_id, read)

    def _archived(self, found: ArchivedSession) -> Sequence[StoredEvent]:
        archive_id = found.receipt.session_object_id
        events: Sequence[StoredEvent] | None = self._archives.get(archive_id)
        if events is None:
            events = found.stored_events() or ()
            self._archives.put(archive_id, events, sum(len(it.state) + 100 for it in events))
        return events
