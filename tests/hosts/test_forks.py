"""A forked child is a new claimant, and nothing that it does touches its parent's claims."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import traceback

import pytest

from kcode_session_history import ConflictError, SessionHistory
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.infrastructure.postgres.pool import Connection
from tests.lifecycle.support import active, command, pending
from tests.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

ORPHANING_WORKER = """
import os, sys
from kcode_session_history import SessionHistory

history = SessionHistory.open(sys.argv[1])
history.claim_command(sys.argv[2])
if os.fork() == 0:
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
os.wait()
"""


def in_child(work):
    """Run a function in a forked child, which must not hang or raise."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
            signal.alarm(20)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_that_leaves_every_block_frees_nothing_of_its_parents(shared, location):
    def leave():
        for block in (reply, turn, session, shared):
            block.__exit__(SystemExit, SystemExit(), None)

    head, ended = command(shared, id := active(shared)), pending(shared)
    shared.start_ingress(ended)
    turn, session = shared.processing(head.id), shared.open_session(id)
    with turn as claim, session.streaming_reply(format="anthropic") as reply:
        in_child(leave)
        with SessionHistory.open(location) as rival:
            assert (rival.claimable_commands(), rival.next_ingress()) == ([], None)
            assert rival.read(id).state.draft == ""
        claim.outcome = "parent"
    assert shared.get_command(head.id).outcome == "parent"
    assert shared.complete(ended).session_id == ended


def test_a_child_works_as_a_claimant_of_its_own(history):
    def work():
        with pytest.raises(ConflictError):
            history.complete_command(mine.id)
        assert [it.id for it in history.claimable_commands()] == [free.id]
        with history.processing(free.id) as claim:
            assert claim.command.claimed_by != mine.claimed_by
            assert session.create_box("Reply", BoxOwner.AGENT, "From the child") == 1

    mine = history.claim_command(command(history, active(history)).id)
    free = command(history, id := active(history))
    session = history.open_session(id)
    in_child(work)
    assert history.complete_command(mine.id, "parent").outcome == "parent"


def test_a_killed_workers_claim_is_not_kept_by_its_child(shared, location):
    head = command(shared, active(shared))
    arguments = [sys.executable, "-c", ORPHANING_WORKER, location, head.id]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"forked\n"
        assert shared.claimable_commands() == []
        worker.kill()
        worker.wait()
        assert eventually(shared.claimable_commands)[0].id == head.id


def test_a_child_never_waits_for_a_lock_of_a_thread_that_it_does_not_have(history):
    def keep_busy():
        while not is_done.is_set():
            history.summaries(), history.claimable_commands(), history.read(busy.id)
            busy.update_box(1, str(busy.state.next_id)), busy.state.render()

    def work():
        history.summaries(), history.claimable_commands(), busy.state.render()
        history.open_session(active(history)).create_box("Note", BoxOwner.USER, "text")
        history.close()

    busy, is_done = history.open_session(active(history)), threading.Event()
    busy.create_box("Note", BoxOwner.USER, "text")
    command(history, active(history))
    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        for _ in range(10):
            in_child(work)
    finally:
        is_done.set()
        thread.join()


def test_a_connection_that_was_being_made_during_a_fork_is_not_used(postgres_url, monkeypatch):
    def connect_beside_a_fork(**options):
        made.append(connect(**options))
        if len(made) == 1:
            in_child(lambda: None)
        return made[-1]

    made, connect = [], Connection.connect
    monkeypatch.setattr(Connection, "connect", connect_beside_a_fork)
    with SessionHistory.open(postgres_url):
        assert [it.closed for it in made] == [True, False]
