"""What a directory adds: the completed list, compaction, damage, the feed, and its costs."""

import codecs
import os

import pytest

from kcode_session_history import (
    ConflictError,
    CorruptionError,
    IngressWorker,
    SessionHistory,
    StorageError,
)
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.domain.control import lifecycle
from kcode_session_history.infrastructure.files import announcements
from kcode_session_history.infrastructure.files.disk import Disk
from kcode_session_history.infrastructure.memory.memory_store import MemoryStore
from tests.lifecycle.support import (
    SIZE,
    active,
    append_record,
    claimed,
    command,
    completed,
    die,
    files_of,
    journal,
    path_of,
    pending,
    stop,
)
from tests.lifecycle.test_completion import full

SAVED = {
    "no last newline": bytes.rstrip,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "BOM": lambda text: codecs.BOM_UTF8 + text,
    "blank lines and spaces": lambda text: b"\n  " + text.replace(b"\n", b" \t\n\n  "),
    "a bare ID last": lambda text: b"\n".join(reversed(text.splitlines())),
    "a cut-off receipt": lambda text: text + b'{"sessionObjectId":"cu',
    "one zero": lambda text: text + b"\0",
    "a block of zeros": lambda text: text + bytes(8192),
}


def listed(data):
    with SessionHistory.open(data, read_only=True) as history:
        return [receipt.session_object_id for receipt in history.receipts()]


@pytest.mark.parametrize("save", SAVED)
def test_the_completed_list_reads_and_grows_however_it_was_saved(on_files, data, save):
    first, path = on_files.get(completed(on_files)).id, data / "session-history.txt"
    path.write_bytes(SAVED[save](b"legacy\n" + path.read_bytes()))
    before = listed(data)
    assert sorted(before) == sorted(["legacy", first])
    second = on_files.get(completed(on_files)).id
    assert listed(data) == [*before, second]


def test_a_completed_list_in_another_encoding_is_named(on_files, data):
    (data / "session-history.txt").write_text("legacy\n", encoding="utf-16")
    with pytest.raises(CorruptionError, match="UTF-8"):
        listed(data)


def test_completion_leaves_no_file_and_start_up_finishes_an_interrupted_one(on_files, data):
    id = active(on_files)
    on_files.stage_object(id, b"x", media_type="a/b")
    left, folder = files_of(data), path_of(data, id).parent
    receipt = on_files.finish(id)
    assert list(folder.iterdir()) == []
    for path in (it for it in left if it.parent == folder):
        path.write_bytes(left[path])
    with SessionHistory.open(data, read_only=True) as reader:
        assert [row.id for row in reader.summaries()] == [receipt.session_object_id]
    SessionHistory.open(data).close()
    assert list(folder.iterdir()) == []


def test_compaction_keeps_the_latest_and_the_unknown_and_drops_snapshots(on_files, data):
    id = active(on_files)
    on_files.stage_object(id, b"x", media_type="a/b")
    with on_files.processing(command(on_files, id).id):
        on_files.complete_stop(stop(on_files, id).id)
    record = on_files.get(id).to_dict()
    kept = {**record["state"], "mine": 1, "historyIngress": {"round": 2}}
    bloated = {**kept, "chatendText": "...", "historyIngress": {"round": 2, "boxes": []}}
    append_record(data, id, "session_lifecycle", {**record, "state": bloated, "future": [1]})
    append_record(data, id, "session_future", {"a": 1})
    turn = {**on_files.commands(id)[0].to_dict(), "future": 2}
    append_record(data, id, "session_command", turn)
    request, before = on_files.stops(id)[0].to_dict(), files_of(data)

    SessionHistory.open(data).close()
    values = [line["value"] for line in journal(data, id)]
    assert values == [{**record, "state": kept, "future": [1]}, turn, request, {"a": 1}]
    after = files_of(data)
    assert [path for path in before if before[path] != after[path]] == [path_of(data, id)]
    SessionHistory.open(data).close()
    assert files_of(data) == after

    # This history read the journal before it was replaced, and now reads it all again.
    assert on_files.checkpoint(id, {}, expected_version=1).to_dict()["future"] == [1]
    final = on_files.read_archive(on_files.finish(id).control_object_id)
    assert final.count(b"session_future") == 1


@pytest.mark.parametrize("tail", [b"\0", bytes(8192), b"0123abc"], ids=len)
def test_a_journals_torn_tail_is_ignored_and_then_written_over(on_files, data, tail):
    id = active(on_files)
    path_of(data, id).write_bytes(path_of(data, id).read_bytes() + tail)
    with SessionHistory.open(data) as history:
        history.request_ingress(id, expected_version=1)
    assert [line["value"]["version"] for line in journal(data, id)] == [1, 2]


def flip(path):
    text = bytearray(path.read_bytes())
    text[-5] ^= 1
    path.write_bytes(text)


DAMAGE = {
    "log": lambda data, id: flip(path_of(data, id, ".session-log")),
    "no log": lambda data, id: path_of(data, id, ".session-log").unlink(),
    "journal": lambda data, id: (append_record(data, id, "note", 1), flip(path_of(data, id))),
    "no object": lambda data, id: path_of(data, id, "-0.pending-object").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("reopened", [True, False])
def test_a_damaged_session_is_reported_and_holds_up_no_other(
    on_files, data, clock, damage, reopened
):
    bad = active(on_files)
    on_files.stage_object(bad, b"x", media_type="a/b")
    on_files.request_ingress(bad)
    clock.advance(1)
    good = {pending(on_files), pending(on_files)}
    on_files.next_ingress()
    DAMAGE[damage](data, bad)
    with SessionHistory.open(data, clock=clock) if reopened else on_files as history:
        worker = IngressWorker(history, lambda job: None)
        for _ in range(3):
            try:
                worker.step()
            except CorruptionError:
                assert (damage, reopened) == ("journal", False)
        assert {receipt.session_id for receipt in history.receipts()} == good
        assert history.health().damaged == [bad]
        assert sorted(row.damaged for row in history.summaries()) == [False, False, True]
    assert path_of(data, bad).exists()


def test_a_journal_that_cannot_be_opened_fails_the_scan(on_files, data):
    path = path_of(data, active(on_files))
    path.unlink()
    path.mkdir()
    with pytest.raises(StorageError):
        on_files.command_heads()


def test_a_log_without_a_record_is_kept_until_it_is_adopted(on_files, data):
    with on_files.create_session(**SIZE) as session:
        session.create_box("Message", BoxOwner.USER, "Hello")
    path_of(data, session.id).unlink()
    with SessionHistory.open(data) as history:
        assert history.summaries() == []
        history.open_session(session.state.metadata).close()
        assert [(row.phase, row.title) for row in history.summaries()] == [("active", "Hello")]


def test_start_up_requeues_the_dead_and_a_reader_changes_no_byte(on_files, data):
    id = claimed(on_files)
    on_files.checkpoint(id, {"step": 1}, expected_version=None)
    die(on_files)
    before = {path: path.read_bytes() for path in data.rglob("*") if path.is_file()}
    with SessionHistory.open(data, read_only=True) as reader:
        assert reader.next_ingress().phase == reader.read(id).record.phase == "ingress_in_progress"
        with pytest.raises(ConflictError):
            IngressWorker(reader, print).step()
    assert {path: path.read_bytes() for path in data.rglob("*") if path.is_file()} == before
    with SessionHistory.open(data) as history:
        record = history.get(id)
    assert (record.phase, record.state["step"], record.ingress_failures) == (
        "ingress_pending",
        1,
        [],
    )


def test_a_requeue_that_cannot_be_written_fails_neither_the_open_nor_a_claim(
    on_files, data, monkeypatch
):
    waiting, _ = pending(on_files), claimed(on_files)
    die(on_files)
    monkeypatch.setattr(lifecycle, "interrupt", lambda *_: full())
    with SessionHistory.open(data) as history:
        assert history.start_ingress(waiting) == history.next_ingress()


@pytest.mark.parametrize("writes_between_polls", [1, 3, 11])
def test_the_feed_stays_small_and_hides_no_write(on_files, data, monkeypatch, writes_between_polls):
    monkeypatch.setattr(announcements, "MAX_ANNOUNCEMENT_BYTES", 200)
    with SessionHistory.open(data, read_only=True) as poller:
        for count in range(1, 23):
            command(on_files, active(on_files))
            assert os.path.getsize(on_files._backend.store.layout.announcements) < 300
            if count % writes_between_polls == 0:
                assert len(poller.command_heads()) == count


def test_neither_open_files_nor_the_cost_of_a_poll_grow_with_the_store(on_files, monkeypatch):
    def measure():
        def poll():
            on_files.command_heads(), on_files.stop_heads(), on_files.next_ingress()
            on_files.start(idempotency_id="replayed", **SIZE)

        poll(), poll()
        opened, real = [], Disk.open
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "open", lambda *args: opened.append(args) or real(*args))
            poll()
        return len(opened), len(os.listdir("/dev/fd"))

    few, handles = measure(), [on_files.create_session(**SIZE) for _ in range(100)]
    for session in handles:
        session.create_box("Message", BoxOwner.USER, "Hello")
    many = measure()
    assert 0 < many[0] <= few[0]
    assert many[1] <= few[1]


def test_sessions_that_others_complete_do_not_pile_up_in_memory():
    store = MemoryStore()
    with SessionHistory(store) as writer, SessionHistory(store.connect()) as lister:
        for _ in range(150):
            id = active(writer)
            lister.summaries(phase="active")
            writer.finish(id)
        assert len(lister._listing._digests._digests) < 64
