"""Handles, threads and processes that share one session."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kcode_session_history import ConflictError, SessionHistory
from kcode_session_history.chatend import Note, estimate_tokens
from tests.chatend.support import SYSTEM, USER

STALE_CALLS = [
    lambda session: session.update_box(1, "new"),
    lambda session: session.update_box(1, "old"),
    lambda session: session.retire_box(2),
    lambda session: session.repair_unfinished_tools(),
    lambda session: session.stage_object(b"", media_type="a/b"),
    lambda session: session.seal(),
]

WRITER = """
import sys
from kcode_session_history import SessionHistory
from kcode_session_history.chatend import Event, Note

session = SessionHistory.open(sys.argv[1]).open_session(sys.argv[2])
print(flush=True)
for first in range(1, 301, 3):
    note = Note(label="a", value="x" * 5000)
    session.commit_events(Event(first + n, "", note) for n in range(3))
    print(first + 2, flush=True)
"""


def test_of_two_handles_at_one_position_the_first_to_write_wins(open_history, session):
    session.create_box("a", USER, "old")
    loser = open_history().open_session(session.id)
    session.retire_box(1)
    for call in STALE_CALLS:
        with pytest.raises(ConflictError, match=r"another writer .* call refresh\(\)"):
            call(loser)
    assert loser.state.boxes[1].active
    loser.refresh()
    assert loser.create_box("b", USER, "") == 3
    reopened = open_history().open_session(session.id)
    assert reopened.state.events == loser.state.events
    assert not reopened.is_sealed


def test_uploads_do_not_make_a_handle_stale(open_history, session):
    uploader = open_history()

    def upload():
        return uploader.stage_object(session.id, b"data", media_type="a/b")

    upload()
    assert session.create_box("a", USER, "old") == 2
    upload()
    assert session.dehydrate_boxes(iter([2])) == [4]
    upload()
    assert session.update_box(2, "old") is None
    assert session.read_object("pending:5") == b"data"
    upload()
    session.seal()
    assert list(session.objects) == ["pending:1", "pending:3", "pending:5", "pending:6"]


def test_racing_handles_lose_no_acknowledged_event(open_history, session):
    def write(handle):
        acknowledged = {}
        while len(acknowledged) < 15:
            label = f"{id(handle)} {len(acknowledged)}"
            with suppress(ConflictError):
                acknowledged[handle.record(Note(label=label))] = label
            handle.refresh()
        return acknowledged.items()

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(write, [open_history().open_session(session.id) for _ in range(3)])
        written = sorted(pair for pairs in results for pair in pairs)
    events = open_history().open_session(session.id).state.events
    assert [(event.id, event.kind.label) for event in events] == written


def test_threads_that_share_a_handle_read_only_whole_states(chat):
    def write():
        for _ in range(40):
            boxes = [chat.create_box("a", SYSTEM, "text") for _ in range(2)]
            chat.dehydrate_boxes(boxes)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            writers = [pool.submit(write) for _ in range(2)]
            while not all(writer.done() for writer in writers):
                projection = chat.state.projection_with_new_boxes([("b", USER, "")])
                assert projection.render().count("dehydrated") % 2 == 0
                assert projection.estimated_tokens == estimate_tokens(projection.render())
    finally:
        sys.setswitchinterval(interval)
    assert [writer.result() for writer in writers] == [None, None]
    assert chat.state.next_id == 321


def test_opening_and_listing_in_a_loop_takes_nothing_from_a_process_that_appends(tmp_path):
    with SessionHistory.open(tmp_path) as history:
        session_id = history.create_session(effective_context_tokens=100).id
    command = [sys.executable, "-c", WRITER, tmp_path, session_id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        writer.stdout.readline()
        seen = 0
        while writer.poll() is None:
            with SessionHistory.open(tmp_path) as history:
                assert [summary.id for summary in history.summaries()] == [session_id]
                length = len(history.open_session(session_id).state.events)
            assert length >= seen
            assert length % 3 == 0
            seen = length
        assert (writer.returncode, writer.stdout.read().split()[-1]) == (0, "300")
    with SessionHistory.open(tmp_path) as history:
        assert len(history.open_session(session_id).state.events) == 300
