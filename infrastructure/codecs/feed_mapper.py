"""Maps a feed's entry to JSON, which starts with its session and its last position."""

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import to_json

from kcode_session_history.domain.checks import unreadable
from kcode_session_history.domain.feed_entries import FeedEntry

_CAMEL = ConfigDict(alias_generator=to_camel, serialize_by_alias=True)
_adapter = TypeAdapter(tuple[FeedEntry], config=_CAMEL)  # Only a container takes a config.


def encode_entry(entry: FeedEntry) -> bytes:
    """Encode an entry. Its session comes twice, so that a damaged one is still known to be its."""
    return b'%b,"of":%b}' % (_adapter.dump_json((entry,))[1:-2], to_json(entry.session_id))


def decode_entry(stored: bytes) -> FeedEntry:
    """Decode an entry, or raise `CorruptionError`."""
    try:
        return _adapter.validate_json(b"[%b]" % stored)[0]
    except ValidationError as error:
        raise unreadable("an entry of the feed", error) from None
