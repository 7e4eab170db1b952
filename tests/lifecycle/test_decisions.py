"""The control domain alone: whole records and whole messages, with no store."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from kcode_session_history import (
    CompletionReceipt,
    ConflictError,
    CorruptionError,
    IngressFailure,
    InvalidInputError,
    NotFoundError,
    Phase,
    RetryPolicy,
    SessionRecord,
    StopScope,
)
from kcode_session_history.chatend import SessionKind, SessionMetadata
from kcode_session_history.domain.chatend.metadata import kind_of, type_of
from kcode_session_history.domain.control import checkpoints, commands, lifecycle, receipts, stops
from kcode_session_history.domain.control.decision import Decision
from kcode_session_history.domain.control.policy import Rules
from kcode_session_history.domain.control.records import source_idempotency_id
from kcode_session_history.domain.control.state import (
    Control,
    ControlChange,
    ControlEvent,
    ForeignRecord,
    Key,
)
from kcode_session_history.testing.fake_surroundings import FakeSurroundings

NOW = datetime(2027, 1, 2, tzinfo=UTC)
AT = "2027-01-02T00:00:00.000000Z"
LATER = "2027-01-02T00:00:15.000000Z"
POLICY = RetryPolicy()
METADATA = SessionMetadata("s", SessionKind.CONVERSATION, "then", 100)
FAILURE = IngressFailure(stage="model", message="timed out")


def record(phase="active", **fields):
    fields = {"state": {"sessionId": "s", "step": 1}, **fields}
    return SessionRecord(
        id="s", phase=phase, started_at="then", updated_at="then", version=7, **fields
    )


def working(**fields):
    return record("ingress_in_progress", claimed_by="me", **fields)


def changes(before, later):
    """What a transition changed, beside the version and the time, which each one moves."""
    assert (later.version, later.updated_at) == (8, AT)
    before = before.changed(version=8, updated_at=AT)
    return {name: value for name, value in later if repr(value) != repr(getattr(before, name))}


def control_of(*subjects, control=None):
    control = control or Control("s")
    changes = (
        it if isinstance(it, ControlChange) else ControlChange("test", it) for it in subjects
    )
    numbered = enumerate(changes, control.version + 1)
    return control.evolve([ControlEvent("s", n, name, AT, it) for n, (name, it) in numbered])


def deciding(*subjects, alive=("me",), sealed=False):
    world = FakeSurroundings(Rules(POLICY), "me", alive, sealed)
    return Decision(control_of(*subjects), NOW, world)


def after(decide, before, *arguments, alive=("me",), **keywords):
    decision = deciding(before, alive=alive, sealed=True)
    decide(decision, *arguments, **keywords)
    return decision.record


def queue(*kinds):
    queued = []
    for n, kind in enumerate(kinds, 1):
        queued.append(commands.enqueue(deciding(record(), *queued), f"c{n}", f"i{n}", kind, [n]))
    return queued


PROCESSING = commands.claim(deciding(record(), *queue("message")), "c1")


@contextmanager
def says(message, error=ConflictError):
    with pytest.raises(error) as caught:
        yield
    assert str(caught.value) == message


@pytest.mark.parametrize(
    "trigger, phase", [("start", "active"), ("enqueue_ingress", "ingress_pending")]
)
def test_a_session_begins_at_version_one(trigger, phase):
    assert lifecycle.begin(trigger, METADATA, {"a": 1}, NOW) == SessionRecord(
        id="s", phase=phase, started_at="then", updated_at=AT, state={"a": 1}, version=1
    )


def test_a_checkpoint_replaces_only_the_callers_keys():
    before = record(last_user_message_at="then")
    checkpointed = after(lifecycle.checkpoint, before, {"new": 2, "sessionId": "x"})
    assert changes(before, checkpointed) == {"state": {"new": 2, "sessionId": "s"}}
    assert after(lifecycle.checkpoint, before, {}, True).last_user_message_at == AT


def test_ending_notes_the_time_and_may_checkpoint():
    ended = after(lifecycle.request_ingress, record())
    assert changes(record(), ended) == {"phase": "ingress_pending", "ended_at": AT}
    assert after(lifecycle.request_ingress, record(), {"a": 1}).state == {"a": 1, "sessionId": "s"}


def test_a_claim_is_possible_from_the_instant_that_it_is_due():
    before = record("ingress_pending", ingress_next_attempt_at=AT, provenance_id="old")
    assert changes(before, after(lifecycle.start_ingress, before, lane_free=True)) == {
        "phase": "ingress_in_progress",
        "ingress_next_attempt_at": None,
        "claimed_by": "me",
        "claimed_at": AT,
        "source_length": 0,
    }
    claimed = after(lifecycle.start_ingress, before, lane_free=True, provenance_id="new")
    assert claimed.provenance_id == "new"


def test_a_refusal_names_the_trigger_the_phase_and_each_unmet_condition():
    with says("cannot start_ingress for session s in phase active"):
        after(lifecycle.start_ingress, record(), lane_free=False)
    with says(
        "cannot start_ingress for session s in phase ingress_pending: "
        "its next attempt is not due and every writer lane is taken"
    ):
        waiting = record("ingress_pending", ingress_next_attempt_at=LATER)
        after(lifecycle.start_ingress, waiting, lane_free=False)


def test_only_the_current_version_is_expected():
    lifecycle.check_version(record(), 7)
    lifecycle.check_version(record(), None)
    with says("session s is at version 7, not 6"):
        lifecycle.check_version(record(), 6)


def test_a_failure_frees_the_lane_and_ends_a_run_of_interruptions():
    before = working(ingress_interruptions=2)
    assert changes(before, after(lifecycle.fail_ingress, before, FAILURE, True)) == {
        "phase": "ingress_pending",
        "claimed_by": None,
        "ingress_interruptions": 0,
        "ingress_next_attempt_at": LATER,
        "ingress_failure_count": 1,
        "ingress_failures": [FAILURE.changed(attempt=1, at=AT)],
    }


@pytest.mark.parametrize(
    "count, retryable, code", [(4, True, None), (0, False, None), (0, True, "input_too_large")]
)
def test_a_fifth_or_hopeless_failure_is_terminal(count, retryable, code):
    before = working(ingress_failure_count=count)
    failed = after(lifecycle.fail_ingress, before, FAILURE.changed(code=code), retryable)
    assert (failed.phase, failed.ingress_next_attempt_at) == ("ingress_failed", None)


def test_the_five_latest_diagnostics_are_kept_and_cut():
    before = working(ingress_failures=[IngressFailure(message=str(n)) for n in range(5)])
    long = IngressFailure(stage="s" * 1001, code="c" * 1001, message="m" * 1001)
    *older, latest = after(lifecycle.fail_ingress, before, long, True).ingress_failures
    assert [it.message for it in older] == ["1", "2", "3", "4"]
    assert (latest.stage, latest.code, latest.message) == ("s" * 1000, "c" * 1000, "m" * 1000)


def test_a_release_changes_no_count():
    before = working(ingress_interruptions=2, ingress_failure_count=1)
    released = after(lifecycle.release_ingress, before)
    assert changes(before, released) == {"phase": "ingress_pending", "claimed_by": None}


def test_the_fifth_death_in_a_row_parks_the_session():
    fourth = after(lifecycle.interrupt, working(ingress_interruptions=3), alive=())
    assert (fourth.phase, fourth.ingress_interruptions) == ("ingress_pending", 4)
    fifth = after(lifecycle.interrupt, working(ingress_interruptions=4), alive=())
    assert (fifth.phase, fifth.ingress_failure_count) == ("ingress_failed", 1)
    assert [(it.stage, it.code) for it in fifth.ingress_failures] == [("recovery", "interrupted")]


def test_a_manual_retry_resets_the_budgets_and_nothing_else():
    spent = {"ingress_failure_count": 5, "ingress_interruptions": 5, "ingress_failures": [FAILURE]}
    before = record("ingress_failed", **spent)
    assert changes(before, after(lifecycle.retry_ingress, before)) == {
        "phase": "ingress_pending",
        "ingress_failure_count": 0,
        "ingress_interruptions": 0,
    }


def test_the_last_record_has_no_claim_and_keeps_its_end():
    before = working(completing=True, ended_at="then")
    expected = {"phase": "complete", "claimed_by": None, "completing": False}
    assert changes(before, after(lifecycle.complete, before)) == expected
    assert after(lifecycle.complete, record(state={"sessionType": "wakeup"})).ended_at == AT


def test_a_command_goes_from_pending_to_its_outcome():
    (queued,) = queue("message")
    claim = {"status": "processing", "claimed_by": "me", "processing_started_at": AT}
    assert queued.changed(**claim, attempts=1) == PROCESSING
    assert commands.release(deciding(record(), PROCESSING), "c1") == queued
    done = {"status": "complete", "claimed_by": None, "outcome": "ok", "completed_at": AT}
    assert commands.complete(deciding(record(), PROCESSING), "c1", "ok") == PROCESSING.changed(
        **done
    )


def test_a_command_says_why_it_cannot_move():
    with says("cannot claim command c2: an earlier command is unfinished"):
        commands.claim(deciding(record(), *queue("message", "end")), "c2")
    with says("cannot claim command c1: it is processing"):
        commands.claim(deciding(record(), PROCESSING), "c1")
    with says("cannot release command c1: it is pending"):
        commands.release(deciding(record(), *queue("message")), "c1")


@pytest.mark.parametrize(
    "session_type, kind, scope, autonomous",
    [
        (None, None, "turn", False),
        (5, None, "turn", False),
        ("telegram", None, "turn", False),
        ("telegram-group", None, "turn", False),
        ("telegram_group", None, "turn", False),
        ("free-time", None, "self-time-run", True),
        ("self_time", None, "self-time-run", True),
        ("conversation", SessionKind.SELF_TIME, "self-time-run", True),
        ("wakeup", None, "session", True),
        ("audio", None, "session", False),
        ("conversation", SessionKind.other("batch"), "session", False),
    ],
)
def test_type_and_kind_decide_the_default_stop_and_autonomy(session_type, kind, scope, autonomous):
    state = {"sessionType": session_type}
    if kind:
        state = checkpoints.first_state(SessionMetadata("s", kind, "then", 1), session_type, {})
    assert stops.default_scope(record(state=state)) == scope
    assert stops.default_scope(record("ingress_pending", state=state)) == "session"
    assert deciding(record(state=state)).autonomous is autonomous


def test_a_turn_stop_cancels_the_earliest_turn_even_if_only_the_stop_was_written():
    decision = deciding(record(), *queue("end", "retry", "message"))
    stop, control = stops.request(decision, "x", "ix", None), decision.stored
    cancelled = decision.command("c2")
    assert stop.to_dict() == {
        "id": "x",
        "sessionId": "s",
        "scope": "turn",
        "status": "pending",
        "outcome": None,
        "requestedAt": AT,
        "completedAt": None,
        "idempotencyId": "ix",
        "commandId": "c2",
    }
    assert cancelled == control.commands["c2"].changed(cancel_requested=True)
    assert control_of(stop, control=control).commands["c2"] == cancelled
    assert stops.request(decision, "y", "iy", StopScope.SESSION).command_id is None


def test_the_stop_head_is_the_earliest_pending_stop():
    first, second = (stops.request(deciding(record()), id, f"i{id}", None) for id in "xy")
    control = control_of(record(), first, second)
    assert (control.stop_head, control.compactable) == (first, False)
    done = stops.complete(deciding(record(), first), "x", "ok")
    assert done == first.changed(status="complete", outcome="ok", completed_at=AT)
    assert (control_of(done, control=control).stop_head, control.compactable) == (second, True)
    assert (control.replayed_stop("ix"), control.replayed_stop("iz")) == (done, None)
    assert control_of(record(), done).stop_head is None


def test_only_a_pending_stop_made_after_the_end_stops_ingress():
    def request(before, scope):
        return stops.request(deciding(before), "x", "i", scope)

    assert stops.stops_ingress(request(working(), None))
    assert not stops.stops_ingress(request(working(), StopScope.TURN))
    assert not stops.stops_ingress(request(record(), StopScope.SESSION))
    assert not stops.stops_ingress(
        stops.complete(deciding(working(), request(working(), None)), "x", None)
    )


def test_a_snapshot_has_each_subjects_last_state_and_may_be_taken_in_again():
    owned = {"startIdempotencyId": "a", "ingressSource": {"idempotencyId": "b"}}
    first, other = record(state=owned), ForeignRecord(b"{}")
    stop = stops.request(deciding(record()), "x", "i", None)
    control = control_of(first, *queue("message"), other, stop)
    assert not control.compactable
    assert control_of(PROCESSING, control=control).compactable
    assert control_of(first, control=control).foreign == [other]
    assert control.new_keys == [
        Key("start", "a"),
        Key("source", "b"),
        Key("command", "c1"),
        Key("stop", "x"),
    ]
    snapshot = control.snapshot()
    assert [change.subject for change in snapshot] == [first, PROCESSING, stop, other]
    assert control_of(*snapshot, control=control).snapshot() == snapshot
    assert control_of(other, snapshot[0]).foreign == [other]
    assert control.version == 10
    assert control_of(first, first).compactable


def test_a_journal_needs_a_record_of_its_own_session():
    with says("session s does not exist", NotFoundError):
        _ = Control("s").record
    with says("the journal of s is that of 't'", CorruptionError):
        control_of(record().changed(id="t"))


@pytest.mark.parametrize(
    "key", ["boxes", "events", "context", "sessionStatus", "transcript", "chatendText"]
)
def test_a_presentation_snapshot_is_refused_on_the_way_in_and_dropped_on_the_way_out(key):
    for state, kept in [
        ({key: 1, "a": 1}, {"a": 1}),
        ({"historyIngress": {key: 1, "a": 1}, "b": 2}, {"historyIngress": {"a": 1}, "b": 2}),
    ]:
        message = f"state must not hold {key!r}: it is rebuilt from the log on every read"
        with says(message, InvalidInputError):
            checkpoints.next_state({}, state)
        control = control_of(record(state=state))
        assert (control.record.state, control.compactable) == (kept, True)


def test_a_bad_state_is_named():
    with says("state must be a mapping, not list", InvalidInputError):
        checkpoints.next_state({}, [])
    with says("state['a'] is nan, which JSON cannot hold", InvalidInputError):
        checkpoints.next_state({}, {"a": float("nan")})


def test_the_first_state_holds_what_replay_needs():
    state = dict(checkpoints.first_state(METADATA, "chat", {"a": 1}, startIdempotencyId="i"))
    stored = {**state.pop("chatendMetadata"), "fromTheFuture": 1}
    assert record(state={"chatendMetadata": stored}).metadata == METADATA
    assert record(state={"chatendMetadata": {"kind": 1}}).metadata is None
    owned = {"sessionId": "s", "sessionType": "chat", "startedAt": "then"}
    assert state == {"a": 1, "startIdempotencyId": "i", **owned}
    for name in ("free-time", "history-ingress", "chat"):
        assert type_of(kind_of(name)) == name


def test_a_receipt_keeps_every_way_to_its_session():
    source, origin = {"idempotencyId": "b"}, {"sessionId": "r", "eventId": 1}
    owned = {"startIdempotencyId": "a", "ingressSource": source, "forkedFrom": origin}
    last = record(state={"sessionType": "chat", **owned})
    receipt = receipts.filled_in(CompletionReceipt(session_object_id="z"), last, NOW)
    assert receipt.to_dict() == {
        "transactionId": None,
        "sessionObjectId": "z",
        "sessionId": "s",
        "sessionType": "chat",
        "createdAt": "then",
        "committedAt": AT,
        "nodeIds": {},
        "objectIds": {},
        **owned,
    }
    keys = [("archive", "z"), ("session", "s"), ("start", "a"), ("source", "b")]
    assert receipts.keys_of(receipt) == keys
    state = {"sessionId": "s", "sessionType": "chat", "sessionObjectId": "z", "forkedFrom": origin}
    assert receipts.as_record(receipt) == SessionRecord(
        id="z",
        phase=Phase.COMPLETE,
        started_at="then",
        updated_at=AT,
        state={**state, "commitReceipt": receipt.to_dict()},
        version=1,
    )
    own = receipt.changed(session_type="x", created_at="y", committed_at="z")
    assert receipts.filled_in(own, last, NOW) == own


def test_a_bare_receipt_has_one_key_and_no_times():
    bare = CompletionReceipt(session_object_id="z")
    assert receipts.keys_of(bare) == [("archive", "z")]
    assert (receipts.as_record(bare).started_at, receipts.as_record(bare).updated_at) == ("", "")


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"session_object_id": " "}, "session_object_id must not be blank"),
        ({"node_ids": {"a": ""}}, "each ID in node_ids and object_ids must not be blank"),
        ({"object_ids": {"a": 1}}, "each ID in node_ids and object_ids must be text, not int"),
        ({"session_id": "t"}, "the receipt is for session 't'"),
    ],
)
def test_a_callers_receipt_must_be_well_formed(fields, message):
    good = CompletionReceipt(session_object_id="z", session_id="s")
    assert receipts.admit(good, "s") == receipts.admit(good.to_dict(), "s") == good
    with says(message, InvalidInputError):
        receipts.admit(good.changed(**fields), "s")


def test_a_callers_receipt_must_cover_all_that_is_deleted():
    receipt = CompletionReceipt(session_object_id="z", object_ids={"a": "1"})
    receipts.check_covers(receipt, "a")
    with says("the receipt's object_ids leaves out b, c, d, e, f"):
        receipts.check_covers(receipt, "abcdefg")


def test_a_retry_policy_is_checked():
    RetryPolicy(1, timedelta(0), 1), RetryPolicy(delay=timedelta(days=365))
    for name in ("max_attempts", "max_diagnostics"):
        with says(f"{name} must be an integer from 1 to 2**64-1", InvalidInputError):
            RetryPolicy(**{name: 0})
    for delay in (15, timedelta(seconds=-1), timedelta(days=366)):
        with says("delay must be a timedelta from zero to a year", InvalidInputError):
            RetryPolicy(delay=delay)


def test_a_bad_receipt_is_named():
    with says("receipt['node_ids']['a'] is nan, which JSON cannot hold", InvalidInputError):
        receipts.admit({"session_object_id": "z", "node_ids": {"a": float("nan")}}, "s")


def test_an_idempotency_id_that_is_not_text_is_no_key():
    odd = record(state={"startIdempotencyId": 1, "ingressSource": {"idempotencyId": 2}})
    receipt = receipts.filled_in(CompletionReceipt(session_object_id="z"), odd, NOW)
    assert receipt.start_idempotency_id is source_idempotency_id(receipt.ingress_source) is None


def test_a_journal_may_start_with_commands():
    control = control_of(PROCESSING, PROCESSING, record())
    assert (control.new_keys, control.compactable) == ([Key("command", "c1")], True)


def test_a_record_is_given_as_plain_json():
    assert type(record().to_dict()["phase"]) is str
