"""A torn tail is cut, damage is reported, and a failing disk loses nothing acknowledged."""

import errno
import os

import pytest

from kcode_session_history import CorruptionError, SessionHistory, StorageError, integration
from kcode_session_history.chatend import Event, Note
from kcode_session_history.infrastructure.files.disk import Disk
from tests.chatend.support import METADATA, USER, log_in, snapshot, write_object


@pytest.fixture
def path(tmp_path):
    return log_in(tmp_path)


@pytest.fixture
def log(path):
    """A session with one event."""
    session = integration.create_session(path, METADATA)
    session.record(Note(label="kept"), recorded_at="")
    return session


def reopen(path, **options):
    return integration.open_session(path, METADATA, **options)


def labels(session):
    return [event.kind.label for event in session.state.events]


def add_batch(session, names):
    first = session.state.next_id
    session.commit_events(Event(first + n, "", Note(label=name)) for n, name in enumerate(names))


def each_bit_flipped(path, offsets):
    whole = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for offset in offsets:
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([whole[offset] ^ 1 << bit]), offset)
                yield offset
            os.pwrite(file.fileno(), whole[offset : offset + 1], offset)


def test_a_batch_cut_at_any_byte_is_whole_or_absent(path, log):
    start = path.stat().st_size
    add_batch(log, "abc")
    whole = path.read_bytes()
    for end in range(start, len(whole) + 1):
        path.write_bytes(whole[:end])
        reopen(path).record(Note(label="new"))
        batch = ["a", "b", "c"] if end == len(whole) else []
        assert labels(reopen(path)) == ["kept", *batch, "new"]


def test_a_seal_cut_at_any_byte_is_absent(path, log):
    start = path.stat().st_size
    log.seal()
    whole = path.read_bytes()
    for end in range(start, len(whole)):
        path.write_bytes(whole[:end])
        assert reopen(path).record(Note(label="new")) == 2


@pytest.mark.parametrize("sealed", [False, True], ids=["open", "sealed"])
def test_any_flipped_bit_is_damage_and_changes_no_file(path, log, sealed):
    start = path.stat().st_size
    add_batch(log, "a" if sealed else "ab")
    if sealed:
        log.seal()
    size = path.stat().st_size
    for offset in each_bit_flipped(path, range(start if sealed else 0, size)):
        damaged = path.read_bytes()
        with pytest.raises(CorruptionError) as caught:
            reopen(path)
        assert (caught.value.path, caught.value.offset <= offset) == (str(path), True)
        assert path.read_bytes() == damaged


@pytest.mark.parametrize("zeros", [1, 8, 9, 40, 41, 42, 512, 4096, 8192])
def test_trailing_zeros_are_a_torn_tail_that_only_a_writer_cuts(path, log, zeros, caplog):
    padded = path.read_bytes() + bytes(zeros)
    path.write_bytes(padded)
    assert labels(reopen(path, read_only=True)) == ["kept"]
    assert path.read_bytes() == padded
    log.record(Note(label="new"))
    assert f"torn tail of {zeros} bytes" in caplog.text
    assert labels(reopen(path)) == ["kept", "new"]


def test_zeros_in_the_middle_are_damage(path, log):
    start = path.stat().st_size
    log.record(Note(label="lost"))
    end = path.stat().st_size
    log.record(Note(label="after"))
    whole = path.read_bytes()
    path.write_bytes(whole[:start] + bytes(end - start) + whole[end:])
    with pytest.raises(CorruptionError, match=f"at offset {start}"):
        reopen(path)


def test_a_handle_writes_nothing_to_a_log_that_has_lost_events(path, log):
    shorter = path.read_bytes()
    log.record(Note(label="lost"))
    path.write_bytes(shorter)
    for call in lambda: log.record(Note(label="new")), log.refresh, log.seal, log.archive_bytes:
        with pytest.raises(CorruptionError, match="has lost events"):
            call()
    assert path.read_bytes() == shorter


def test_an_archive_is_not_made_from_a_log_that_was_damaged_after_it_was_opened(path, log):
    path.write_bytes(path.read_bytes().replace(b"kept", b"kelp"))
    with pytest.raises(CorruptionError):
        log.archive_bytes()


def test_no_flipped_bit_of_an_object_gives_wrong_data(path, log, tmp_path):
    pending_id = log.stage_object(b"data", media_type="t", file_name="n")
    (file,) = tmp_path.glob("*.pending-object")
    size = file.stat().st_size
    # The format has no checksum over the two names, which stand just before the data.
    for _ in each_bit_flipped(file, [*range(size - 6), *range(size - 4, size)]):
        for call in lambda: log.read_object(pending_id), log.seal, log.archive_bytes:
            with pytest.raises(StorageError):
                call()
    assert not reopen(path).is_sealed


def test_an_object_that_is_cut_longer_or_missing_is_found_at_opening(path, log, tmp_path):
    log.stage_object(b"data", media_type="a/b")
    (file,) = tmp_path.glob("*.pending-object")
    whole = file.read_bytes()
    for data in *(whole[:end] for end in range(len(whole))), whole + b"\0", None:
        file.unlink() if data is None else file.write_bytes(data)
        with pytest.raises(CorruptionError, match=file.name):
            reopen(path)


def test_an_upload_is_not_taken_in_without_its_object(tmp_path):
    with SessionHistory.open(tmp_path) as history:
        session = history.create_session(effective_context_tokens=100)
        history.stage_object(session.id, b"data", media_type="a/b")
        next(tmp_path.rglob("*.pending-object")).unlink()
        for call in session.refresh, session.refresh, session.seal:
            with pytest.raises(CorruptionError, match="missing"):
                call()


def test_only_a_writer_removes_the_objects_that_no_event_refers_to(path, log, tmp_path):
    log.stage_object(b"data", media_type="a/b")
    clean = snapshot(tmp_path)
    write_object(tmp_path, 1, b"a note has no object")
    stray = write_object(tmp_path, 3, b"its event was never written")
    stray.with_name(stray.name + ".tmp").write_bytes(b"half of one of Rust's")
    reopen(path, read_only=True)
    assert len(snapshot(tmp_path)) == len(clean) + 3
    reopen(path)
    assert snapshot(tmp_path) == clean


WRITES = {
    "batch": lambda session: session.commit_events(
        Event(session.state.next_id + n, "", Note(label="a")) for n in range(3)
    ),
    "object": lambda session: session.stage_object(b"data" * 99, media_type="a/b"),
    "seal": lambda session: session.seal(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("room", [0, 1, 40])
def test_a_full_disk_refuses_the_write_and_changes_nothing(path, log, monkeypatch, write, room):
    real, before = os.pwrite, snapshot(path.parent)

    def pwrite(fd, data, offset):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room -= 1
        return real(fd, data[:1], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(StorageError, match="No space left"):
            write(log)
    assert (labels(log), log.is_sealed, snapshot(path.parent)) == (["kept"], False, before)
    write(log)
    assert reopen(path).state.events == log.state.events


def test_short_writes_are_carried_on(path, log, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: real(fd, data[:7], offset))
    add_batch(log, "ab")
    log.stage_object(b"data" * 99, media_type="a/b")
    assert reopen(path).read_object("pending:4") == b"data" * 99


@pytest.mark.parametrize("write", ["batch", "seal"])
def test_after_a_failed_sync_nothing_is_written_until_reopening(tmp_path, monkeypatch, write):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with SessionHistory.open(tmp_path) as history:
        session = history.create_session(effective_context_tokens=100)
        session.create_box("kept", USER, "")
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "sync", fail)
            with pytest.raises(StorageError, match="Input/output error"):
                WRITES[write](session)
        assert (session.state.next_id, session.is_sealed) == (2, False)
        session.refresh()
        for any_write in WRITES.values():
            with pytest.raises(StorageError, match="reopen"):
                any_write(session)
        session.close()
        assert history.open_session(session.id).create_box("new", USER, "") == 2
