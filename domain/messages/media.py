"""Large media, which is kept in objects instead of in the log.

When a message is added, each large run of base64 is cut out of it and staged as an object, and the
box's metadata says where it was. In memory, a short placeholder stands in its place, so converting
and measuring a message never touches the data. It is put back as a request is handed out.
"""

import binascii
import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from kcode_session_history.domain.chatend.boxes import BoxContent
from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.chatend.objects import ObjectAccess
from kcode_session_history.domain.errors import InvalidInputError, NotFoundError
from kcode_session_history.domain.messages.parts import (
    Media,
    Path,
    Reading,
    flattened,
    holder,
    replaced,
)

T = TypeVar("T")

KEY = "providerMedia"
LARGE = 64 * 1024
"""The length of base64 from which media becomes an object."""
MAX_NAMED_IMAGE_BYTES = 20 * 1024 * 1024

# The random part keeps any text that a user could write from passing for a placeholder.
_MARK = f"<media {secrets.token_hex(8)} "
_PLACEHOLDER = re.compile(rf"{_MARK}(pending:\d+) (\d+) (base64|text)>\Z")
_DATA_URL = re.compile(r"data:([^,]{1,200});base64,")


class Extract(NamedTuple):
    """Media that was cut out of a message. Odd base64 is kept as text, so that it stays exact."""

    path: Path
    media_type: str
    data: bytes
    length: int
    encoding: str


def extract(item: Any, reading: Reading) -> tuple[Any, list[Extract]]:
    """Return a message without its large media, and that media."""
    large = [it for it in flattened(reading.parts) if type(it) is Media and len(it.data) >= LARGE]
    extracts = []
    for path, text in list(_strings(item)) if large else ():
        prefix = url[0] if (url := _DATA_URL.match(text)) else ""
        media = next(
            (
                it
                for it in large
                if len(it.data) == len(text) - len(prefix) and text.endswith(it.data)
            ),
            None,
        )
        if media:
            data, encoding = _decoded(media.data)
            media_type = media.media_type if encoding == "base64" else "text/plain"
            extracts.append(
                Extract(
                    path, media_type or "application/octet-stream", data, len(media.data), encoding
                )
            )
            item = replaced(item, path, prefix)
    return item, extracts


def references(content: BoxContent) -> list[tuple[PendingId, int, str, Path]]:
    """List a message's objects, each with its length as text, its encoding and its path."""
    listed = content.metadata.get(KEY) if isinstance(content.metadata, dict) else None
    found = []
    for reference in listed if isinstance(listed, list) else ():
        match reference:
            case [str(name), int(length), "base64" | "text" as encoding, *path] if path:
                with suppress(InvalidInputError):
                    found.append((PendingId(name), length, encoding, tuple(path)))
    return found


def mark() -> str:
    """Return what starts a placeholder in this process."""
    return _MARK


def with_our_mark(text: bytes, old_mark: str) -> bytes:
    """Take over the placeholders in JSON that another process has written."""
    return text.replace(old_mark.encode(), _MARK.encode())


def placeholder(name: PendingId, length: int, encoding: str = "base64") -> str:
    """Return what stands in a message for an object's data."""
    return f"{_MARK}{name} {length} {encoding}>"


def with_placeholders(item: Any, content: BoxContent) -> Any:
    """Mark the places of a stored message's objects."""
    for name, length, encoding, path in references(content):
        with suppress(LookupError, TypeError):
            holder(item, path)[path[-1]] += placeholder(name, length, encoding)
    return item


def real_length(data: str) -> int:
    """Return the length of some media's base64, which may be a placeholder."""
    found = _PLACEHOLDER.match(data) if data.startswith(_MARK) else None
    return int(found[2]) if found else len(data)


def restore(value: T, objects: ObjectAccess | None) -> T:
    """Put the data in place of each placeholder. The value must be a copy, since it is changed."""
    for path, text in list(_strings(value)):
        if text.endswith(">") and (found := _PLACEHOLDER.search(text)):
            if objects is None:
                raise NotFoundError(
                    f"this state is detached from its store, and from the object {found[1]}"
                )
            data = objects.as_text(PendingId(found[1]), is_base64=found[3] == "base64")
            holder(value, path)[path[-1]] = text[: found.start()] + data
    return value


def _decoded(text: str) -> tuple[bytes, str]:
    with suppress(binascii.Error, ValueError):
        if b64encode(data := b64decode(text, validate=True)).decode() == text:
            return data, "base64"
    return text.encode(), "text"


def _strings(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(member, (*path, key))
