"""Each way in which an attempt of the ingress worker can end, on every store."""

import math
from threading import Event, Thread

import pytest

from kcode_session_history import (
    CompletionReceipt,
    IngressError,
    IngressWorker,
    InvalidInputError,
    StorageError,
)
from kcode_session_history.chatend import BoxOwner, ToolInvoked
from tests.lifecycle.support import active, claimed, pending, race, stop
from tests.lifecycle.test_completion import Shelf, full


def remember(job):
    return job.session.create_box("Memory", BoxOwner.KENNEDY, "x" * 8000)


def raising(error):
    def handler(job):
        raise error

    return handler


def kinds(history, id):
    return [event.kind.type for event in history.read(id).events]


def test_a_failed_attempt_is_resumed_from_its_checkpoint_in_the_same_log(
    history, session, clock, caplog
):
    # pytest-xdist cannot pass on a captured log that holds half an emoji.
    caplog.set_level("ERROR", "kcode_session_history")

    def handler(job):
        if "step" not in job.record.state:
            job.checkpoint({"step": 1})
            raise TimeoutError("no answer \ud83d")
        return remember(job)

    worker = IngressWorker(history, handler)
    assert worker.step() is None
    session.record(ToolInvoked(tool_instance="web", tool_name="fetch", invocation_id="1"))
    history.request_ingress(session.id)
    assert isinstance(worker.step().error, TimeoutError)
    (failure,) = history.get(session.id).ingress_failures
    assert (failure.stage, failure.message) == ("handler", "TimeoutError: no answer \\ud83d")
    assert worker.step() is None
    clock.advance(15)
    assert [worker.step().receipt] == history.receipts()
    assert kinds(history, session.id) == [
        *("tool_invoked", "source_terminated", "history_ingress_started"),
        *("tool_completed", "session_configured", "box_created"),
    ]


async def later(job):
    pass


def lazily(job):
    yield


@pytest.mark.parametrize(
    "handler, phase, code",
    [
        (raising(IngressError("busy", stage="model", code="429")), "ingress_pending", "429"),
        (raising(IngressError("no", retryable=False)), "ingress_failed", None),
        (raising(IngressError("big", code="input_too_large")), "ingress_failed", "input_too_large"),
        (lambda job: raising(IngressError("?", stage=""))(job), "ingress_pending", None),
        (lambda job: later(job), "ingress_failed", None),
        (lazily, "ingress_failed", None),
    ],
)
def test_a_failure_goes_through_the_retry_rules(history, handler, phase, code):
    id = pending(history)
    assert IngressWorker(history, handler).step().error
    record = history.get(id)
    assert (record.phase, [it.code for it in record.ingress_failures]) == (phase, [code])


def test_at_the_ceiling_what_is_done_is_committed(history):
    def handler(job):
        assert job.session.state.active_context_limit == 10_000
        for _ in range(20):
            job.check()
            remember(job)

    id = pending(history)
    assert IngressWorker(history, handler).step().receipt
    assert kinds(history, id).count("box_created") == 5


def test_a_stop_commits_what_is_done_unless_the_conversation_left_it(history, open_history):
    def handler(job):
        job.check()
        remember(job)
        stop(open_history(), job.record.id)
        job.check()
        remember(job)

    id = active(history)
    stop(history, id, "session")
    history.request_ingress(id)
    assert IngressWorker(history, handler).step().receipt
    assert kinds(history, id).count("box_created") == 1


def test_a_handler_may_bring_its_own_receipt(history):
    def handler(job):
        job.session.seal()
        return CompletionReceipt(session_object_id="own", transaction_id="t1")

    id = pending(history)
    receipt = IngressWorker(history, handler).step().receipt
    assert (receipt.session_object_id, receipt.transaction_id, receipt.session_id) == (
        "own",
        "t1",
        id,
    )


def test_finished_work_is_not_done_again_when_only_the_archive_failed(open_history, clock):
    shelf, jobs = Shelf(), []
    history = open_history(archive=shelf, clock=clock)
    id, worker, shelf.fault = pending(history), IngressWorker(history, jobs.append), full
    assert isinstance(worker.step().error, StorageError)
    assert history.get(id).ingress_failures[0].stage == "commit"
    shelf.fault = None
    clock.advance(15)
    assert worker.step().receipt
    assert len(jobs) == 1


def test_an_interrupt_gives_the_session_back(history):
    id = pending(history)
    with pytest.raises(KeyboardInterrupt):
        IngressWorker(history, raising(KeyboardInterrupt())).step()
    record = history.get(id)
    assert (record.phase, record.ingress_failure_count) == ("ingress_pending", 0)


def test_a_shutdown_gives_the_session_back_at_the_next_check(history):
    def handler(job):
        job.checkpoint({"step": 1})
        worker.stop()
        job.check()

    id, worker = pending(history), IngressWorker(history, handler)
    worker.run()
    record = history.get(id)
    assert (record.phase, record.ingress_failures, record.state["step"]) == (
        "ingress_pending",
        [],
        1,
    )


def test_an_idle_worker_stops_without_waiting_for_its_next_poll(history, monkeypatch):
    polled, worker = Event(), IngressWorker(history, remember, poll_seconds=math.inf)
    monkeypatch.setattr(history, "next_ingress", polled.set)
    assert len(race(worker.run, lambda: (polled.wait(30), Event().wait(0.02), worker.stop()))) == 2


def test_a_claim_that_a_failing_store_left_is_given_back_later(history, monkeypatch):
    def break_the_store(job):
        monkeypatch.setattr(history._controls, "save", lambda *_: full())

    handlers = iter([break_the_store, remember])
    id, worker = pending(history), IngressWorker(history, lambda job: next(handlers)(job))
    with pytest.raises(StorageError):
        worker.step()
    monkeypatch.undo()
    assert history.get(id).phase == "ingress_in_progress"
    assert worker.step().receipt


def test_a_worker_leaves_a_claim_of_its_own_history_alone(history):
    id = claimed(history)
    assert IngressWorker(history, remember).step() is None
    assert history.get(id).phase == "ingress_in_progress"


def test_a_second_thread_on_one_worker_does_not_take_the_claim_away(history):
    def handler(job):
        second.start()
        second.join(0.05)

    id, worker = pending(history), IngressWorker(history, handler)
    second = Thread(target=worker.step)
    assert worker.step().receipt.session_id == id
    second.join()


def test_a_handler_is_a_plain_function(history):
    for handler in (None, later):
        with pytest.raises(InvalidInputError, match="plain function"):
            IngressWorker(history, handler)
