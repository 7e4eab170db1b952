"""The ports for the stored formats. Every store uses the same ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from eventsourcing.persistence import JSONTranscoder, Mapper, StoredEvent

from kcode_session_history.application.ports.streams import LogHeader
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.metadata import SessionMetadata
from kcode_session_history.domain.control.state import ControlEvent, Key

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


class JournalCodec(Codec[ControlEvent, ControlEvent]):
    """The mapper of the journal."""

    @abstractmethod
    def keys_in(self, raw_journal: bytes) -> list[Key]:
        """List the keys that can still be read in a damaged journal. Some may not be its own."""


class ArchiveContents(NamedTuple):
    """An archive, taken apart. Old archives have no metadata."""

    header: object
    events: Sequence[StoredEvent]
    metadata: SessionMetadata | None


class ArchiveCodec(Protocol):
    """The format of a session's archive."""

    def encode(
        self, header: LogHeader, events: Iterable[StoredEvent], state: Chatend | None
    ) -> Iterator[bytes]:
        """Write a log and its final state. No clock is read, so a retry gives the same bytes."""

    def decode(self, archive: bytes | str | Mapping[str, Any]) -> ArchiveContents:
        """Take an archive apart, or raise `CorruptionError` or `UnsupportedFormatError`."""


class Codecs(NamedTuple):
    """All the stored formats that the application uses."""

    log: LogCodec
    journal: JournalCodec
    archive: ArchiveCodec
