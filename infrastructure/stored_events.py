"""Helpers shared by the recorders of all stores."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any
from uuid import UUID

from eventsourcing.persistence import AggregateRecorder, IntegrityError, StoredEvent

from kcode_session_history.domain.errors import InvalidInputError


class LightEvent(StoredEvent):
    """A stored event that is five times faster to create, because it is not frozen."""

    __slots__ = ("originator_id", "originator_version", "state", "topic")
    __setattr__, __delattr__ = object.__setattr__, object.__delattr__
    __hash__ = StoredEvent.__hash__

    def __init__(
        self: Any, originator_id: UUID | str, originator_version: int, topic: str, state: bytes
    ) -> None:
        self.originator_id = originator_id
        self.originator_version = originator_version
        self.topic = topic
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredEvent) and astuple(self) == astuple(other)


def check_follows(events: Sequence[StoredEvent], version: int) -> None:
    """Raise `IntegrityError` unless the events are of one stream and directly follow `version`."""
    for expected, event in enumerate(events, version + 1):
        if event.originator_version != expected or event.originator_id != events[0].originator_id:
            raise IntegrityError(f"the next version of {events[0].originator_id} is {expected}")


def check_payloads(events: Sequence[StoredEvent]) -> None:
    """Reject payloads that a log file cannot hold: a trailing space marks an unfinished batch."""
    for event in events:
        if not event.state[-1:].strip():
            raise InvalidInputError("an event's payload must not be empty or end in white space")


class TailRecorder(AggregateRecorder):
    """A recorder that implements `select_events` by filtering the result of `read_after`."""

    @abstractmethod
    def read_after(self, originator_id: UUID | str, version: int) -> Sequence[StoredEvent]:
        """Return the events after a version, oldest first."""

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        events = self.read_after(originator_id, gt or 0)
        if lte is not None:
            events = [event for event in events if event.originator_version <= lte]
        if desc:
            events = events[::-1]
        return events if limit is None else events[:limit]
