"""The bytes of a `.session-log`. No I/O.

After the magic come frames: a kind, a length, the payload's SHA-256, and the payload. Each event
of a batch but the last ends in a space, so a batch that a crash cut short can be recognised.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate

from eventsourcing.persistence import StoredEvent
from pydantic_core import from_json, to_json

from kcode_session_history.application.ports.streams import LOG_FORMAT_VERSION, LogHeader
from kcode_session_history.domain.errors import CorruptionError, UnsupportedFormatError

MAGIC = b"KSESSIONLOG\n"
HEADER, EVENT, SEAL = 1, 2, 3

_PREFIX = struct.Struct("<BQ32s")
_HASHER = sha256()  # a copy spares OpenSSL its search for the algorithm
_CONTINUED = b" "
_CONTROL_BYTE = re.compile(rb"[\x00-\x1f]")


def frame(kind: int, payload: bytes) -> bytes:
    """Encode one frame."""
    hasher = _HASHER.copy()
    hasher.update(payload)
    return _PREFIX.pack(kind, len(payload), hasher.digest()) + payload


def encode_header(header: LogHeader) -> bytes:
    """Encode the start of a log."""
    return MAGIC + frame(HEADER, to_json(header.to_dict()))


def encode_batch(events: Sequence[StoredEvent], offset: int) -> tuple[bytes, list[int]]:
    """Encode events that must be read whole or not at all, and give the offset after each."""
    last = frame(EVENT, events[-1].state)
    if len(events) == 1:
        return last, [offset + len(last)]
    parts = [*(frame(EVENT, event.state + _CONTINUED) for event in events[:-1]), last]
    return b"".join(parts), list(accumulate(map(len, parts), initial=offset))[1:]


def decode_header(data: bytes, path: str, session_id: str | None = None) -> tuple[LogHeader, int]:
    """Decode the start of a log, and give the offset that follows it. Check its ID, if given."""
    if not data.startswith(MAGIC):
        raise CorruptionError("not a session log: the magic is wrong", path, 0)
    start = len(MAGIC) + _PREFIX.size
    if len(data) < start:
        raise CorruptionError("the header is cut off", path, len(MAGIC))
    kind, length, digest = _PREFIX.unpack_from(data, len(MAGIC))
    payload = data[start : start + length]
    if kind != HEADER or len(payload) != length or sha256(payload).digest() != digest:
        raise CorruptionError("the header is damaged", path, len(MAGIC))
    try:
        fields = from_json(payload)
    except ValueError:
        fields = None
    match fields:
        case {"formatVersion": version} if version != LOG_FORMAT_VERSION:
            raise UnsupportedFormatError(f"{path}: unknown log format version {version!r:.80}")
        case {"formatVersion": _, "sessionId": str(name), "createdAt": str(time)} if time.strip():
            if session_id not in (None, name):
                raise CorruptionError(f"this is the log of {name!r:.80}", path, len(MAGIC))
            return LogHeader(name, time), start + length
    raise CorruptionError("the header lacks a field", path, len(MAGIC))


@dataclass(slots=True)
class FrameScan:
    """The acknowledged events in some bytes. What lies after `end` is a torn tail, or `damage`."""

    end: int
    payloads: list[bytes] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    sealed: bool = False
    damage: CorruptionError | None = None


def scan(data: bytes, at: int, base: int, path: str) -> FrameScan:
    """Decode the frames from index `at` of `data`, which starts at offset `base` of its file."""
    found = FrameScan(base + at)
    payloads, ends, size = found.payloads, found.ends, len(data)
    unpack, prefix = _PREFIX.unpack_from, _PREFIX.size
    closed, problem = 0, None
    while size - at >= prefix:
        kind, length, digest = unpack(data, at)
        end = at + prefix + length
        payload = data[at + prefix : end]
        whole = end <= size and sha256(payload).digest() == digest
        if whole and kind == EVENT and length:
            ends.append(base + end)
            if payload[-1] == 0x20:
                payloads.append(payload.rstrip())
            else:
                payloads.append(payload)
                closed, found.end = len(payloads), base + end
        elif whole and kind == SEAL and not length:
            closed, found.end, found.sealed = len(payloads), base + end, True
            at, problem = end, None if _only_zeros(data, end) else "data follows the seal"
            break
        else:
            problem = None if _only_zeros(data, at) else _fault(kind, length, digest, payload)
            break
        at = end
    del payloads[closed:], ends[closed:]
    if problem:
        found.damage = CorruptionError(problem, path, base + at)
    return found


def _only_zeros(data: bytes, start: int) -> bool:
    return data.count(0, start) == len(data) - start


def _fault(kind: int, length: int, digest: bytes, present: bytes) -> str | None:
    """Say what is wrong with a frame, or give `None` if a crash only cut it short."""
    if kind not in (EVENT, SEAL):
        return f"a frame has the wrong kind, {kind}"
    if len(present) == length:
        whole = sha256(present).digest() == digest
        return f"a frame has the wrong kind, {kind}" if whole else "a frame's checksum is wrong"
    # A damaged length also points past the end. But then the payload is all there, and any frame
    # after it has bytes that JSON never does.
    text = present.rstrip(b"\0")
    if kind == SEAL or _CONTROL_BYTE.search(text) or sha256(text).digest() == digest:
        return "a frame's length is wrong"
    return None
