"""What the rules of all three formats need in order to read untrusted JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Json = Mapping[str, Any]
Faults = Iterator[str]

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
OPENAI_MAX_BYTES = 50_000_000
OPENAI_MAX_CALL_ID = 64


def objects_in(value: object) -> list[Json]:
    """Return the objects of a list. Anything else has none."""
    if not isinstance(value, list | tuple):
        return []
    return [item for item in value if isinstance(item, Mapping)]


def is_list_of_objects(value: object) -> bool:
    """Return whether a value is a list that holds nothing but objects."""
    return isinstance(value, list | tuple) and len(objects_in(value)) == len(value)


def object_at(parent: Json, key: str) -> Json:
    """Return the object under a key, or an empty one."""
    value = parent.get(key)
    return value if isinstance(value, Mapping) else {}


def text_at(parent: Json, key: str) -> str:
    """Return the string under a key, or an empty one."""
    value = parent.get(key)
    return value if isinstance(value, str) else ""


def data_url_type(url: str) -> str | None:
    """Return the media type of a `data:` URL, or None for any other string."""
    return url[5:200].split(",")[0].split(";")[0] if url.startswith("data:") else None


def at(place: str, faults: Faults) -> Faults:
    """Say where each fault is."""
    return (f"{place}: {fault}" for fault in faults)


def check_size(request: Json, limit: int) -> Faults:
    """Check that a request can be sent as JSON, within a number of bytes."""
    try:
        size = len(json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode())
    except (TypeError, ValueError) as error:
        yield f"the request is not JSON: {error}"
    else:
        if size > limit:
            yield f"the request has {size} bytes, and the limit is {limit}"


def check_image_url(url: str) -> Faults:
    """Check the media type of an inline image, as OpenAI does."""
    media_type = data_url_type(url)
    # OpenAI reads the image itself, so the common misspelling passes there.
    if media_type is not None and media_type not in (*IMAGE_TYPES, "image/jpg"):
        yield f"an image cannot be {media_type!r}"


def check_openai_call_id(call_id: str) -> Faults:
    """Check the length of a call's ID, as OpenAI's newer models do."""
    if not 0 < len(call_id) <= OPENAI_MAX_CALL_ID:
        yield f"the call ID {call_id!r} must have 1 to {OPENAI_MAX_CALL_ID} characters"
