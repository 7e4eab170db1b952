"""One kind of event stream, on `eventsourcing`'s event store and repository."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

from eventsourcing.application import Repository
from eventsourcing.persistence import AggregateRecorder, EventStore, StoredEvent

from kcode_session_history.application.ports.mappers import EventCodec

A = TypeVar("A")
R = TypeVar("R")
W = TypeVar("W")


class EventStream(Generic[W, R]):
    """Joins a mapper to a recorder. It writes a `W` and reads an `R`."""

    def __init__(self, codec: EventCodec[W, R], recorder: AggregateRecorder) -> None:
        # The library's types want an aggregate's ID on each event, which our formats leave out.
        self._events: Any = EventStore(codec, recorder)
        self._repository: Any = Repository(self._events)
        self.append: Callable[..., object] = self._events.put
        """Stores a batch. Keywords go to the recorder."""

    def encode(self, events: Iterable[W]) -> list[StoredEvent]:
        """Encode events without storing them."""
        return list(map(self._events.mapper.to_stored_event, events))

    def after(self, session_id: str, version: int) -> Iterator[R]:
        """Read the events that follow a version."""
        return cast(Iterator[R], self._events.get(session_id, gt=version))

    def load(self, session_id: str, evolve: Callable[[Iterable[R]], A]) -> A:
        """Rebuild an aggregate from all its events."""
        return cast(A, self._repository.get(session_id, projector_func=lambda _, it: evolve(it)))
