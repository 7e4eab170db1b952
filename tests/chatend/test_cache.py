"""A closed session stays in memory for the next opening, and is never a wrong one."""

import os
from dataclasses import replace

import pytest

from kcode_session_history import ConflictError, CorruptionError, InvalidInputError, SessionHistory
from kcode_session_history.chatend import Note
from tests.chatend.support import METADATA, SESSION_ID, USER, created, write_log


def names(session):
    return [box.name for box in session.state.active_boxes()]


def kept(history):
    """Make and close a session, and give its ID and its one event."""
    with history.create_session(effective_context_tokens=100) as session:
        session.create_box("a", USER, "")
        return session.id, session.state.event(1)


def is_cached(history, session_id, event):
    with history.open_session(session_id) as session:
        return session.state.event(1) is event


def test_reopening_reads_only_what_others_have_added(open_history, history):
    session_id, event = kept(history)
    other = open_history().open_session(session_id)
    other.create_box("b", USER, "")
    other.stage_object(b"data", media_type="a/b")
    assert is_cached(history, session_id, event)
    other.seal()
    again = history.open_session(session_id)
    assert (names(again), again.read_object("pending:3")) == (["a", "b"], b"data")
    assert again.is_sealed


def test_a_handle_that_was_stale_when_it_closed_is_brought_up_to_date(history, session):
    history.open_session(session.id).create_box("a", USER, "")
    session.close()
    assert names(history.open_session(session.id)) == ["a"]


def test_two_open_handles_never_share_a_state(history):
    session_id, _ = kept(history)
    first, second = history.open_session(session_id), history.open_session(session_id)
    first.create_box("b", USER, "")
    assert names(second) == ["a"]


def test_a_closed_handle_and_a_view_stay_as_they_were(history, session):
    session.create_box("a", USER, "")
    session.close()
    view = history.read(session.id)
    with history.open_session(session.id) as again:
        again.retire_box(1)
        again.stage_object(b"", media_type="a/b")
        again.seal()
    assert (names(session), len(session.objects), session.is_sealed) == (["a"], 0, False)
    assert (names(view), len(view.events)) == (["a"], 1)
    assert "[box 1 | a |" in session.state.render()


def test_other_metadata_gets_its_own_replay(history):
    with history.create_session(effective_context_tokens=100, channel=1) as session:
        metadata = session.state.metadata
    with history.open_session(replace(metadata, channel=True)) as again:
        assert again.state.metadata.channel is True
    with history.open_session(replace(metadata, effective_context_tokens=50)) as again:
        assert again.state.ingress_context_limit == 50
    assert history.open_session(session.id).state.ingress_context_limit == 100
    with pytest.raises(InvalidInputError, match="created_at"):
        history.open_session(replace(metadata, created_at="another time"))


def test_a_session_that_was_completed_elsewhere_does_not_open(open_history, history):
    session_id, _ = kept(history)
    open_history().finish(session_id)
    with pytest.raises(ConflictError):
        history.open_session(session_id)


def test_the_least_recently_used_session_makes_room(open_history):
    history = open_history(cache_bytes=40_000)
    first, second = kept(history), kept(history)
    assert is_cached(history, *first)
    with history.create_session(effective_context_tokens=100) as too_large:
        too_large.record(Note(label="x" * 50_000))
    third = kept(history)
    assert [is_cached(history, *each) for each in (first, third, second)] == [True, True, False]
    uncached = open_history(cache_bytes=0)
    assert not is_cached(uncached, *kept(uncached))


@pytest.mark.parametrize("restored", ["a", "ax", "axy", ["a", "longer", "y"]], ids=str)
def test_a_log_that_was_replaced_is_replayed(tmp_path, restored):
    directory = tmp_path / "sessions" / "in-progress"
    path = write_log(directory, map(created, "ab"))
    with SessionHistory.open(tmp_path) as history:
        history.open_session(METADATA).close()
        os.replace(write_log(tmp_path / "backup", map(created, restored)), path)
        assert names(history.open_session(SESSION_ID)) == list(restored)


@pytest.mark.parametrize("pattern", ["*.session-log", "*.pending-object"])
def test_damage_to_a_kept_session_is_reported(tmp_path, pattern):
    with SessionHistory.open(tmp_path) as history:
        with history.create_session(effective_context_tokens=100) as session:
            session.stage_object(b"data", media_type="a/b")
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(b"?" + path.read_bytes()[1:])
        os.utime(path, (1, 1))  # a coarse clock may not have moved since the last write
        with pytest.raises(CorruptionError):
            history.open_session(session.id)
