"""Phases, versions, the writer lane, the scheduler and the listing, on every store."""

from datetime import timedelta

import pytest

from kcode_session_history import ConflictError, NotFoundError, RetryPolicy
from kcode_session_history.chatend import BoxOwner
from tests.lifecycle.support import (
    SIZE,
    active,
    claimed,
    command,
    completed,
    die,
    fail,
    failed,
    pending,
    race,
    refused,
    stop,
)

PHASES = {
    "active": active,
    "ingress_pending": pending,
    "ingress_in_progress": claimed,
    "ingress_failed": failed,
    "complete": completed,
}
LEGAL = {
    "request_ingress": {"active": "ingress_pending"},
    "start_ingress": {"ingress_pending": "ingress_in_progress"},
    "fail_ingress": {"ingress_in_progress": "ingress_pending"},
    "release_ingress": {"ingress_in_progress": "ingress_pending"},
    "retry_ingress": {"ingress_failed": "ingress_pending"},
    "complete": {"ingress_in_progress": "complete"},
    "finish": {"active": "complete", "ingress_pending": "complete"},
}


def pull(history, trigger, id):
    return fail(history, id) if trigger == "fail_ingress" else getattr(history, trigger)(id)


@pytest.mark.parametrize("phase", PHASES)
def test_only_the_listed_transitions_pass(history, phase):
    id = PHASES[phase](history)
    for trigger in (it for it in LEGAL if phase not in LEGAL[it]):
        with refused(history, match=f"cannot {trigger} .* in phase {phase}"):
            pull(history, trigger, id)
    for trigger in (it for it in LEGAL if phase in LEGAL[it]):
        pull(history, trigger, id)
        assert history.get(id).phase == LEGAL[trigger][phase]
        if history.get(id).phase == "ingress_in_progress":
            history.release_ingress(id)
        id = PHASES[phase](history)


def test_an_unknown_session_is_not_found(history):
    for trigger in [*LEGAL, "get", "read", "open_session", "commands", "pending_stop"]:
        with pytest.raises(NotFoundError):
            pull(history, trigger, "11111111-1111-4111-8111-111111111111")


def test_transitions_and_checkpoints_count_but_commands_and_stops_do_not(history, open_history):
    id = active(history)
    command(history, id), stop(history, id)
    assert history.checkpoint(id, {"step": 1}, expected_version=1).version == 2
    with refused(history, match="version 2, not 1"):
        history.request_ingress(id, expected_version=1)
    record = history.request_ingress(id, expected_version=2)
    assert (record.version, record.state["step"]) == (3, 1)
    assert open_history().get(id) == record


def test_one_of_many_checkpoints_at_a_version_wins(history, open_history):
    id, both = active(history), [history, open_history()] * 3
    assert len(race(*(lambda it=it: it.checkpoint(id, {}, expected_version=1) for it in both))) == 1


def test_a_start_is_replayed_after_a_checkpoint_and_after_completion(history, open_history):
    def start(on):
        return on.start(idempotency_id="once", **SIZE)

    first = start(history)
    history.checkpoint(first.value.id, {}, expected_version=None)
    again = start(open_history())
    assert (first.created, again.created, again.value.id) == (True, False, first.value.id)
    receipt = history.finish(first.value.id)
    for on in (history, open_history()):
        assert (start(on).created, start(on).value.id) == (False, receipt.session_object_id)
    assert len(history.summaries()) == 1


def test_racing_starts_make_one_session(history, open_history):
    both = [history, open_history()] * 3
    results = race(*(lambda it=it: it.start(idempotency_id="once", **SIZE) for it in both))
    assert sorted(it.created for it in results) == [False] * 5 + [True]
    assert {it.value.id for it in results} == {row.id for row in history.summaries()}


def test_a_source_is_queued_once_and_only_its_descriptor_outlives_it(history, open_history):
    source = {"idempotency_id": "memo", "text": "Buy rope.", "source_session_type": "audio"}
    record = history.enqueue_ingress(**source, **SIZE, metadata={"file": "a.ogg"}).value
    assert history.next_ingress() == record
    assert "Buy rope." in history.read(record.id).state.render()
    assert not history.enqueue_ingress(**source, **SIZE).created
    assert history.start(idempotency_id="memo", **SIZE).created
    receipt = history.finish(record.id)
    assert receipt.ingress_source == {"idempotencyId": "memo", "metadata": {"file": "a.ogg"}}
    assert "rope" not in receipt.model_dump_json()
    assert not open_history().enqueue_ingress(**source, **SIZE).created


def test_the_fifth_failure_is_terminal_until_a_manual_retry(history, clock):
    id = claimed(history)
    history.checkpoint(id, {"step": 3}, expected_version=None)
    for _ in range(4):
        fail(history, id)
        clock.advance(14.999)
        assert history.next_ingress() is None
        with pytest.raises(ConflictError, match="not due"):
            history.start_ingress(id)
        clock.advance(0.001)
        history.start_ingress(history.next_ingress().id)
    assert fail(history, id, rounds_used=2).phase == "ingress_failed"
    clock.advance(1000)
    assert history.next_ingress() is None
    record = history.retry_ingress(id)
    assert (record.ingress_failure_count, record.state["step"]) == (0, 3)
    assert [it.attempt for it in record.ingress_failures] == [1, 2, 3, 4, 5]
    assert record.ingress_failures[-1].rounds_used == 2
    assert history.next_ingress() == record


def test_the_retry_policy_is_a_setting(open_history):
    history = open_history(retry_policy=RetryPolicy(2, timedelta(0), 1))
    id = fail(history, claimed(history)).id
    record = fail(history, history.start_ingress(id).id)
    assert (record.phase, len(record.ingress_failures)) == ("ingress_failed", 1)


def test_the_scheduler_takes_claimed_work_then_the_oldest_due_then_the_least_id(history, clock):
    waiting = fail(history, claimed(history)).id
    clock.advance(1)
    tied = sorted(pending(history) for _ in range(3))
    assert history.next_ingress().id == tied[0]
    clock.advance(14)
    assert history.next_ingress().id == waiting
    history.start_ingress(tied[2])
    assert history.next_ingress().id == tied[2]


def test_a_live_claim_keeps_everybody_out(history, open_history):
    waiting, id = pending(history), claimed(history)
    other = open_history()
    assert other.next_ingress() is None
    for trigger in ("start_ingress", "fail_ingress", "release_ingress", "complete", "finish"):
        with refused(history):
            pull(other, trigger, id)
    for on in (history, other):
        with refused(history, match="lane is taken"):
            on.start_ingress(waiting)


def test_racing_workers_get_one_lane(history, open_history):
    work = [(on, pending(history)) for on in [history, open_history()] * 3]
    assert len(race(*(lambda on=on, id=id: on.start_ingress(id) for on, id in work))) == 1
    assert len(history.summaries(phase="ingress_in_progress")) == 1


def test_closing_gives_every_claim_back(history, open_history):
    other = open_history()
    id, turn = claimed(other), other.claim_command(command(other, active(other)).id)
    other.close()
    record = history.get(id)
    assert (record.phase, record.ingress_interruptions) == ("ingress_pending", 0)
    assert history.get_command(turn.id).status == "pending"
    with pytest.raises(ConflictError, match="closed"):
        other.get(id)


def test_taking_the_lane_from_the_dead_requeues_their_session(history, open_history):
    other, waiting = open_history(), pending(history)
    id = claimed(other)
    die(other)
    assert history.next_ingress().id == id
    history.start_ingress(waiting)
    assert history.get(id).phase == "ingress_pending"


def test_work_that_keeps_killing_its_claimers_is_parked(history, open_history):
    id = pending(history)
    for _ in range(5):
        other = open_history()
        other.start_ingress(id)
        die(other)
    with pytest.raises(ConflictError, match="kept dying"):
        history.start_ingress(id)
    record = history.get(id)
    assert (record.phase, record.ingress_failures[-1].code) == ("ingress_failed", "interrupted")


def test_summaries_are_paged_newest_first_across_phases(history, clock):
    ids = []
    for make in (active, completed, pending, failed, completed, active):
        clock.advance(1)
        ids.insert(0, history.get(make(history)).id)
    seen, after = [], None
    while page := history.summaries(limit=4, after=after):
        seen, after = seen + [row.id for row in page], page[-1].cursor
    assert seen == ids
    assert [row.id for row in history.summaries(phase="complete")] == [ids[1], ids[4]]
    assert history.summaries(limit=0) == []


def test_a_summary_and_a_read_follow_another_writer(history, open_history, clock):
    other = open_history(clock=clock)
    with other.create_session(**SIZE) as session:
        session.create_box("Prompt", BoxOwner.SYSTEM, "Be brief.")
        assert history.summaries()[0].title is None
        session.dehydrate_boxes([session.create_box("Message", BoxOwner.USER, "Hello")])
        (row,) = history.summaries()
        assert (row.title, row.event_count, row.box_count) == ("Hello", 3, 2)
        assert history.read(session.id).context == session.state.projection()


def test_a_read_only_store_refuses_every_write(history, open_history):
    id, reader = active(history), open_history(read_only=True)
    turn, request = command(history, id), stop(history, id)
    for write in (
        *(lambda trigger=trigger: pull(reader, trigger, id) for trigger in LEGAL),
        lambda: active(reader),
        lambda: command(reader, id),
        lambda: reader.claim_command(turn.id),
        lambda: reader.complete_stop(request.id),
        lambda: reader.stage_object(id, b"", media_type="a/b"),
    ):
        with refused(history, match="read-only"):
            write()
