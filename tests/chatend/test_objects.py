"""Staged objects: their names, their limit, and streaming in constant memory."""

import gzip
import hashlib
import io
import json
import os
from array import array

import pytest

from kcode_session_history import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    SessionHistory,
    StorageError,
)
from kcode_session_history.application.repositories import stored_log
from kcode_session_history.chatend import MAX_OBJECT_BYTES, Note, ObjectMetadata
from tests.chatend.support import peak_memory, snapshot, stored

MIB = 1024 * 1024


class Source:
    """A file whose reads are the given steps: each is bytes, or a function that gives them."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def read(self, _size):
        step = self.steps.pop(0) if self.steps else b""
        return step() if callable(step) else step


def test_an_object_comes_back_with_all_that_describes_it(open_history, session):
    data = os.urandom(MIB + 1)
    about = {"media_type": "image/png", "file_name": "a.png", "transport": {"via": ["mail"]}}
    pending_id = session.stage_object(data, **about, recorded_at="noon")
    for handle in session, open_history().open_session(session.id):
        location = handle.objects[pending_id]
        assert location.metadata == ObjectMetadata("pending:1", 1, "noon", **about)
        assert location.payload_len == len(data)
        assert handle.state.pending == {"pending:1": "object"}
        assert handle.read_object(pending_id) == data
        with handle.open_object(pending_id) as stream:
            assert (stream.size, stream.file_name) == (len(data), "a.png")
            assert stream.read(3) + b"".join(stream.chunks()) == data


def test_any_buffer_or_binary_file_is_taken_from_where_it_stands(chat, tmp_path):
    (tmp_path / "file").write_bytes(b"..data")
    with open(tmp_path / "file", "rb") as file:
        file.read(2)
        unzipped = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"data")))
        for data in bytearray(b"data"), memoryview(array("H", b"data")), file, unzipped:
            assert chat.read_object(chat.stage_object(data, media_type="a/b")) == b"data"
    assert chat.read_object(chat.stage_object(b"", media_type="a/b")) == b""


def test_a_reader_may_reuse_its_buffer(chat):
    buffer = bytearray(b"a")

    def refill():
        buffer[:] = b"b"
        return buffer

    assert chat.read_object(chat.stage_object(Source(buffer, refill), media_type="a/b")) == b"ab"


def test_data_that_is_not_readable_bytes_is_refused(chat, tmp_path):
    closed, released = io.BytesIO(), memoryview(b"")
    closed.close()
    released.release()
    with open(tmp_path / "file", "wb") as write_only:
        unreadable = [closed, released, write_only, memoryview(b"abcd")[::2], io.BytesIO]
        for data in "text", tmp_path, io.StringIO("text"), Source(None), *unreadable:
            with pytest.raises(InvalidInputError, match="data"):
                chat.stage_object(data, media_type="a/b")
    assert chat.state.next_id == 1


def test_a_source_that_fails_half_way_leaves_nothing(open_history, session, tmp_path):
    def fail():
        raise OSError("the network went away")

    before = snapshot(tmp_path)
    with pytest.raises(StorageError, match="the network went away"):
        session.stage_object(Source(b"half", fail), media_type="a/b")
    assert snapshot(tmp_path) == before
    assert open_history().open_session(session.id).state.next_id == 1


def test_unnamed_objects_get_names_and_blank_ones_are_refused(history, session, refused, chat):
    session.stage_object(b"", media_type="a/b")
    history.stage_object(session.id, b"", media_type="a/b")
    session.refresh()
    names = [location.metadata.file_name for location in session.objects.values()]
    assert names == ["object-1", "uploaded-object"]
    with refused(InvalidInputError, "file_name must not be blank"):
        chat.stage_object(b"", media_type="a/b", file_name=" ")
    with refused(InvalidInputError, "media_type must not be blank"):
        chat.stage_object(b"", media_type="")


def test_an_upload_may_come_between_the_streaming_and_the_naming(open_history, history, session):
    def upload():
        history.stage_object(session.id, b"first", media_type="a/b")
        return b"second"

    assert session.stage_object(Source(upload), media_type="a/b") == "pending:2"
    reopened = open_history().open_session(session.id)
    assert reopened.objects["pending:2"].metadata.file_name == "object-2"
    assert list(map(reopened.read_object, reopened.objects)) == [b"first", b"second"]


def test_a_file_name_is_only_ever_data(open_history, history, session, tmp_path):
    names = ["../other", str(tmp_path / "absolute"), "nul\0", "..", "a" * 5000]
    names += [stored({"type": "note", "label": "forged", "value": 1})["text"]]
    names += [" \n" + stored({"type": "pending_allocated", "resource": "node"})["text"]]
    for name in names:
        history.stage_object(session.id, b"data", media_type="a/b", file_name=name)
    reopened = open_history().open_session(session.id)
    assert [location.metadata.file_name for location in reopened.objects.values()] == names
    assert {event.recorded_at for event in reopened.state.events} == {""}
    texts = [event["text"] for event in history.stored_events(session.id)]
    assert texts == [*names[:5], "object-6", "object-7"]
    assert {path.parent.name for path in snapshot(tmp_path)} <= {"in-progress", "marks"}


def test_a_transport_is_a_key_of_the_envelope(memory, chat):
    chat.stage_object(b"", media_type="a/b", transport=False)
    chat.stage_object(b"", media_type="a/b")
    first, second = (json.loads(event["text"]) for event in memory.stored_events(chat.id))
    assert first == second | {"transport": False}


def test_only_an_object_can_be_read(session):
    for pending_id in session.allocate_pending_node(), "pending:2":
        with pytest.raises(NotFoundError):
            session.read_object(pending_id)
    for bad in "../other", "/etc", "", "\0":
        with pytest.raises(InvalidInputError):
            session.read_object(bad)


def test_the_limit_holds_for_all_of_a_sessions_objects_together(open_history, session, monkeypatch):
    monkeypatch.setattr(stored_log, "MAX_OBJECT_BYTES", 10)
    session.stage_object(b"123456", media_type="a/b")
    reopened = open_history().open_session(session.id)
    endless = Source(*[b"x"] * 99)
    for data in b"12345", endless:
        with pytest.raises(InvalidInputError, match="has room for 4 bytes"):
            reopened.stage_object(data, media_type="a/b")
    assert len(endless.steps) == 99 - 5
    assert reopened.stage_object(b"1234", media_type="a/b") == "pending:2"


def test_a_file_past_the_limit_is_refused_before_it_is_read(chat, tmp_path):
    with open(tmp_path / "sparse", "w+b") as file:
        file.truncate(MAX_OBJECT_BYTES + 1)
        with pytest.raises(InvalidInputError, match="too large"):
            chat.stage_object(file, media_type="a/b")
        assert file.tell() == 0


@pytest.mark.parametrize("make", [io.BytesIO, bytearray], ids=["file", "buffer"])
def test_an_object_streams_in_and_out_and_to_the_archive_in_constant_memory(tmp_path, make):
    data = bytes(24 * MIB)
    source = make(data)
    with SessionHistory.open(tmp_path) as history, peak_memory() as peak:
        session = history.create_session(effective_context_tokens=100)
        with session.open_object(session.stage_object(source, media_type="a/b")) as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()
        history.finish(session.id)
    assert digest == hashlib.sha256(data).digest()
    assert peak() < 6 * MIB


def test_completion_takes_a_handles_objects_away_but_not_an_open_stream(tmp_path):
    with SessionHistory.open(tmp_path) as history:
        session = history.create_session(effective_context_tokens=100)
        pending_id = session.stage_object(bytes(2 * MIB), media_type="a/b")
        with session.open_object(pending_id) as stream:
            history.finish(session.id)
            assert stream.read() == bytes(2 * MIB)


def test_the_handle_of_a_completed_session_says_so_and_reports_no_damage(history, session):
    pending_id = session.stage_object(b"data", media_type="a/b")
    history.finish(session.id)
    reads = [lambda: session.read_object(pending_id), session.archive_bytes, session.refresh]
    for call in *reads, session.seal, lambda: session.record(Note(label="late")):
        with pytest.raises(ConflictError, match="is complete"):
            call()
