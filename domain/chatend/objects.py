"""What a session knows about its staged objects."""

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
