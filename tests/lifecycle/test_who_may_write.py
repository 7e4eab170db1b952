"""Who may write in each phase, and what a live turn holds back."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kcode_session_history import ConflictError, IngressWorker
from kcode_session_history.chatend import BoxOwner, BoxRepresentation, Note, SourceTerminated
from tests.lifecycle.support import (
    active,
    claimed,
    code_of,
    command,
    die,
    fail,
    failed,
    names,
    refused,
    say,
    stop,
)


def in_a_batch(session):
    with session.batch() as batch:
        batch.summarize_box(1, "Short.")
        batch.create_box("Late", BoxOwner.USER, "text")


CONTENT = [
    lambda session: session.create_box("Late", BoxOwner.USER, "text"),
    lambda session: session.update_box(1, "changed"),
    lambda session: session.rename_box(1, "Renamed"),
    lambda session: session.record(Note(label="late")),
    lambda session: session.add_messages([{"role": "user", "content": "Hi"}], format="anthropic"),
    lambda session: session.allocate_pending_node(),
    lambda session: session.stage_object(b"late", media_type="text/plain"),
    in_a_batch,
    lambda session: session.retire_box(1),
    lambda session: session.seal(),
]
RESHAPING = [
    lambda session: session.summarize_box(1, "Short."),
    lambda session: session.dehydrate_boxes([1]),
    lambda session: session.rehydrate_box(1),
    lambda session: session.apply_box_representations({1: BoxRepresentation.DEHYDRATED}),
]


@pytest.mark.parametrize("phase", ["ingress_pending", "ingress_in_progress", "ingress_failed"])
def test_a_handle_from_before_the_end_adds_nothing_and_reshapes_only_outside_ingress(
    history, other, phase
):
    session = other.open_session(id := active(history))
    session.create_box("Page", BoxOwner.USER, "text")
    history.request_ingress(id)
    if phase != "ingress_pending":
        history.start_ingress(id)
    if phase == "ingress_failed":
        fail(history, id, retryable=False)

    in_ingress = phase == "ingress_in_progress"
    for write in CONTENT + RESHAPING * in_ingress:
        with pytest.raises(ConflictError, match=phase):
            write(session)
    assert (len(history.stored_events(id)), session.state.next_id) == (1, 2)
    assert not session.objects
    if not in_ingress:
        for write in RESHAPING:
            write(session)
        assert len(history.stored_events(id)) == 1 + len(RESHAPING)


@pytest.mark.parametrize("holds", ["the ingress", "a turn"])
def test_the_holder_writes_to_an_ended_session(history, other, holds):
    id = active(history)
    say(history, id)
    if holds == "a turn":
        history.claim_command(command(history, id).id)
    other.request_ingress(id)
    if holds == "the ingress":
        history.start_ingress(id)
    with pytest.raises(ConflictError):
        say(other, id)
    session = history.open_session(id)
    for write in RESHAPING + CONTENT:
        write(session)
    assert other.open_session(id).is_sealed


def test_the_right_to_write_ends_with_the_turn_and_with_the_ingress(history):
    session = history.open_session(id := active(history))
    with history.processing(command(history, id).id):
        history.request_ingress(id)
        session.create_box("Reply", BoxOwner.AGENT, "text")
    with refused(history):
        session.create_box("Late", BoxOwner.AGENT, "text")
    history.start_ingress(id)
    session.create_box("Memory", BoxOwner.AGENT, "text")
    history.release_ingress(id)
    with refused(history):
        session.create_box("Late", BoxOwner.AGENT, "text")


def test_fit_works_on_a_failed_session(history):
    with history.open_session(id := active(history)) as session:
        for _ in range(10):
            session.create_box("Page", BoxOwner.CONTROLLER, "word " * 800)
    fail(history, history.start_ingress(history.request_ingress(id).id).id, retryable=False)
    assert history.open_session(id).fit(4000).tokens_after <= 4000


def test_a_batch_with_an_id_may_find_nothing_to_fit_in_a_failed_session(on_files):
    session = on_files.open_session(failed(on_files))
    with session.batch("fit") as batch:
        assert not batch.fit().changed


def test_a_source_terminated_event_ends_nothing(history, other):
    history.open_session(id := active(history)).record(SourceTerminated(reason="early"))
    say(other, id)
    assert (command(other, id).status, names(history, id)) == ("pending", ["Said"])


def test_a_sealed_session_takes_no_command(history, other):
    history.open_session(id := active(history)).seal()
    with refused(history, match="sealed"):
        command(other, id)


def test_ingress_waits_for_a_live_turn_and_sees_all_of_it(history, other):
    id, seen = active(history), []
    running, queued, wish = command(history, id), command(history, id), stop(history, id, "session")

    def handler(job):
        seen.append(([it.id for it in job.unanswered_commands], len(job.session.state.boxes)))

    worker = IngressWorker(other, handler)
    with history.processing(running.id) as claim:
        other.request_ingress(id)
        assert code_of(other.get_command(queued.id)) == "session_ended"
        assert other.next_ingress() is worker.step() is None
        for call in (other.start_ingress, history.start_ingress, other.complete):
            with refused(history):
                call(id)
        with refused(history):
            other.finish(id, timeout=0.02)
        say(history, id)
        claim.outcome = {"ok": True}

    assert other.claimable_commands() == []
    assert worker.step().receipt
    assert seen == [([queued.id], 1)]
    assert other.get_command(running.id).outcome == {"ok": True}
    assert code_of(other.get_command(queued.id)) == "session_ended"
    assert [(it.id, code_of(it)) for it in other.stops(id)] == [(wish.id, "session_ended")]


def test_next_ingress_passes_over_a_session_with_a_live_turn(history, other, clock):
    busy, free = active(history), active(history)
    history.claim_command(command(history, busy).id)
    for id in (busy, free):
        other.request_ingress(id)
        clock.advance(1)
    assert other.next_ingress().id == free


def test_finish_goes_on_when_the_turn_ends(history, other):
    turn = command(history, id := active(history))
    with ThreadPoolExecutor() as pool:
        with history.processing(turn.id) as claim:
            finishing = pool.submit(other.finish, id)
            with pytest.raises(TimeoutError):
                finishing.result(0.05)
            say(history, id)
            claim.outcome = {"ok": True}
        assert finishing.result().session_id == id
    assert (names(other, id), other.get_command(turn.id).outcome) == (["Said"], {"ok": True})


@pytest.mark.parametrize("ending", ["death", "release", "failure"])
def test_a_turn_that_outlived_its_session_is_not_run_again(history, other, ending):
    turn = command(history, id := active(history))
    other.claim_command(turn.id)
    history.request_ingress(id)
    {
        "death": lambda: die(other),
        "release": lambda: other.release_command(turn.id),
        "failure": lambda: other.fail_command(turn.id, "no"),
    }[ending]()
    with pytest.raises(ConflictError):
        history.claim_command(turn.id)
    assert IngressWorker(history, lambda job: None).step().receipt
    assert code_of(history.get_command(turn.id)) == "session_ended"


def test_only_a_turns_holder_completes_an_autonomous_session_under_it(history, other):
    id = active(history, session_type="free-time")
    running, queued = command(history, id), command(history, id)
    with history.processing(running.id) as claim:
        with refused(history):
            other.complete(id)
        claim.outcome = {"ok": True}
        history.complete(id)
    assert other.get_command(running.id).outcome == {"ok": True}
    assert code_of(other.get_command(queued.id)) == "session_ended"


def test_no_outcome_is_dropped_in_silence_when_another_thread_completes_the_session(on_files):
    turn = command(on_files, id := active(on_files, session_type="free-time"))
    with suppress(ConflictError), ThreadPoolExecutor() as pool:
        with on_files.processing(turn.id) as claim:
            pool.submit(on_files.complete, id).exception()
            claim.outcome = {"ok": True}
        assert on_files.get_command(turn.id).outcome == {"ok": True}


def test_nobody_but_its_holder_ends_an_ingress(history, other):
    id = claimed(history)
    for call in (other.complete, other.release_ingress, lambda id: other.finish(id, timeout=0)):
        with refused(history):
            call(id)
