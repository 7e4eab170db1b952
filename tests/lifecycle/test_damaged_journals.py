"""A damaged journal never passes for a session that does not exist."""

import pytest

from kcode_session_history import (
    CorruptionError,
    NotFoundError,
    Phase,
    SessionHistory,
    UnsupportedFormatError,
)
from kcode_session_history.infrastructure.files.disk import Disk
from kcode_session_history.maintenance import salvage, verify
from tests.lifecycle.support import (
    SIZE,
    active,
    append_record,
    claimed,
    command,
    die,
    journal,
    path_of,
    stop,
)

ODD_ID = 'a "quoted"\n\\ é\0'


def start(history, key=ODD_ID):
    return history.start(idempotency_id=key, **SIZE)


def enqueue(history, key=ODD_ID):
    return history.enqueue_ingress(idempotency_id=key, text="t", source_session_type="a", **SIZE)


DAMAGE = {
    "checksum": lambda text: b"!" + text[1:],
    "JSON before the ID": lambda text: text.replace(b'"value":{', b'"value"\0\0'),
    "newline": lambda text: text[:-1] + b"*",
    "a later line": lambda text: text + b"junk\n",
}


def damage(data, id, how="checksum"):
    sound = path_of(data, id).read_bytes()
    path_of(data, id).write_bytes(DAMAGE[how](sound))
    return sound


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("make", [start, enqueue])
def test_a_replay_makes_no_second_session_before_or_after_salvage(on_files, data, make, how):
    id = make(on_files).value.id
    damage(data, id, how)
    with SessionHistory.open(data) as history:
        with pytest.raises(CorruptionError):
            make(history)
        assert make(history, "another").created
        salvage(data)
        replay = make(history)
        assert (replay.created, replay.value.id) == (False, id)
        assert history.health().ok


def test_its_commands_and_stops_are_damaged_and_not_unknown(on_files, data):
    id = active(on_files)
    command_id, stop_id = command(on_files, id).id, stop(on_files, id).id
    damage(data, id)
    with SessionHistory.open(data) as history:
        with pytest.raises(CorruptionError):
            history.claim_command(command_id)
        with pytest.raises(CorruptionError):
            history.complete_stop(stop_id)
        with pytest.raises(NotFoundError):
            history.claim_command("unknown")
        assert history.find_ids(id[:8]) == [id]


@pytest.mark.parametrize("first", [start, SessionHistory.health, SessionHistory.summaries])
def test_a_journal_that_is_restored_under_a_running_store_is_listed_again(on_files, data, first):
    id = start(on_files).value.id
    sound = damage(data, id)
    with SessionHistory.open(data) as history:
        assert history.health().damaged == [id]
        path_of(data, id).write_bytes(sound)
        first(history)
        assert [row.id for row in history.summaries(phase=Phase.ACTIVE)] == [id]
        assert not start(history).created


@pytest.mark.parametrize("call", ["read", "stored_events", "finish", "fork"])
def test_a_missing_log_is_damage_and_not_an_unknown_session(on_files, data, call):
    id = active(on_files)
    path_of(data, id, ".session-log").unlink()
    with SessionHistory.open(data) as history, pytest.raises(CorruptionError, match="missing"):
        getattr(history, call)(id)


def test_start_up_and_a_prefix_load_only_the_sessions_that_concern_them(
    on_files, data, monkeypatch, caplog
):
    untouched, compacted, damaged = active(on_files), active(on_files), active(on_files)
    command(on_files, compacted)
    on_files.checkpoint(compacted, {}, expected_version=None)
    abandoned = claimed(on_files)
    SessionHistory.open(data).close()
    die(on_files)
    damage(data, damaged)
    (data / "sessions/run/clean").unlink()  # A restart of the machine has the same effect.
    assert len(journal(data, abandoned)) == 1

    opened, real_open = [], Disk.open
    monkeypatch.setattr(Disk, "open", lambda *args: opened.append(args[1]) or real_open(*args))

    def locked():
        return {path[-48:-12] for path in opened if path.endswith(".session-log")}

    with SessionHistory.open(data) as history:
        assert locked() == {abandoned, damaged}
        assert f"session {damaged} is damaged" in caplog.text
        assert history.find_ids(untouched[:8]) == [untouched]
        assert locked() == {abandoned, damaged, untouched}
        assert history.get(abandoned).phase is Phase.INGRESS_PENDING
        assert len(history.summaries()) == 4


def test_an_unknown_phase_is_a_later_format_and_not_damage(on_files, data):
    (first,) = journal(data, id := active(on_files))
    append_record(data, id, first["kind"], first["value"] | {"phase": "paused", "version": 2})
    with (
        SessionHistory.open(data) as history,
        pytest.raises(UnsupportedFormatError, match="paused"),
    ):
        history.get(id)
    assert [finding.kind for finding in verify(data).findings] == ["unsupported"]
