"""Backups beside writers, and what a restore does to a process that is still running."""

import os
import shutil
import threading

import pytest
from click.testing import CliRunner

from kcode_session_history import ConflictError, CorruptionError, InvalidInputError, SessionHistory
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.cli import main
from kcode_session_history.copying import backup_store
from kcode_session_history.maintenance import verify
from tests.lifecycle.support import active, command


def with_content(history):
    with history.open_session(active(history)) as session:
        session.create_box("Note", BoxOwner.USER, session.id)
        session.stage_object(session.id.encode(), media_type="text/plain")
    return session.id


def check_has(target, ids):
    assert verify(target).ok
    with SessionHistory.open(target) as restored:
        for id in ids:
            assert restored.read(id).state.boxes[1].canonical.content.text == id
            assert restored.read_object(id, "pending:2").data == id.encode()


def test_a_session_that_completes_before_or_after_its_turn_is_in_the_backup(
    shared, location, tmp_path
):
    def completing_meanwhile(items, label):
        for number, item in enumerate(items):
            if (number, label) == (1, "Copying sessions"):
                shared.finish(items[0]), shared.finish(items[1])
            yield item

    ids = [with_content(shared) for _ in range(4)]
    report = backup_store(location, tmp_path / "backup", progress=completing_meanwhile)
    assert (report.sessions, report.receipts, report.objects, report.damaged) == (2, 2, 2, {})
    check_has(tmp_path / "backup", ids)


def test_a_backup_beside_a_writer_has_every_session_that_existed(shared, location, tmp_path):
    def write():
        while not is_done.is_set():
            ids.append(with_content(shared))
            shared.finish(ids[-5])

    ids, is_done = [with_content(shared) for _ in range(8)], threading.Event()
    writer = threading.Thread(target=write)
    writer.start()
    try:
        at_start = ids.copy()
        backup_store(location, tmp_path / "backup")
    finally:
        is_done.set()
        writer.join()
    check_has(tmp_path / "backup", at_start)


def test_a_backup_that_fails_leaves_nothing_and_none_overwrites(shared, location, tmp_path):
    def failing(items, label):
        yield items[0]
        raise KeyboardInterrupt

    with_content(shared)
    (folder := tmp_path / "backups").mkdir()
    with pytest.raises(KeyboardInterrupt):
        backup_store(location, folder / "monday", progress=failing)
    assert os.listdir(folder) == []
    backup_store(location, folder / "monday")
    with pytest.raises(ConflictError, match="exists already"):
        backup_store(location, folder / "monday")
    with pytest.raises(InvalidInputError, match="directory"):
        backup_store(location, "postgresql:///elsewhere")


def test_a_damaged_session_is_reported_and_kept_with_the_rest(tmp_path):
    with SessionHistory.open(tmp_path / "data") as history:
        sound, damaged = with_content(history), with_content(history)
    name = f"sessions/in-progress/{damaged}.session-control"
    (tmp_path / "data" / name).write_bytes(b"damage\n")
    run = CliRunner().invoke(main, ["backup", str(tmp_path / "data"), str(tmp_path / "backup")])
    assert (run.exit_code, damaged in run.stderr) == (1, True)
    assert (tmp_path / "backup" / name).read_bytes() == b"damage\n"
    with SessionHistory.open(tmp_path / "backup") as restored:
        assert restored.read_object(sound, "pending:2").data == sound.encode()


@pytest.mark.parametrize("how", ["older", "older and grown", "before a compaction", "gone"])
def test_a_journal_that_is_restored_under_a_running_process_is_damage(tmp_path, how):
    def send(history, key):
        return history.enqueue_command(id, idempotency_id=key, kind="message")

    with SessionHistory.open(tmp_path) as history:
        id = active(history)
        send(history, "first")
        journal = tmp_path / f"sessions/in-progress/{id}.session-control"
        shutil.copy(journal, tmp_path / "saved")
        send(history, "second")
        if how == "before a compaction":
            history.checkpoint(id, {}, expected_version=None)
            SessionHistory.open(tmp_path).close()
            history.commands(id)
        journal.unlink() if how == "gone" else shutil.copy(tmp_path / "saved", journal)
        if how == "older and grown":
            with SessionHistory.open(tmp_path) as other:
                send(other, "third"), send(other, "fourth")
        for _ in range(2):
            with pytest.raises(CorruptionError, match="restored or shortened"):
                send(history, "second")
        assert history.health().damaged == [id]


def test_rows_that_a_running_process_has_read_and_that_are_gone_are_damage(postgres_url):
    with SessionHistory.open(postgres_url) as history:
        sent = command(history, id := active(history))
        database = history._backend.store.database
        database.run("DELETE FROM {schema}.control_events WHERE originator_version > 1")
        for _ in range(2):
            with pytest.raises(CorruptionError, match="restored or shortened"):
                history.enqueue_command(id, idempotency_id=sent.idempotency_id, kind="message")


def test_a_damaged_archive_entry_or_receipt_costs_the_backup_nothing_else(tmp_path):
    def stored(name):
        files = [
            *(tmp_path / name / "sessions/archive").iterdir(),
            *(tmp_path / name).glob("*.txt"),
        ]
        return {file.name: file.read_bytes() for file in files}

    with SessionHistory.open(tmp_path / "data") as history:
        first, _ = (history.finish(with_content(history)) for _ in range(2))
        live = with_content(history)
    (tmp_path / "data/sessions/archive" / first.object_ids["pending:2"]).write_bytes(b"damage")
    assert list(backup_store(tmp_path / "data", tmp_path / "one").damaged) == [first.session_id]
    assert stored("one") == stored("data")

    listed = tmp_path / "data/session-history.txt"
    listed.write_bytes(listed.read_bytes().replace(b'":', b'";', 1))
    assert list(backup_store(tmp_path / "data", tmp_path / "two").damaged) == ["the completed list"]
    assert stored("two") == stored("data")
    assert (tmp_path / f"two/sessions/in-progress/{live}.session-log").exists()
