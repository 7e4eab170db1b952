"""The bytes of a `.session-control` journal: lines of a checksum, a space and JSON. No I/O."""

import codecs
from dataclasses import dataclass, field
from hashlib import sha256

from kcode_session_history.domain.errors import CorruptionError, InvalidInputError

CHECKSUM_LENGTH = 64


def encode(record: bytes) -> bytes:
    """Encode a record as a line."""
    if not record or b"\n" in record or record.endswith(b"\r"):
        raise InvalidInputError("a control record must be one line, and not empty")
    return b"%b %b\n" % (_checksum(record), record)


@dataclass(slots=True)
class JournalScan:
    """The complete records found by a scan. Bytes after `end` are a torn tail or `damage`."""

    end: int
    records: list[bytes] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    damage: CorruptionError | None = None


def scan(data: bytes, base: int, path: str) -> JournalScan:
    """Decode the lines of `data`, which starts at offset `base` of its file."""
    found = JournalScan(base)
    *lines, tail = data.split(b"\n")
    for line in lines:
        end = found.end + len(line) + 1
        if line.strip():
            record = _record(line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r"))
            if record is None:
                found.damage = CorruptionError("a record's checksum is wrong", path, found.end)
                return found
            found.records.append(record)
            found.ends.append(end)
        found.end = end
    # A complete record followed by anything but a newline is damage: no crash leaves that.
    tail = tail.rstrip(b"\0")
    if not tail.endswith(b"\r") and _record(tail[:-1]):
        found.damage = CorruptionError("a record's newline is damaged", path, found.end)
    return found


def _checksum(record: bytes) -> bytes:
    return sha256(record).hexdigest().encode()


def _record(line: bytes) -> bytes | None:
    checksum, _, record = line.partition(b" ")
    return record if record and checksum == _checksum(record) else None
