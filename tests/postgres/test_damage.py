"""Rows that were changed or lost behind the store's back."""

import pytest

from kcode_session_history import CorruptionError
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.maintenance import FindingKind, verify
from tests.lifecycle.support import SIZE, active, command, completed

ITS = "WHERE session_id = '{id}'"
ROW = "WHERE originator_id = '{id}' AND originator_version"
OBJECT = "WHERE blob IN (SELECT blob FROM objects)"

SEEN_BY_HEALTH = {
    "an event": f"UPDATE log_events SET state = state || ' ' {ROW} = 2",
    "the last event": f"DELETE FROM log_events {ROW} = 3",
    "the log": f"DELETE FROM logs {ITS}",
    "the log's length": f"UPDATE logs SET length = 1 {ITS}",
    "the header": f"UPDATE logs SET created_at = '\\xff' {ITS}",
    "a control record": f"UPDATE control_events SET state = state || ' ' {ROW} = 1",
    "a middle control record": f"DELETE FROM control_events {ROW} = 2",
    "an object's length": f"DELETE FROM chunks {OBJECT}",
    "an object": "DELETE FROM objects",
    "an object's name": "UPDATE objects SET file_name = '\\xff'",
}
IN_A_SESSION = SEEN_BY_HEALTH | {
    "an object's data": f"UPDATE chunks SET data = 'xyz' {OBJECT}",
    "the first control record": f"DELETE FROM control_events {ROW} = 1",
    "the last control record": f"DELETE FROM control_events {ROW} = 3",
    "the journal": f"DELETE FROM control_events {ROW} > 0",
    "both streams": f"DELETE FROM control_events {ROW} > 0; DELETE FROM logs {ITS}",
    "the listing": f"DELETE FROM catalog {ITS}",
    "the listed record": f"UPDATE catalog SET record = 'junk' {ITS}",
    "the listed command": f"UPDATE catalog SET command_head = NULL {ITS}",
    "the keys": f"DELETE FROM catalog_keys {ITS}",
}
AFTER_COMPLETION = {
    "a receipt's JSON": "UPDATE receipts SET receipt = 'junk'",
    "a receipt": "DELETE FROM receipts",
    "a receipt's keys": "DELETE FROM receipt_keys",
    "the archive": "DELETE FROM archive",
    "the archive's data": "UPDATE chunks SET data = 'x' WHERE blob IN (SELECT blob FROM archive)",
}


@pytest.fixture
def id(history):
    """A session with three events and three control records, beside two others."""
    completed(history), active(history)
    id = history.start(idempotency_id="ours", **SIZE).value.id
    with history.open_session(id) as session:
        session.create_box("First", BoxOwner.USER, "Hello")
        session.stage_object(b"abc", media_type="a/b")
        session.create_box("Second", BoxOwner.USER, "Again")
    command(history, id)
    history.checkpoint(id, {"step": 1}, expected_version=None)
    return id


def test_a_sound_store_verifies_before_and_after_compaction(id, open_history, postgres_url):
    assert verify(postgres_url).findings == []
    open_history()
    report = verify(postgres_url)
    assert (report.findings, report.sessions, report.receipts) == ([], 2, 1)


@pytest.mark.parametrize("what", IN_A_SESSION)
def test_verify_names_the_damaged_session(id, what, sql, open_history, postgres_url):
    sql(IN_A_SESSION[what].format(id=id))
    found = {(it.kind, it.session_id) for it in verify(postgres_url).findings}
    assert found == {(FindingKind.DAMAGED, id)}
    if what in SEEN_BY_HEALTH:
        reader = open_history(read_only=True)
        assert sorted(row.damaged for row in reader.summaries()) == [False, False, True]
        assert open_history(read_only=True).health().damaged == [id]
        with pytest.raises(CorruptionError):
            reader.read(id)


@pytest.mark.parametrize("what", AFTER_COMPLETION)
def test_verify_finds_damage_to_what_completion_left(id, what, sql, postgres_url):
    sql(AFTER_COMPLETION[what])
    report = verify(postgres_url)
    assert ({it.kind for it in report.findings}, report.sessions) == ({FindingKind.DAMAGED}, 2)


@pytest.mark.parametrize("what", ["a control record", "the journal"])
def test_a_replayed_start_makes_no_second_session(id, what, sql, open_history):
    sql(IN_A_SESSION[what].format(id=id))
    with pytest.raises(CorruptionError):
        open_history().start(idempotency_id="ours", **SIZE)
