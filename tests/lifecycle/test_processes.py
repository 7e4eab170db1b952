"""Real processes on one directory, and real kills."""

import multiprocessing
import os
import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain

import pytest

from kcode_session_history import ConflictError, IngressWorker, NotFoundError, SessionHistory
from kcode_session_history.chatend import BoxOwner
from tests.lifecycle.support import SIZE, active, code_of, command, names, pending, say

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "kcode_session_history._api"])


def in_child(work, data, pipe, *args):
    with SessionHistory.open(data) as history:
        pipe.send(work(history, pipe, *args))


@pytest.fixture
def spawn(data):
    """Runs `work(history, pipe, *args)` in a new process, which then sends what that returns."""
    children = []

    def start(work, *args):
        ours, theirs = CONTEXT.Pipe()
        child = CONTEXT.Process(target=in_child, args=(work, data, theirs, *args))
        child.start()
        theirs.close()
        children.append(child)
        return child, ours

    yield start
    for child in children:
        kill(child)


def kill(child):
    child.kill()
    child.join()


def together(spawn, count, work, *args):
    pipes = [spawn(work, *args)[1] for _ in range(count)]
    assert [pipe.recv() for pipe in pipes] == ["ready"] * count
    for pipe in pipes:
        pipe.send("go")
    return pipes


def wait_for_go(pipe):
    pipe.send("ready")
    pipe.recv()


def hold_claims(history, pipe, id, command_id):
    history.start_ingress(id)
    history.checkpoint(id, {"step": 1}, expected_version=None)
    history.claim_command(command_id)
    wait_for_go(pipe)


def test_a_live_claim_is_left_alone_and_a_killed_ones_taken_at_once(on_files, data, spawn):
    id, turn = pending(on_files), command(on_files, active(on_files))
    child, pipe = spawn(hold_claims, id, turn.id)
    pipe.recv()
    with SessionHistory.open(data) as history:
        assert (history.next_ingress(), history.claimable_commands()) == (None, [])
        with pytest.raises(ConflictError):
            history.start_ingress(id)
        kill(child)
        record = history.start_ingress(history.next_ingress().id)
        assert (record.id, record.state["step"], record.ingress_failure_count) == (id, 1, 0)
        assert history.claim_command(turn.id).status == "processing"


def die_in_handler(history, pipe):
    IngressWorker(history, lambda job: os.kill(os.getpid(), signal.SIGKILL)).step()


def test_a_session_that_kills_five_workers_is_parked(on_files, data, spawn):
    id = pending(on_files)
    for _ in range(5):
        child, _ = spawn(die_in_handler)
        child.join()
        assert child.exitcode == -signal.SIGKILL
    with SessionHistory.open(data) as history:
        assert history.get(id).ingress_failures[-1].code == "interrupted"
        history.retry_ingress(id)
        assert IngressWorker(history, lambda job: None).step().receipt
        assert len(history.read(id).events) == 3


def die_in_turn(history, pipe):
    with history.processing(history.claimable_commands()[0].id):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_command_that_kills_five_workers_is_given_up(on_files, spawn):
    bad, good = command(on_files, id := active(on_files)), command(on_files, id)
    for _ in range(5):
        child, _ = spawn(die_in_turn)
        child.join()
        assert child.exitcode == -signal.SIGKILL
    assert [head.id for head in on_files.claimable_commands()] == [good.id]
    assert code_of(on_files.get_command(bad.id)) == "attempts_exhausted"


def hang_in_turn(history, pipe, turn):
    refusals = []
    try:
        with history.processing(turn.id), history.open_session(turn.conversation_id) as session:
            session.create_box("Early", BoxOwner.AGENT, "text")
            wait_for_go(pipe)
            try:
                session.refresh()
                session.create_box("Late", BoxOwner.AGENT, "text")
            except ConflictError:
                refusals.append("write")
    except ConflictError:
        refusals.append("outcome")
    return refusals


def test_a_hung_process_that_wakes_after_a_takeover_changes_nothing(on_files, data, spawn):
    turn = command(on_files, id := active(on_files))
    _, pipe = spawn(hang_in_turn, turn)
    pipe.recv()
    later, timeout = datetime.now(UTC) + timedelta(hours=1), timedelta(minutes=1)
    with (
        SessionHistory.open(data, clock=lambda: later, claim_timeout=timeout) as history,
        history.processing(turn.id),
    ):
        say(history, id)
    pipe.send("go")
    assert pipe.recv() == ["write", "outcome"]
    assert names(on_files, id) == ["Early", "Said"]


def append_for_ever(history, pipe, id):
    session = history.open_session(id)
    while True:
        box = session.create_box("Message", BoxOwner.USER, "x" * 5000)
        pipe.send((box, command(history, id).sequence))
        history.checkpoint(id, {"box": box}, expected_version=None)


def test_no_acknowledged_write_is_lost_to_readers_compaction_or_a_kill(on_files, data, spawn):
    id = active(on_files)
    child, pipe = spawn(append_for_ever, id)
    for _ in range(15):
        boxes, commands = pipe.recv()
        with SessionHistory.open(data) as history:  # each open compacts
            assert history.summaries()[0].event_count >= boxes
            assert len(history.open_session(id).state.events) >= boxes
    kill(child)
    with suppress(EOFError):
        while True:
            boxes, commands = pipe.recv()
    with SessionHistory.open(data) as history:
        assert len(history.read(id).events) - boxes in (0, 1)
        sequences = [it.sequence for it in history.commands(id)]
        assert sequences in (list(range(1, commands + extra)) for extra in (1, 2))


def write_once(history, pipe, id):
    session = history.open_session(id)
    wait_for_go(pipe)
    with suppress(ConflictError):
        return session.retire_box(1) if os.getpid() % 2 else session.update_box(1, "new")


def test_of_two_handles_at_one_position_one_wins(on_files, spawn):
    with on_files.create_session(**SIZE) as session:
        session.create_box("Page", BoxOwner.CONTROLLER, "old")
    assert {pipe.recv() for pipe in together(spawn, 2, write_once, session.id)} == {2, None}
    assert len(on_files.read(session.id).events) == 2


def serve(history, pipe, count):
    """Does all that every other process does, and reports the part that fell to it."""
    wait_for_go(pipe)
    turns, ingested = [], []
    worker = IngressWorker(history, lambda job: ingested.append(job.record.id))
    for number in range(count):
        id = history.start(idempotency_id=str(number), **SIZE).value.id
        with suppress(ConflictError):  # others may have completed it already
            for kind in ("message", "end"):
                history.enqueue_command(id, idempotency_id=kind, kind=kind)
    while len(history.receipts()) < count:
        for head in history.claimable_commands():
            with suppress(ConflictError, NotFoundError), history.processing(head.id):
                turns.append((head.conversation_id, head.kind))
                if head.kind == "end":
                    history.request_ingress(head.conversation_id)
        worker.step()
    return turns, ingested


def test_processes_that_race_for_everything_do_each_thing_once(on_files, spawn):
    turns, ingested = zip(*(pipe.recv() for pipe in together(spawn, 3, serve, 8)), strict=True)
    ids = sorted(receipt.session_id for receipt in on_files.receipts())
    assert len(ids) == len(on_files.summaries()) == 8
    assert sorted(chain(*ingested)) == ids
    assert sorted(chain(*turns)) == [(id, kind) for id in ids for kind in ("end", "message")]
