"""What a session knows about its staged objects."""

from base64 import b64encode
from typing import NamedTuple, Protocol

from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.values import Count, Json, Text, Value, value

MAX_OBJECT_BYTES = 32 * 1024 * 1024 * 1024
"""The most that one object, and all the objects of a session together, may hold."""


@value(camel=True)
class ObjectMetadata(Value):
    """Describes a staged object. `recorded_at` is empty for an upload."""

    pending_id: PendingId
    event_id: Count
    recorded_at: Text
    media_type: Text
    file_name: Text | None = None
    transport: Json = None


@value(camel=True)
class ObjectLocation(Value):
    """A staged object's description, and where its data lies in what the store keeps."""

    metadata: ObjectMetadata
    payload_offset: Count
    payload_len: Count


class ObjectAccess(Protocol):
    """Reads one session's objects, wherever they are by now."""

    def describe(self, name: PendingId) -> tuple[str, int]:
        """Return an object's media type and its size, or raise `NotFoundError`."""

    def as_text(self, name: PendingId, *, is_base64: bool) -> str:
        """Return an object's data in base64 or else as UTF-8, or raise `NotFoundError`."""


class NewObject(NamedTuple):
    """An object that is stored together with the events of a batch."""

    data: bytes
    media_type: str
    file_name: str | None = None


def encoded(data: bytes, *, is_base64: bool) -> str:
    """Return an object's data as it stood in its message."""
    return (b64encode(data) if is_base64 else data).decode()
