"""The two event streams, each an `eventsourcing` application over a mapper and a recorder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

from eventsourcing.application import Application
from eventsourcing.persistence import (
    AggregateRecorder,
    InfrastructureFactory,
    JSONTranscoder,
    Mapper,
    StoredEvent,
)
from eventsourcing.popo import POPOFactory
from eventsourcing.utils import Environment, EnvType

from kcode_session_history.domain.chatend.events import Event

A = TypeVar("A")
R = TypeVar("R")
W = TypeVar("W")


LogEntry: TypeAlias = tuple[str, Event, str | None]
"""A session's ID, its event, and for an upload the file name that is stored in its place."""

if TYPE_CHECKING:
    # Its signatures want the aggregate's ID on each event, which the stored formats leave out.
    _Mapper = Any
else:
    _Mapper = Mapper


class Codec(_Mapper, ABC, Generic[W, R]):  # type: ignore[misc]
    """A mapper that writes a `W` and reads an `R`, in a fixed format."""

    def __init__(self) -> None:
        super().__init__(JSONTranscoder())

    @abstractmethod
    def to_stored_event(self, domain_event: W) -> StoredEvent:
        """Encode an event, or raise `InvalidInputError` if it is too large."""

    @abstractmethod
    def to_domain_event(self, stored_event: StoredEvent) -> R:
        """Decode an event, or raise `CorruptionError` or `UnsupportedFormatError`."""


class LogCodec(Codec[LogEntry, Event]):
    """The mapper of the log."""

    @abstractmethod
    def is_message(self, stored_event: StoredEvent) -> bool:
        """Tell, without decoding, that an event creates a box. `False` means perhaps not."""


class Stream(Application[str], Generic[W, R]):
    """One kind of aggregate. It has no global order, so it takes an aggregate recorder."""

    def __init__(self, codec: Codec[W, R], recorder: AggregateRecorder) -> None:
        self._parts = codec, recorder
        super().__init__()
        self.append = cast(Callable[[Sequence[W]], object], self.events.put)
        """Stores a batch."""

    def __del__(self) -> None:
        """Do nothing. The store has its own owner, and the library's finalizer can fail at exit."""

    def construct_env(self, name: str, env: EnvType | None = None) -> Environment:
        """Ignore the process's variables: they belong to the host's own applications."""
        return Environment(name, {})

    def construct_factory(self, env: Environment) -> InfrastructureFactory[Any]:
        """Spare the search for one: all that it makes here is the stock event store."""
        return POPOFactory(env)

    def construct_mapper(self) -> Mapper[str]:
        """Use the given mapper."""
        return self._parts[0]

    def construct_recorder(self) -> Any:
        """Use the given recorder."""
        return self._parts[1]

    def after(self, session_id: str, version: int) -> Iterator[R]:
        """Read what follows a version."""
        return self.events.get(session_id, gt=version)  # type: ignore[return-value]

    def load(self, session_id: str, evolve: Callable[[Iterable[R]], A]) -> A:
        """Rebuild an aggregate from all its events."""
        project: Any = lambda _, events: evolve(events)  # noqa: E731
        aggregate: Any = self.repository.get(session_id, projector_func=project)
        return aggregate  # type: ignore[no-any-return]
