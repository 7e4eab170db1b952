"""`ProjectionWorker`: runs one of `eventsourcing`'s projections on the feed."""

from inspect import iscoroutinefunction
from threading import Event
from typing import Any

from eventsourcing.persistence import IntegrityError, Tracking, TrackingRecorder
from eventsourcing.projection import Projection

from kcode_session_history.application import logger
from kcode_session_history.application.history import HistoryFacade
from kcode_session_history.application.subscriptions import POLL_SECONDS
from kcode_session_history.domain.errors import DAMAGE, InvalidInputError, StorageError
from kcode_session_history.domain.feed_entries import MOST_CHANGES, Change

_RETRY_SECONDS = 1


class ProjectionWorker:
    """Calls `projection.process_event(change, tracking)` for each change, in order.

    A change takes effect exactly once if the projection stores `tracking` in the same transaction
    as its own rows. Its `topics`, if it has any, are the names of the changes that it gets.
    """

    APPLICATION_NAME = "session-history"
    """The name under which a view tracks its position."""

    def __init__(self, history: HistoryFacade, projection: Projection[Any]) -> None:
        if not isinstance(history, HistoryFacade):
            raise InvalidInputError("history must be a SessionHistory; of an async one, its `sync`")
        if not isinstance(projection, Projection) or iscoroutinefunction(projection.process_event):
            raise InvalidInputError("projection must be a Projection with a plain process_event")
        self._history, self._projection, self._shutdown = history, projection, Event()
        self._view: TrackingRecorder = projection.view

    def run(self) -> None:
        """Work until `stop` is called. A failing store is tried again, and other errors raise."""
        while not self._shutdown.is_set():
            try:
                self.step()
                self._shutdown.wait(POLL_SECONDS)
            except DAMAGE:
                raise
            except StorageError:
                logger.exception("the projection %s could not use the store", self._projection.name)
                self._shutdown.wait(_RETRY_SECONDS)

    def stop(self) -> None:
        """Make `run` return after the change in hand."""
        self._shutdown.set()

    def step(self) -> int:
        """Process the changes that are there now, and return how many the projection got."""
        processed = 0
        while not self._shutdown.is_set():
            after = self._view.max_tracking_id(self.APPLICATION_NAME) or 0
            changes = self._history.changes(after, limit=MOST_CHANGES)
            count, is_whole = self._process(changes)
            processed += count
            if is_whole and len(changes) < MOST_CHANGES:
                break
        return processed

    def _process(self, changes: list[Change]) -> tuple[int, bool]:
        """Return how many changes were processed, and whether no other worker was ahead."""
        topics, count, position = self._projection.topics, 0, 0
        try:
            for change in changes:
                if self._shutdown.is_set():
                    break
                position = change.position
                if not topics or change.name in topics:
                    self._projection.process_event(change, self._tracking(position))
                    count += 1
            # Without this, the changes that it passed over would be read again and again.
            if position and not self._view.has_tracking_id(self.APPLICATION_NAME, position):
                self._view.insert_tracking(self._tracking(position))
        except IntegrityError:
            if not self._view.has_tracking_id(self.APPLICATION_NAME, position):
                raise
            return count, False
        return count, True

    def _tracking(self, position: int) -> Tracking:
        return Tracking(self.APPLICATION_NAME, position)
