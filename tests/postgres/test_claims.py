"""A worker can outlive its connection, and with it its claims."""

import subprocess
import sys
import time

import pytest

from kcode_session_history import ConflictError
from kcode_session_history.chatend import BoxOwner


def write(session, text="text"):
    return session.create_box("Note", BoxOwner.KENNEDY, text)


@pytest.fixture
def in_ingress(history, session):
    history.request_ingress(session.id)
    history.start_ingress(session.id)
    return session


@pytest.fixture
def command(history, session):
    command = history.enqueue_command(session.id, idempotency_id="1", kind="message").value
    return history.claim_command(command.id)


def test_a_claim_is_kept_until_its_connection_is_lost(open_history, in_ingress, disconnect):
    other = open_history("other")
    assert other.next_ingress() is None
    disconnect("history")
    assert other.start_ingress(other.next_ingress().id).ingress_interruptions == 1


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_worker_that_lost_its_claim_changes_nothing(
    history, open_history, in_ingress, disconnect, taken_over
):
    other, id = open_history("other"), in_ingress.id
    write(in_ingress)
    disconnect("history")
    if taken_over:
        other.start_ingress(id)
    before = other.get(id)
    for late in (
        lambda: history.complete(id),
        lambda: history.checkpoint(id, {"step": 2}, expected_version=None),
        lambda: write(in_ingress),
        lambda: write(history.open_session(id)),
        lambda: in_ingress.stage_object(b"data", media_type="text/plain"),
        in_ingress.seal,
    ):
        with pytest.raises(ConflictError, match="claim"):
            late()
    assert other.get(id) == before
    assert len(other.read(id).events) == 1
    assert not other.open_session(id).is_sealed


def test_requeueing_its_own_lost_claim_does_not_let_a_worker_write(history, in_ingress, disconnect):
    disconnect("history")
    other = history.create_session(effective_context_tokens=100)
    history.start_ingress(history.request_ingress(other.id).id)
    assert history.get(in_ingress.id).phase == "ingress_pending"
    with pytest.raises(ConflictError, match="has ended"):
        write(history.open_session(in_ingress.id))


def test_a_worker_claims_again_without_a_restart(history, in_ingress, disconnect):
    disconnect("history")
    history.start_ingress(history.next_ingress().id)
    write(in_ingress, "again")
    assert b"again" in history.read_archive(history.complete(in_ingress.id).session_object_id)


def test_a_lost_command_stops_its_worker_even_after_another_has_done_it(
    history, open_history, session, command, disconnect
):
    disconnect("history")
    with pytest.raises(ConflictError, match="claim was lost"):
        history.complete_command(command.id)
    with pytest.raises(ConflictError, match="claim was lost"):
        write(history.open_session(session.id))
    other = open_history("other")
    with other.processing(command.id):
        write(other.open_session(session.id))
    session.refresh()
    with pytest.raises(ConflictError, match="claim was lost"):
        write(session)


@pytest.mark.parametrize("by_upload", [False, True])
def test_new_work_is_taken_once_the_lost_work_is_done(
    history, open_history, session, command, disconnect, by_upload
):
    disconnect("history")
    with open_history("other").processing(command.id):
        pass
    with pytest.raises(ConflictError):
        history.complete_command(command.id)
    if by_upload:
        assert history.stage_object(session.id, b"data", media_type="text/plain") == "pending:1"
    else:
        assert write(history.open_session(session.id)) == 1


def test_a_lost_connection_does_not_stop_a_writer_with_no_claim(
    history, session, command, disconnect
):
    history.complete_command(command.id)
    disconnect("history")
    assert write(session) == 1


def test_a_forked_child_has_its_own_connections_and_none_of_the_claims(
    postgres_url, history, session
):
    code = """
import os, sys
from kcode_session_history import SessionHistory
history = SessionHistory.open(sys.argv[1])
history.start_ingress(sys.argv[2])
if os.fork() == 0:
    print(history.next_ingress(), flush=True)
    sys.stdin.read()
    os._exit(0)
sys.stdin.read()
"""
    history.request_ingress(session.id)
    arguments = [sys.executable, "-c", code, postgres_url, session.id]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"None\n"
        assert history.next_ingress() is None
        parent.kill()
        deadline = time.monotonic() + 10
        while history.next_ingress() is None:
            assert time.monotonic() < deadline, "the child keeps its dead parent's claim alive"
            time.sleep(0.01)
