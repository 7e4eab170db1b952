"""Helpers, with a writer of logs that shares no code with the library's."""

import hashlib
import json
import struct
import tracemalloc
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from kcode_session_history.chatend import BoxOwner, SessionKind, SessionMetadata

NOW = "2027-01-02T14:00:09Z"
SESSION_ID = "0b9e7c52-3f1d-4a68-9c07-5d2e8f4a6b13"
METADATA = SessionMetadata(SESSION_ID, SessionKind.CONVERSATION, "2027-01-01T00:00:00Z", 1000)
USER, KENNEDY, SYSTEM = BoxOwner.USER, BoxOwner.KENNEDY, BoxOwner.SYSTEM
HALF_AN_EMOJI = "\ud83d"


def clock():
    return datetime(2027, 1, 2, 14, 0, 9, 500, tzinfo=UTC)


@contextmanager
def raises(error, message):
    with pytest.raises(error) as caught:
        yield
    assert str(caught.value) == message, caught.value


def nested(levels):
    value = "core"
    for _ in range(levels):
        value = [value]
    return value


def exactly(value):
    """Spell JSON so that 1, 1.0 and true differ, and so does the order of keys."""
    return json.dumps(value)


def kinds_of(session, event_ids):
    return [session.state.event(event_id).kind for event_id in event_ids]


def snapshot(directory):
    """Give the content of each file of a store but its locks."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.parent.name != "run")
    return {path: path.read_bytes() for path in files}


def frame(kind, payload):
    return struct.pack("<BQ", kind, len(payload)) + hashlib.sha256(payload).digest() + payload


def stored(kind, role="system-message", **envelope):
    text = {"contextEventVersion": 1, "recordedAt": "then", "kind": kind, **envelope}
    return {"role": role, "text": json.dumps(text)}


def created(name="Box", owner=None, **content):
    owner = owner or {"kind": "system"}
    return stored({"type": "box_created", "name": name, "owner": owner, "content": content})


def log_in(directory):
    return directory / f"{SESSION_ID}.session-log"


def write_log(directory, events, **header):
    """Write the log of `METADATA`, and give its path."""
    usual = {"formatVersion": "0.2.1", "sessionId": SESSION_ID, "createdAt": METADATA.created_at}
    frames = [frame(1, json.dumps(usual | header).encode())]
    frames += [frame(2, json.dumps(event).encode()) for event in events]
    directory.mkdir(parents=True, exist_ok=True)
    log_in(directory).write_bytes(b"KSESSIONLOG\n" + b"".join(frames))
    return log_in(directory)


def write_object(directory, event_id, data, name=b"photo.png", media_type=b"image/png"):
    head = struct.pack("<HIIQ", 5, len(name), len(media_type), len(data))
    body = hashlib.sha256(data).digest() + b"0.2.1" + name + media_type + data
    path = directory / f"{SESSION_ID}-{event_id - 1}.pending-object"
    path.write_bytes(b"KSPENDING01\n" + head + body)
    return path


@contextmanager
def peak_memory():
    """Gives a function that tells, after the block, the most bytes that it held at once."""
    tracemalloc.start()
    try:
        yield lambda: peak
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
