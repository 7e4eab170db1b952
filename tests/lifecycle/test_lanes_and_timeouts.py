"""Writer lanes, `claim_timeout`, and what a history may do once it has lost a claim."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from threading import Event

import pytest

from kcode_session_history import ConflictError, IngressWorker, InvalidInputError, RetryPolicy
from kcode_session_history.chatend import BoxOwner
from tests.lifecycle.support import (
    active,
    claimed,
    code_of,
    command,
    names,
    pending,
    race,
    refused,
    say,
    stop,
)


@pytest.fixture
def timed(open_history, clock):
    """Opens a history whose claims time out after a minute."""
    return partial(open_history, clock=clock, claim_timeout=timedelta(seconds=60))


@pytest.mark.parametrize("lanes", [1, 2])
def test_of_workers_that_race_as_many_start_as_there_are_lanes(open_history, lanes):
    workers = [open_history(ingress_lanes=lanes) for _ in range(3)]
    ids = [pending(workers[0]) for _ in workers]
    started = race(*(partial(it.start_ingress, id) for it, id in zip(workers, ids, strict=True)))
    assert len(started) == lanes

    late = open_history(ingress_lanes=lanes)
    assert late.next_ingress() is None
    workers[ids.index(started[0].id)].complete(started[0].id)
    assert late.next_ingress().phase == "ingress_pending"


def test_two_workers_of_one_history_take_a_session_each(open_history):
    history, seen = open_history(ingress_lanes=2), []
    ids = {pending(history), pending(history)}
    inner = IngressWorker(history, lambda job: seen.append(job.record.id))
    outer = IngressWorker(
        history, lambda job: (seen.append(job.record.id), inner.step(), inner.step())
    )
    assert outer.step().receipt
    assert sorted(seen) == sorted(ids)


def test_finish_needs_no_lane(history, other):
    busy = claimed(history)
    for worker in (history, other):
        for id in (active(history), pending(history)):
            assert worker.finish(id, timeout=0).session_id == id
    assert history.get(busy).phase == "ingress_in_progress"


def test_without_a_timeout_a_silent_worker_keeps_its_claims(history, other, clock):
    history.claim_command(command(history, active(history)).id)
    claimed(history)
    clock.advance(10**8)
    assert (other.claimable_commands(), other.next_ingress()) == ([], None)


@pytest.mark.parametrize("holds", ["a turn", "the ingress"])
def test_each_write_of_the_holder_renews_its_claim(timed, clock, holds):
    holder, other = timed(), timed()
    if holds == "a turn":
        id = holder.claim_command(command(holder, active(holder)).id).conversation_id
    else:
        id = claimed(holder)
    session = holder.open_session(id)
    for write in (
        lambda: session.create_box("Said", BoxOwner.AGENT, "text"),
        lambda: holder.checkpoint(id, {"step": 1}, expected_version=None),
        lambda: session.stage_object(b"data", media_type="text/plain"),
    ):
        write()
        clock.advance(59)
        assert not (other.claimable_commands() or other.next_ingress())
    clock.advance(2)
    assert other.claimable_commands() or other.next_ingress()


@pytest.mark.parametrize("write", ["command", "stop", "checkpoint", "event"])
def test_the_writes_of_others_do_not_renew_a_claim(timed, clock, write):
    holder, other = timed(), timed()
    turn = holder.claim_command(command(holder, id := active(holder)).id)
    clock.advance(59)
    {
        "command": lambda: command(other, id),
        "stop": lambda: stop(other, id),
        "checkpoint": lambda: other.checkpoint(id, {}, expected_version=None),
        "event": lambda: say(other, id),
    }[write]()
    clock.advance(2)
    assert [head.id for head in other.claimable_commands()] == [turn.id]


def test_a_turn_that_was_taken_over_cannot_write_and_its_block_raises(timed, clock):
    slow, other = timed(), timed()
    turn, session = command(slow, id := active(slow)), slow.open_session(id)

    def be_slow():
        with slow.processing(turn.id) as claim:
            session.create_box("Early", BoxOwner.AGENT, "text")
            clock.advance(61)
            with other.processing(turn.id) as taken:
                taken.outcome = {"by": "other"}
            for call in (
                lambda: session.create_box("Late", BoxOwner.AGENT, "text"),
                lambda: say(slow, id),
                lambda: slow.checkpoint(id, {}, expected_version=None),
                lambda: slow.request_ingress(id),
            ):
                with refused(other):
                    call()
            claim.outcome = {"by": "slow"}

    with pytest.raises(ConflictError):
        be_slow()
    assert other.get_command(turn.id).outcome == {"by": "other"}
    say(slow, id)  # the work is done and the block has ended
    assert names(other, id) == ["Early", "Said"]


def test_complete_command_raises_after_a_takeover_even_if_the_session_was_opened_since(
    timed, clock
):
    slow, other = timed(), timed()
    turn = slow.claim_command(command(slow, id := active(slow)).id)
    clock.advance(61)
    other.complete_command(other.claim_command(turn.id).id, {"by": "other"})
    slow.open_session(id).close()
    with pytest.raises(ConflictError):
        slow.complete_command(turn.id, {"by": "slow"})


def test_a_block_raises_if_its_session_was_archived_after_its_timeout(timed, clock):
    slow, other = timed(), timed()
    turn = command(slow, id := active(slow))

    def be_slow():
        with slow.processing(turn.id) as claim:
            other.request_ingress(id)
            clock.advance(61)
            assert IngressWorker(other, lambda job: None).step().receipt
            claim.outcome = {"ok": True}

    with pytest.raises(ConflictError):
        be_slow()
    assert code_of(other.get_command(turn.id)) == "session_ended"


def test_an_ingress_that_was_taken_over_cannot_write_or_complete(timed, clock):
    slow, other = timed(), timed()
    id = pending(slow)

    def hang(job):
        clock.advance(61)
        assert other.start_ingress(other.next_ingress().id).ingress_interruptions == 1
        with pytest.raises(ConflictError):
            job.session.create_box("Late", BoxOwner.AGENT, "text")

    result = IngressWorker(slow, hang).step()
    assert (result.receipt, type(result.error)) == (None, ConflictError)
    assert other.get(id).ingress_failure_count == 0
    assert other.complete(id).session_id == id


def test_work_that_always_times_out_is_given_up(timed, clock):
    history = timed(retry_policy=RetryPolicy(max_attempts=2))
    turn, id = command(history, active(history)), pending(history)
    for _ in range(2):
        worker = timed(retry_policy=RetryPolicy(max_attempts=2))
        worker.claim_command(turn.id)
        worker.start_ingress(id)
        clock.advance(61)
    assert history.claimable_commands() == []
    assert IngressWorker(history, lambda job: None).step() is None
    assert code_of(history.get_command(turn.id)) == "attempts_exhausted"
    assert history.get(id).phase == "ingress_failed"


@pytest.mark.parametrize(
    ("name", "value"),
    [("ingress_lanes", 0), ("claim_timeout", 60), ("claim_timeout", timedelta(0))],
)
def test_a_bad_setting_is_refused(open_history, name, value):
    with pytest.raises(InvalidInputError, match=name):
        open_history(**{name: value})


def test_a_handler_that_its_own_history_took_over_from_cannot_write(timed, clock):
    history = timed()
    id, begun, slow_is_done = pending(history), Event(), Event()

    def take_over(job):
        begun.set()
        assert slow_is_done.wait(10)

    def slow(job):
        clock.advance(61)
        results.append(pool.submit(IngressWorker(history, take_over).step))
        assert begun.wait(10)
        job.session.refresh()
        job.session.create_box("Late", BoxOwner.USER, "text")

    with ThreadPoolExecutor() as pool:
        results = []
        error = IngressWorker(history, slow).step().error
        slow_is_done.set()
    assert isinstance(error, ConflictError)
    assert results[0].result().receipt
    assert "Late" not in [box.name for box in history.read(id).state.boxes.values()]
