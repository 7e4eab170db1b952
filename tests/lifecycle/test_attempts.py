"""Every loop ends: what counts as an attempt, and when the next one is due."""

import errno
import time
from asyncio import CancelledError
from contextlib import ExitStack
from datetime import timedelta

import pytest

from kcode_session_history import ConflictError, IngressWorker, RetryPolicy, StorageError
from kcode_session_history.application import own_claims
from kcode_session_history.testing import FakeClock, SimulatedDisk
from tests.lifecycle.support import active, claimed, code_of, command, die, fail, pending

TWICE = RetryPolicy(max_attempts=2)
YEAR = timedelta(days=365).total_seconds()


def raise_in(history, turn, error=RuntimeError):
    with pytest.raises(error), history.processing(turn.id):
        raise error("no")


def due(history):
    return [head.id for head in history.claimable_commands()]


def test_a_command_that_always_raises_is_given_up_and_the_queue_moves_on(history, clock):
    bad, good = command(history, id := active(history)), command(history, id)
    raise_in(history, bad)
    for attempts in range(2, 5):
        raise_in(history, bad)
        waiting = history.get_command(bad.id)
        assert (waiting.attempts, waiting.last_error) == (attempts, "RuntimeError: no")
        clock.advance(14)
        assert due(history) == []
        for turn in (bad, good):
            with pytest.raises(ConflictError):
                history.claim_command(turn.id)
        clock.advance(1)
        assert due(history) == [bad.id]
    raise_in(history, bad)
    given_up = history.get_command(bad.id)
    assert (given_up.attempts, code_of(given_up)) == (5, "attempts_exhausted")
    assert due(history) == [good.id]


def test_a_command_whose_workers_die_is_due_at_once_until_it_is_given_up(open_history, clock):
    options = {"clock": clock, "retry_policy": RetryPolicy(max_attempts=3)}
    history = open_history(**options)
    bad, good = command(history, id := active(history)), command(history, id)
    for attempts in (1, 2, 3):
        assert due(history) == [bad.id]
        worker = open_history(**options)
        assert worker.claim_command(bad.id).attempts == attempts
        die(worker)
    assert due(history) == [good.id]
    assert code_of(history.get_command(bad.id)) == "attempts_exhausted"


@pytest.mark.parametrize("error", [CancelledError, KeyboardInterrupt])
def test_any_exception_in_a_processing_block_counts(open_history, error):
    history = open_history(retry_policy=TWICE)
    turn = command(history, active(history))
    for _ in range(2):
        raise_in(history, turn, error)
    assert code_of(history.get_command(turn.id)) == "attempts_exhausted"


def test_an_outcome_that_cannot_be_stored_counts(open_history):
    history = open_history(retry_policy=TWICE)
    turn = command(history, active(history))
    for _ in range(2):
        with pytest.raises(ValueError, match="outcome"), history.processing(turn.id) as claim:
            claim.outcome = {"when": object()}
    assert code_of(history.get_command(turn.id)) == "attempts_exhausted"


def test_an_error_whose_text_cannot_be_stored_whole_still_counts(history):
    turn = command(history, active(history))
    with pytest.raises(RuntimeError), history.processing(turn.id):
        raise RuntimeError("\ud83d\0" + "x" * 100_000)
    failed = history.get_command(turn.id)
    assert (failed.status, failed.attempts) == ("pending", 1)
    assert len(failed.last_error) < 2000


def full(operation):
    if operation.changes_disk:
        raise OSError(errno.ENOSPC, "full")


def test_a_command_is_retried_after_the_disk_was_full_as_its_block_ended():
    disk = SimulatedDisk()
    with disk.open_history("/data") as history:
        turn = command(history, active(history))
        with pytest.raises(StorageError), ExitStack() as outage, history.processing(turn.id):
            outage.enter_context(disk.watching(full))
        assert due(history) == [turn.id]


def test_a_release_a_stop_and_a_clean_close_count_as_nothing(open_history):
    once = {"retry_policy": RetryPolicy(max_attempts=1)}
    history = open_history(**once)
    turn, id = command(history, active(history)), pending(history)
    history.release_command(history.claim_command(turn.id).id)
    history.release_ingress(history.start_ingress(id).id)
    worker = IngressWorker(history, lambda job: (worker.stop(), job.check()))
    assert worker.step().receipt is None
    with open_history(**once) as leaving:
        leaving.claim_command(turn.id)
        leaving.start_ingress(id)

    record = history.get(id)
    assert (record.phase, record.ingress_interruptions) == ("ingress_pending", 0)
    assert (due(history), history.get_command(turn.id).attempts) == ([turn.id], 0)


def test_an_exception_that_closes_the_history_counts_against_each_claim(open_history):
    history = open_history(retry_policy=TWICE)
    turn, id = command(history, active(history)), pending(history)

    def crash():
        with open_history(retry_policy=TWICE) as worker:
            worker.claim_command(turn.id)
            worker.start_ingress(id)
            raise RuntimeError

    for _ in range(2):
        with pytest.raises(RuntimeError):
            crash()
    assert (history.next_ingress(), due(history)) == (None, [])
    assert history.get(id).ingress_failures[-1].code == "interrupted"
    assert code_of(history.get_command(turn.id)) == "attempts_exhausted"


def test_an_ingress_whose_handler_is_always_cancelled_is_parked(open_history):
    history = open_history(retry_policy=TWICE)
    id = pending(history)

    def handler(job):
        raise CancelledError

    for _ in range(2):
        with pytest.raises(CancelledError):
            IngressWorker(history, handler).step()
    record = history.get(id)
    assert (record.phase, record.ingress_failures[-1].code) == ("ingress_failed", "interrupted")


def test_a_failure_dated_a_year_ahead_parks_nothing(history, open_history, clock):
    ahead = FakeClock()
    ahead.advance(YEAR)
    wrong = open_history(clock=ahead)
    turn = command(history, active(history))
    for _ in range(2):
        raise_in(wrong, turn)
    id = fail(wrong, claimed(wrong)).id

    assert (due(history), history.next_ingress().id) == ([turn.id], id)
    assert history.claim_command(turn.id).attempts == 3
    assert history.finish(id).session_id == id


@pytest.mark.parametrize("work", ["command", "ingress"])
def test_a_claim_that_a_full_disk_kept_is_freed_with_no_further_call(work, monkeypatch):
    def fill_the_disk(*_):
        outage.enter_context(disk.watching(full))

    def attempt():
        if work == "ingress":
            IngressWorker(history, fill_the_disk).step()
        with history.processing(turn.id):
            fill_the_disk()

    monkeypatch.setattr(own_claims, "RETRY_SECONDS", 0.01)
    disk = SimulatedDisk()
    with disk.open_history("/data") as history, disk.open_history("/data") as other:
        turn, _ = command(history, active(history)), pending(history)
        with pytest.raises(StorageError), ExitStack() as outage:
            attempt()
        deadline = time.monotonic() + 10
        while not (other.next_ingress() and due(other)):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_finish_does_not_wait_for_the_block_that_it_is_called_in(history):
    turn = command(history, id := active(history))
    with history.processing(turn.id), pytest.raises(ConflictError):
        history.finish(id, timeout=3600)
