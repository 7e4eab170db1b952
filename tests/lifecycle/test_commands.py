"""Commands, stops and uploads, on every store."""

from threading import Timer

import pytest

from kcode_session_history import ConflictError, InvalidInputError, NotFoundError
from kcode_session_history.chatend import BoxOwner
from tests.lifecycle.support import active, command, die, pending, race, refused, stop


def test_commands_are_claimed_in_sequence_one_at_a_time(history):
    id = active(history)
    first, second = command(history, id), command(history, id)
    with refused(history, match="earlier command"):
        history.claim_command(second.id)
    with refused(history, match="it is pending"):
        history.complete_command(first.id)
    assert history.command_heads() == [first]
    history.claim_command(first.id)
    assert history.claimable_commands() == []
    with refused(history, match="it is processing"):
        history.claim_command(first.id)
    history.complete_command(first.id, "first")
    assert history.complete_command(first.id, "second").outcome == "first"
    assert history.command_heads() == history.claimable_commands() == [second]


def test_heads_span_sessions_and_show_anothers_write_at_once(history, open_history, clock):
    other, commands, stops = open_history(clock=clock), [], []
    for _ in range(3):
        clock.advance(1)
        id = active(other)
        stops.append(stop(other, id))
        commands.append(command(other, id))
        assert (history.command_heads(), history.stop_heads()) == (commands, stops)


def test_an_idempotency_id_counts_per_session_and_in_any_phase(history, open_history):
    for id in (active(history), active(history)):
        made = history.enqueue_command(id, idempotency_id="a", kind="message", payload=1)
        halt = history.request_stop(id, idempotency_id="a", scope="session")
        assert made.created and halt.created
        history.request_ingress(id)
        other = open_history()
        again = other.enqueue_command(id, idempotency_id="a", kind="end", payload=2)
        assert (again.created, again.value) == (False, other.get_command(made.value.id))
        assert (again.value.kind, again.value.payload) == ("message", 1)
        again = other.request_stop(id, idempotency_id="a")
        assert (again.created, again.value) == (False, halt.value)


def test_racing_commands_get_consecutive_sequences_and_one_claim(history, open_history):
    id, both = active(history), [history, open_history()] * 3
    made = race(*(lambda on=on: command(on, id) for on in both))
    assert sorted(it.sequence for it in made) == [1, 2, 3, 4, 5, 6]
    claims = race(*(lambda on=on, it=it: on.claim_command(it.id) for on in both[:2] for it in made))
    assert [it.sequence for it in claims] == [1]


def test_a_command_is_its_claimers_until_that_dies(history, open_history):
    other = open_history()
    turn = other.claim_command(command(other, active(other)).id)
    for call in (history.claim_command, history.release_command, history.complete_command):
        with refused(history):
            call(turn.id)
    die(other)
    assert history.claimable_commands() == [turn]
    history.claim_command(turn.id)
    assert history.complete_command(turn.id).status == "complete"


def test_a_block_completes_its_command_or_counts_an_attempt(history, clock):
    turn = command(history, active(history))
    with pytest.raises(KeyboardInterrupt), history.processing(turn.id):
        raise KeyboardInterrupt
    with pytest.raises(InvalidInputError), history.processing(turn.id) as claim:
        claim.outcome = object()
    clock.advance(15)
    with history.processing(turn.id) as claim:
        claim.outcome = {"ok": True}
    assert history.get_command(turn.id).outcome == {"ok": True}


def test_a_block_may_see_its_autonomous_session_through_to_completion(history):
    id = active(history, session_type="wakeup")
    with history.processing(command(history, id, "end").id) as claim:
        claim.outcome = "bye"
        history.complete(id)
    assert history.command_heads() == []
    assert history.get_command(claim.command.id).outcome == "bye"


def test_a_turn_stop_cancels_only_the_earliest_turn_that_exists(history):
    id = active(history)
    early = stop(history, id)
    command(history, id, "end"), command(history, id), command(history, id)
    before, second = history.get(id), stop(history, id)
    assert [it.cancel_requested for it in history.commands(id)] == [False, True, False]
    assert history.get(id) == before
    assert history.stop_heads() == [early]
    history.complete_stop(early.id, "first")
    assert history.complete_stop(early.id, "second").outcome == "first"
    assert history.stop_heads() == [second] == [history.pending_stop(id)]


def test_a_command_and_a_stop_are_not_taken_for_each_other(history):
    id = active(history)
    with pytest.raises(NotFoundError):
        history.complete_stop(command(history, id).id)
    with pytest.raises(NotFoundError):
        history.claim_command(stop(history, id).id)


def test_a_running_turn_notices_a_stop_from_elsewhere(history, open_history):
    id = active(history)
    assert history.wait_for_stop(id, timeout=0.03) is None
    timer = Timer(0.03, stop, [open_history(), id])
    timer.start()
    assert history.wait_for_stop(id, timeout=30).scope == "turn"
    timer.join()


def test_only_an_idle_active_session_takes_uploads(history):
    id, ended = active(history), pending(history)
    turn = command(history, id)
    for refuser, reason in [(id, "is pending"), (ended, "ingress_pending")]:
        with refused(history, match=reason):
            history.stage_object(refuser, b"x", media_type="a/b")
    with refused(history, match="ingress_pending"):
        command(history, ended)
    with history.processing(turn.id), refused(history, match="pending or processing"):
        history.stage_object(id, b"x", media_type="a/b")
    kept = history.read_object(id, history.stage_object(id, b"x", media_type="a/b"))
    assert (kept.data, kept.media_type, kept.file_name) == (b"x", "a/b", "uploaded-object")


def test_a_command_that_arrives_during_an_upload_refuses_it(history, open_history):
    id, other, chunks = active(history), open_history(), [b"", b"x"]

    class Slow:
        def read(self, size=-1):
            if len(chunks) == 1:
                command(other, id)
            return chunks.pop() if chunks else b""

    with pytest.raises(ConflictError, match="is pending"):
        history.stage_object(id, Slow(), media_type="a/b")
    assert history.read(id).events == ()


def test_an_upload_does_not_make_a_handle_stale(history, session):
    assert history.stage_object(session.id, b"x", media_type="a/b") == "pending:1"
    assert session.create_box("Message", BoxOwner.USER, "Look.") == 2
