"""`verify` and `salvage`, through the library and the command line."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from eventsourcing.persistence import StoredEvent

from kcode_session_history import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    SessionHistory,
    UnsupportedFormatError,
)
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.cli import main
from kcode_session_history.infrastructure.codecs import frames, journal_lines
from kcode_session_history.infrastructure.memory.memory_store import MemoryStore
from kcode_session_history.maintenance import salvage, verify


@pytest.fixture
def store(tmp_path):
    """A completed session, and one with a box, an object, a box, an object and two checkpoints."""
    with SessionHistory.open(tmp_path) as history:
        done = history.create_session(effective_context_tokens=1000)
        done.stage_object(b"archived", media_type="text/plain")
        receipt = history.finish(done.id)
        session = history.create_session(effective_context_tokens=1000)
        stem = f"{tmp_path}/sessions/in-progress/{session.id}"
        log, journal = Path(f"{stem}.session-log"), Path(f"{stem}.session-control")
        events, records = [], [0]
        for number in (1, 2):
            events.append(log.stat().st_size)
            session.create_box("Box", BoxOwner.USER, f"box {number}")
            events.append(log.stat().st_size)
            session.stage_object(b"object %d" % number, media_type="text/plain")
            records.append(journal.stat().st_size)
            history.checkpoint(session.id, {"step": number}, expected_version=None)
    return SimpleNamespace(
        root=tmp_path,
        id=session.id,
        receipt=receipt,
        log=log,
        journal=journal,
        objects=[Path(f"{stem}-{position}.pending-object") for position in (1, 3)],
        events=events,
        records=records,
    )


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    return bytes(data)


def append(path, data):
    """Add to a file, and give the offset at which that begins."""
    size = path.stat().st_size
    path.write_bytes(path.read_bytes() + data)
    return size


def event(kind):
    text = json.dumps({"contextEventVersion": 1, "recordedAt": "", "kind": kind})
    return json.dumps({"role": "system-message", "text": text}).encode()


def contents(root):
    return {it: (it.stat().st_mtime_ns, it.is_file() and it.read_bytes()) for it in root.rglob("*")}


def places(findings):
    return [(it.kind, it.path and Path(it.path), it.offset) for it in findings]


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_a_sound_store_is_counted(store):
    report = verify(store.root)
    assert report.findings == []
    assert (report.sessions, report.events, report.objects) == (1, 4, 2)
    assert (report.receipts, report.archived) == (1, 3)


def test_every_store_can_be_verified(history, session):
    history.finish(history.create_session(effective_context_tokens=1000).id)
    session.stage_object(b"data", media_type="text/plain")
    report = verify(history._backend.store)
    assert report.ok
    assert (report.sessions, report.objects, report.receipts, report.archived) == (1, 1, 1, 2)


def test_a_store_without_files_names_the_session_instead():
    memory = MemoryStore()
    history = SessionHistory(memory.connect())
    session = history.create_session(effective_context_tokens=1000)
    retirement = event({"type": "box_retired", "box_id": 9})
    memory.logs.insert_events([StoredEvent(session.id, 1, "event", retirement)])
    (finding,) = verify(memory).findings
    assert str(finding).startswith(f"damaged: session {session.id}: event 1 cannot be replayed")


def test_a_store_that_rust_wrote_is_sound_and_gains_no_file(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "data/mixed-1/data", tmp_path / "data")
    before = contents(root)
    assert verify(root).findings == []
    assert contents(root) == before


def test_each_damaged_file_is_named_with_its_offset_and_no_byte_changes(store):
    archive, receipts = store.root / "sessions/archive", store.root / "session-history.txt"
    flip(store.log, store.events[2] + 50)
    flip(store.journal, store.records[1] + 80)
    size = len(flip(store.objects[0], -1))
    bad_lines = [append(receipts, b"{oops}\n"), append(receipts, b"{again}\n")]
    flip(archive / store.receipt.session_object_id, 5)
    (archive / store.receipt.object_ids["pending:1"]).unlink()
    before = contents(store.root)

    assert set(places(verify(store.root).problems)) == {
        ("damaged", store.log, store.events[2]),
        ("damaged", store.journal, store.records[1]),
        ("damaged", store.objects[0], size - len(b"object 1")),
        *(("damaged", receipts, offset) for offset in bad_lines),
        ("damaged", archive / store.receipt.session_object_id, 0),
        ("damaged", archive / store.receipt.object_ids["pending:1"], None),
    }
    assert contents(store.root) == before


def test_records_with_right_checksums_are_replayed_too(store):
    in_log = append(store.log, frames.frame(2, event({"type": "box_retired", "box_id": 9})))
    in_journal = append(store.journal, journal_lines.encode(b'{"kind":"session_stop"}'))
    assert places(verify(store.root).problems) == [
        ("damaged", store.log, in_log),
        ("damaged", store.journal, in_journal),
    ]


def test_a_torn_tail_is_mentioned_but_is_no_problem(store):
    paths = [store.root / "session-history.txt", store.log, store.journal]
    expected = [("torn-tail", path, append(path, bytes(9))) for path in paths]
    report = verify(store.root)
    assert report.ok
    assert places(report.findings) == expected
    assert salvage(store.root) == []


def test_a_file_that_cannot_be_read_is_a_problem_but_is_not_salvaged(store):
    store.journal.unlink()
    store.journal.mkdir()
    assert places(verify(store.root).problems) == [("unreadable", store.journal, None)]
    assert salvage(store.root) == []


def test_a_prefix_chooses_one_session(store):
    flip(store.log, -1)
    assert not verify(store.root, store.id[:13]).ok
    assert verify(store.root, store.receipt.session_id[:13]).ok
    assert verify(store.root, store.receipt.session_object_id[:13]).archived == 3
    with pytest.raises(NotFoundError):
        verify(store.root, "../x")
    with pytest.raises(ConflictError, match="complete"):
        salvage(store.root, store.receipt.session_id)
    shutil.copy(store.log, store.log.with_name(f"{store.id[:13]}x.session-log"))
    with pytest.raises(InvalidInputError, match="2 sessions"):
        salvage(store.root, store.id[:13])


def test_salvage_keeps_a_log_up_to_its_damage_and_sets_the_rest_aside(store):
    damaged, cut_off = flip(store.log, store.events[2] + 50), store.objects[1].read_bytes()
    (salvaged,) = salvage(store.root)
    repair = salvaged.repairs[0]
    assert (repair.kept_records, repair.lost_records) == (2, 2)
    assert repair.lost_bytes == len(damaged) - store.events[2]
    assert [Path(path).read_bytes() for path in salvaged.originals] == [damaged, cut_off]
    assert verify(store.root).findings == []

    with SessionHistory.open(store.root) as history:
        session = history.open_session(store.id)
        assert session.read_object("pending:2") == b"object 1"
        assert session.create_box("Next", BoxOwner.USER, "Next") == 3
        history.finish(store.id)
    assert all(Path(path).exists() for path in salvaged.originals)


def test_salvage_keeps_no_part_of_a_batch_that_cannot_be_replayed(store):
    sound = store.log.read_bytes()
    first, second = (event({"type": "box_retired", "box_id": box}) for box in (1, 9))
    append(store.log, frames.frame(2, first + b" ") + frames.frame(2, second))
    salvage(store.root)
    assert store.log.read_bytes() == sound


def test_an_append_that_reached_the_disk_out_of_order_costs_nothing_acknowledged(store):
    sound = store.log.read_bytes()
    append(store.log, bytes(60) + frames.frame(2, event({"type": "box_retired", "box_id": 1}))[60:])
    assert not verify(store.root).ok
    salvage(store.root)
    assert store.log.read_bytes() == sound


def test_salvage_keeps_a_journal_up_to_its_damage_and_a_running_store_notices(store):
    damaged = flip(store.journal, store.records[2] + 80)
    with SessionHistory.open(store.root) as history:
        assert history.health().damaged == [store.id]
        (salvaged,) = salvage(store.root, store.id)
        assert history.health().ok
        assert history.get(store.id).state["step"] == 1
    assert "now active, at version 2" in salvaged.repairs[0].message
    assert Path(salvaged.originals[0]).read_bytes() == damaged


def test_a_journal_damaged_in_its_first_line_takes_its_last_sound_record(store):
    flip(store.journal, 80)
    salvage(store.root)
    with SessionHistory.open(store.root) as history:
        assert history.get(store.id).state["step"] == 2


def test_a_log_without_a_record_is_reported_kept_and_adopted_only_by_name(store):
    store.journal.unlink()
    SessionHistory.open(store.root).close()
    assert salvage(store.root) == []
    assert places(verify(store.root).problems) == [("orphan", store.log, None)]
    salvage(store.root, store.id, effective_context_tokens=500)
    with SessionHistory.open(store.root) as history:
        state = history.open_session(store.id).state
        assert (len(state.events), state.metadata.effective_context_tokens) == (4, 500)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip(path, 20)], ids=["lost", "header"])
def test_a_session_whose_whole_log_is_lost_keeps_its_record_and_sets_its_objects_aside(store, harm):
    objects = [path.read_bytes() for path in store.objects]
    harm(store.log)
    SessionHistory.open(store.root).close()
    (salvaged,) = salvage(store.root)
    assert [Path(path).read_bytes() for path in salvaged.originals][-2:] == objects
    with SessionHistory.open(store.root) as history:
        assert history.open_session(store.id).state.next_id == 1


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip(path, -1)], ids=["lost", "wrong"])
def test_a_damaged_object_costs_no_event(store, harm):
    harm(store.objects[0])
    (salvaged,) = salvage(store.root)
    assert "pending:2 is lost" in salvaged.repairs[0].message
    with SessionHistory.open(store.root) as history:
        history.finish(store.id)
        assert history.read_object(store.id, "pending:2").file_name == "lost-object-2"
        assert history.read_object(store.id, "pending:4").data == b"object 2"


def test_a_second_salvage_keeps_the_first_one_s_originals(store):
    damaged, copies = [], []
    for offset in (store.events[3], store.events[2]):
        damaged.append(flip(store.log, offset + 20))
        copies.append(salvage(store.root)[0].originals[0])
    assert [Path(path).read_bytes() for path in copies] == damaged


def test_an_event_from_a_later_version_is_never_cut(store):
    offset = append(store.log, frames.frame(2, event({"type": "canonical_advanced"})))
    before = contents(store.root)
    assert places(verify(store.root).problems) == [("unsupported", store.log, offset)]
    assert salvage(store.root) == []
    with pytest.raises(UnsupportedFormatError, match="canonical_advanced"):
        salvage(store.root, store.id)
    assert contents(store.root) == before


def test_the_commands_find_repair_and_confirm(store):
    flip(store.log, -1)
    found = run("verify", "--data", store.root)
    assert found.exit_code == 1
    assert f"damaged: {store.log} at offset {store.events[3]}: " in found.stdout
    report = json.loads(run("verify", "--data", store.root, "--json").stdout)
    assert (report["ok"], report["findings"][0]["offset"]) == (False, store.events[3])

    repaired = run("salvage", store.id[:13], "--data", store.root)
    assert repaired.exit_code == 0
    assert "kept 3 event(s); lost about 1" in repaired.stdout
    assert json.loads(run("salvage", "--data", store.root, "--json").stdout) == []
    assert run("verify", "--data", store.root).exit_code == 0


def test_stored_text_cannot_act_on_the_terminal(store):
    root = shutil.copytree(store.root / "sessions", store.root / "\x1b[2J\x9b/sessions").parent
    next(root.rglob("*.session-log")).write_bytes(b"")
    for command in ("verify", "salvage"):
        output = run(command, "--data", root).output
        assert "\\x1b[2J\\x9b" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", ["verify", "salvage"])
def test_a_mistyped_location_is_one_line_and_no_new_store(tmp_path, command):
    result = run(command, "--data", tmp_path / "typo")
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert list(tmp_path.iterdir()) == []


def test_salvage_says_that_it_is_not_for_a_database_without_connecting(tmp_path):
    result = run("salvage", "--data", f"postgresql://me:secret@/db?host={tmp_path}")
    assert result.exit_code == 1
    assert "data directory" in result.output
    assert "secret" not in result.output
