"""The ports for streamed data: staged objects and the archive."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from kcode_session_history.domain.chatend.identifiers import EventId

CHUNK_BYTES = 1024 * 1024


class ObjectInfo(NamedTuple):
    """Describes a stored object. `offset` is where its data starts, in a store that has files."""

    file_name: str
    media_type: str
    size: int
    offset: int = 0


class StagedObject(Protocol):
    """Data that is stored, but is not yet any event's object."""

    size: int

    def place(self, event_id: EventId, file_name: str) -> None:
        """Make it this event's object, in place of any left-over. The session's lock is held."""


class Objects(Protocol):
    """Each session's staged objects, streamed. A missing or damaged one is a `CorruptionError`."""

    def stage(
        self, session_id: str, chunks: Iterable[bytes], file_name: str, media_type: str
    ) -> AbstractContextManager[StagedObject]:
        """Store data, without the session's lock. Unless it is placed, it is dropped on exit."""

    def describe(self, session_id: str, event_id: EventId) -> ObjectInfo:
        """Check an object's header and length."""

    def read(self, session_id: str, event_id: EventId) -> Iterator[bytes]:
        """Stream an object. If its hash is wrong, raise before the end."""


class Archive(Protocol):
    """Permanent, immutable storage for what completed sessions leave."""

    def put(self, chunks: Iterable[bytes]) -> str:
        """Store data durably, and give an ID that no other data has."""

    def read(self, archive_id: str) -> Iterator[bytes]:
        """Stream data. Raise `NotFoundError`, or `CorruptionError` before the end."""
