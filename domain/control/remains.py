"""Finds the IDs that can still be read in a damaged journal, whose JSON may no longer parse."""

import re
from contextlib import suppress

from pydantic_core import from_json

from kcode_session_history.domain.control.state import Key

_STRING = rb'\s*:\s*("(?:[^"\\]|\\.){1,1530}")'  # an ID is 255 bytes, each escaped in 6 at most
# The kind of key, what marks a line that has one, and the key's own name.
_PLACES = [
    (kind, marker, re.compile(name + _STRING))
    for kind, marker, name in (
        ("start", b"", b'"startIdempotencyId"'),
        ("source", b'"ingressSource"', b'"idempotencyId"'),
        ("command", b'"session_command"', b'"id"'),
        ("stop", b'"session_stop"', b'"id"'),
    )
]


def keys_in(remains: bytes) -> list[Key]:
    """List the keys that may be the session's. A caller's own JSON can add some that are not."""
    keys: dict[Key, None] = {}
    for line in remains.splitlines():
        for kind, marker, pattern in _PLACES:
            for text in pattern.findall(line) if marker in line else ():
                with suppress(ValueError):
                    keys[Key(kind, from_json(text))] = None
    return list(keys)
