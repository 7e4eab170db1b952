"""The feed as one of `eventsourcing`'s application recorders, for its own readers."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from eventsourcing import persistence
from eventsourcing.persistence import ApplicationRecorder, Notification, StoredEvent

from kcode_session_history.application.services.following import FeedService, StoredChange
from kcode_session_history.application.subscriptions import Subscription
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.feed_entries import MOST_CHANGES


class FeedRecorder(ApplicationRecorder):
    """A topic is a change's name, and a state is its stored event, or else is empty."""

    def __init__(self, feed: FeedService) -> None:
        self._feed = feed

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        """Return the notifications from a position on."""
        after = max((start or 0) - inclusive_of_start, 0)
        # Its readers ask for sections past the end, and expect empty ones.
        head = self._feed.last_position()
        last, found = head if stop is None else min(stop, head), list[Notification]()
        while after < last and len(found) < limit:
            count = min(last - after, MOST_CHANGES if topics else limit)
            found += _notifications(self._feed.stored_changes(after, count), topics)
            after += count
        return found[:limit]

    def max_notification_id(self) -> int | None:
        """Return the last position, if there is one."""
        return self._feed.last_position() or None

    def subscribe(
        self, gt: int | None = None, topics: Sequence[str] = ()
    ) -> persistence.Subscription[ApplicationRecorder]:
        """Return an iterator that waits for the notifications after a position."""
        after = gt or 0

        def poll() -> list[Notification]:
            nonlocal after
            while changes := self._feed.stored_changes(after, MOST_CHANGES):
                after += len(changes)
                if found := _notifications(changes, topics):
                    return found
            return []

        return _RecorderSubscription(self, Subscription(poll))

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        """Return one session's events."""
        events = self._feed.stored_between(str(originator_id), gt or 0, lte)
        return (events[::-1] if desc else events)[:limit]

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        """Refuse, because only sessions write."""
        raise ConflictError("the feed is only read; write through a session")


class _RecorderSubscription(persistence.Subscription[ApplicationRecorder]):
    def __init__(self, recorder: FeedRecorder, inner: Subscription[Notification]) -> None:
        super().__init__(recorder)
        self._inner = inner

    def stop(self) -> None:
        self._inner.stop()

    def __next__(self) -> Notification:
        return next(self._inner)


def _notifications(changes: list[StoredChange], topics: Sequence[str]) -> list[Notification]:
    return [
        Notification(session_id, event_id, name, stored.state if stored else b"", position)
        for position, session_id, name, event_id, stored, _ in changes
        if not topics or name in topics
    ]
