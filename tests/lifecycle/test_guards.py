"""A user's guards can refuse a lifecycle trigger."""

import pytest

from kcode_session_history import ConflictError, IngressWorker, InvalidInputError, SessionHistory
from tests.lifecycle.support import (
    SIZE,
    active,
    claimed,
    command,
    die,
    fail,
    failed,
    pending,
    refused,
)


def enqueue(history, id):
    return history.enqueue_ingress(
        idempotency_id="memo", text="Buy rope.", source_session_type="audio", **SIZE
    )


def upload(history, id):
    return history.stage_object(id, b"data", media_type="text/plain")


CALLS = [
    ("start", active, lambda history, id: active(history)),
    ("start", active, lambda history, id: history.create_session(**SIZE)),
    ("start", active, SessionHistory.fork),
    ("enqueue_ingress", active, enqueue),
    ("accept_input", active, command),
    ("accept_input", active, upload),
    ("checkpoint", active, lambda history, id: history.checkpoint(id, {}, expected_version=None)),
    ("request_ingress", active, SessionHistory.request_ingress),
    ("request_ingress", active, SessionHistory.finish),
    ("start_ingress", pending, SessionHistory.start_ingress),
    ("start_ingress", active, SessionHistory.finish),
    ("release_ingress", claimed, SessionHistory.release_ingress),
    ("fail_ingress", claimed, fail),
    ("retry_ingress", failed, SessionHistory.retry_ingress),
    ("complete", claimed, SessionHistory.complete),
    ("complete", active, SessionHistory.finish),
]


def test_a_guard_refuses_its_trigger_until_it_agrees(open_history):
    closed = set()
    guards = {name: lambda record, name=name: name not in closed for name, _, _ in CALLS}
    history = open_history(guards=guards, ingress_lanes=len(CALLS))
    for trigger, prepare, call in CALLS:
        id = prepare(history)
        before = history.summaries(), history.commands(id)
        closed.add(trigger)
        with pytest.raises(ConflictError, match=f"guard of {trigger}"):
            call(history, id)
        assert (history.summaries(), history.commands(id)) == before
        assert not history.open_session(id).is_sealed
        closed.clear()
        assert call(history, id)


def test_next_ingress_passes_over_what_the_guard_would_refuse(open_history, clock):
    history = open_history(clock=clock, guards={"start_ingress": lambda it: "ok" in it.state})
    held = pending(history)
    clock.advance(1)
    allowed = history.request_ingress(active(history), state={"ok": True}).id
    worker = IngressWorker(history, lambda job: None)
    assert (worker.step().session_id, worker.step()) == (allowed, None)
    history.checkpoint(held, {"ok": True}, expected_version=None)
    assert worker.step().session_id == held


def test_recovery_from_a_dead_worker_asks_no_guard(other, open_history):
    id = claimed(other)
    die(other)
    never = dict.fromkeys(("release_ingress", "fail_ingress"), lambda record: False)
    assert open_history(guards=never).get(id).phase == "ingress_pending"


def test_a_guard_that_raises_changes_nothing(open_history):
    history = open_history(guards={"request_ingress": lambda record: 1 / 0})
    id = active(history)
    with refused(history, ZeroDivisionError):
        history.request_ingress(id)


def test_a_guard_that_raises_on_one_session_does_not_keep_the_worker_from_the_others(clock):
    guards = {"start_ingress": lambda record: record.state["ok"]}
    with SessionHistory.in_memory(clock=clock, guards=guards) as history:
        pending(history)
        clock.advance(1)
        allowed = history.request_ingress(active(history), state={"ok": True}).id
        assert IngressWorker(history, lambda job: None).step().session_id == allowed


@pytest.mark.parametrize("how", ["close", "stop"])
def test_a_guard_does_not_keep_a_shutdown_from_giving_the_lane_back(on_files, data, how):
    id = pending(on_files)
    with SessionHistory.open(data, guards={"release_ingress": lambda record: False}) as history:
        if how == "close":
            history.start_ingress(id)
            history.close()
        else:
            worker = IngressWorker(history, lambda job: (worker.stop(), job.check()))
            worker.step()
        record = on_files.get(id)
    assert (record.phase, record.ingress_interruptions) == ("ingress_pending", 0)


@pytest.mark.parametrize("guards", [{"end": bool}, {"complete": True}])
def test_a_bad_guard_is_refused(guards):
    with pytest.raises(InvalidInputError, match="guard"):
        SessionHistory.in_memory(guards=guards)


def test_a_refused_completion_does_not_run_the_handler_again():
    with SessionHistory.in_memory(guards={"complete": lambda record: False}) as history:
        id = pending(history)
        IngressWorker(history, lambda job: None).step()
        record = history.get(id)
    assert (record.phase, record.ingress_failures[-1].code) == ("ingress_failed", "refused")


def test_a_failure_that_a_guard_refuses_counts_as_an_interruption():
    with SessionHistory.in_memory(guards={"fail_ingress": lambda record: False}) as history:
        id = pending(history)
        assert IngressWorker(history, lambda job: 1 / 0).step().error
        assert history.get(id).ingress_interruptions == 1
