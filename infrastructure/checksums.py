"""SHA-256 over streams."""

from collections.abc import Iterable, Iterator
from hashlib import sha256

from kcode_session_history.domain.errors import CorruptionError


def verified(chunks: Iterable[bytes], digest: bytes, damage: CorruptionError) -> Iterator[bytes]:
    """Yield the chunks, holding back the last one until the hash has been verified."""
    hasher, held = sha256(), b""
    for chunk in chunks:
        if held:
            yield held
        hasher.update(chunk)
        held = chunk
    if hasher.digest() != digest:
        raise damage
    yield held
