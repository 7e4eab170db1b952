"""Decide: what each lifecycle trigger does to a session's record."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.checks import require_count
from kcode_session_history.domain.control import checkpoints
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import IngressFailure, Phase, SessionRecord
from kcode_session_history.domain.control.retry import RetryPolicy
from kcode_session_history.domain.control.state import Control
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.json_values import FrozenList
from kcode_session_history.domain.machines import LifecycleMachine, advance
from kcode_session_history.domain.times import format_exact_time, instant

MAX_DIAGNOSTIC_LENGTH = 1000
NEVER_RETRYABLE = "input_too_large"

_UNMET = {
    "autonomous": "it is not autonomous, so it must go through ingress",
    "due": "its next attempt is not due",
    "lane_free": "the writer lane is taken",
}


def refusal(session_id: str, phase: str, trigger: str, reason: str = "") -> ConflictError:
    """Word the error of an illegal trigger."""
    because = f": {reason}" if reason else ""
    return ConflictError(f"cannot {trigger} for session {session_id} in phase {phase}{because}")


def next_phase(record: SessionRecord, trigger: str, **facts: bool) -> Phase:
    """Ask the machine where a trigger leads, and refuse it with the reason if nowhere."""
    phase = advance(LifecycleMachine, record.phase.value, trigger, **facts)
    if phase is not None:
        return Phase(phase)
    guarded = advance(LifecycleMachine, record.phase.value, trigger, **dict.fromkeys(facts, True))
    unmet = [_UNMET[fact] for fact, holds in facts.items() if guarded and not holds]
    raise refusal(record.id, record.phase, trigger, " and ".join(unmet))


def check_version(record: SessionRecord, expected_version: int | None) -> None:
    """Refuse a caller who has not seen the latest record."""
    if expected_version is None:
        return
    if require_count(expected_version, "expected_version") != record.version:
        raise ConflictError(
            f"session {record.id} is at version {record.version}, not {expected_version}"
        )


def check_idle(control: Control) -> None:
    """Refuse to finish an active session while a client waits for one of its commands."""
    if head := control.command_head:
        reason = f"command {head.id} is {head.status}"
        raise refusal(control.session_id, control.record.phase, "finish", reason)


def is_due(record: SessionRecord, now: datetime) -> bool:
    """Tell whether the wait after the last failure is over."""
    return instant(record.ingress_next_attempt_at) <= instant(now)


def check_due(record: SessionRecord, now: datetime, action: str) -> None:
    """Refuse a session that could not start its ingress even with the lane free."""
    due = is_due(record, now)
    if not advance(LifecycleMachine, record.phase.value, "start_ingress", due=due, lane_free=True):
        raise refusal(record.id, record.phase, action, "" if due else _UNMET["due"])


def is_autonomous(record: SessionRecord) -> bool:
    """Tell whether a session may complete without ingress."""
    return SessionKind.SELF_TIME in record.kinds or record.session_type == "wakeup"


def begin(
    trigger: str, metadata: SessionMetadata, state: Mapping[str, Any], now: datetime
) -> SessionRecord:
    """Give a session its first record, by `start` or `enqueue_ingress`."""
    record = SessionRecord(
        id=metadata.session_id,
        phase=Phase(advance(LifecycleMachine, "new", trigger) or trigger),
        started_at=metadata.created_at,
        updated_at=format_exact_time(now),
        state={},
        version=1,
    )
    return record.changed(state=state)


def checkpoint(
    record: SessionRecord,
    now: datetime,
    holder: Holder,
    state: Mapping[str, Any],
    user_activity: bool,
) -> SessionRecord:
    """Replace the caller's state."""
    holder.require_ours(f"checkpoint session {record.id}")
    heard_at = format_exact_time(now) if user_activity else record.last_user_message_at
    state = checkpoints.next_state(record.state, state)
    return _next(record, now, state=state, last_user_message_at=heard_at)


def request_ingress(
    record: SessionRecord, now: datetime, state: Mapping[str, Any] | None = None
) -> SessionRecord:
    """End the source session."""
    phase = next_phase(record, "request_ingress")
    return _next(
        record, now, phase=phase, state=_state(record, state), ended_at=format_exact_time(now)
    )


def start_ingress(
    record: SessionRecord,
    now: datetime,
    claimant: Callable[[], str],
    *,
    lane_free: bool,
    provenance_id: str | None = None,
) -> SessionRecord:
    """Take the writer lane. The claimant is only asked for if that is legal."""
    return _next(
        record,
        now,
        phase=next_phase(record, "start_ingress", due=is_due(record, now), lane_free=lane_free),
        claimed_by=claimant(),
        provenance_id=record.provenance_id if provenance_id is None else provenance_id,
        ingress_next_attempt_at=None,
    )


def fail_ingress(
    record: SessionRecord,
    now: datetime,
    holder: Holder,
    failure: IngressFailure,
    retryable: bool,
    policy: RetryPolicy,
) -> SessionRecord:
    """Count a failed attempt, and free the lane."""
    budget_left = record.ingress_failure_count + 1 < policy.max_attempts
    may_retry = budget_left and bool(retryable) and failure.code != NEVER_RETRYABLE
    phase = next_phase(record, "fail_ingress", may_retry=may_retry)
    holder.require_ours(f"fail_ingress for session {record.id}")
    due = format_exact_time(now + policy.delay) if phase is Phase.INGRESS_PENDING else None
    freed = _next(
        record,
        now,
        phase=phase,
        claimed_by=None,
        ingress_interruptions=0,
        ingress_next_attempt_at=due,
    )
    return _with_failure(freed, failure, policy)


def release_ingress(record: SessionRecord, now: datetime, holder: Holder) -> SessionRecord:
    """Give the lane back. That is not a failure."""
    phase = next_phase(record, "release_ingress", may_requeue=True)
    holder.require_ours(f"release_ingress for session {record.id}")
    return _next(record, now, phase=phase, claimed_by=None, ingress_interruptions=0)


def requeue_interrupted(record: SessionRecord, now: datetime, policy: RetryPolicy) -> SessionRecord:
    """Free the lane of a dead claimer. Work that keeps killing its claimers is parked."""
    deaths = record.ingress_interruptions + 1
    phase = next_phase(record, "release_ingress", may_requeue=deaths < policy.max_attempts)
    freed = _next(
        record,
        now,
        phase=phase,
        claimed_by=None,
        ingress_interruptions=deaths,
        ingress_next_attempt_at=None,
    )
    if phase is Phase.INGRESS_PENDING:
        return freed
    message = f"{deaths} workers in a row died while they held this session"
    failure = IngressFailure(stage="recovery", code="interrupted", message=message)
    return _with_failure(freed, failure, policy)


def retry_ingress(
    record: SessionRecord, now: datetime, state: Mapping[str, Any] | None = None
) -> SessionRecord:
    """Grant a fresh budget of attempts."""
    return _next(
        record,
        now,
        phase=next_phase(record, "retry_ingress"),
        state=_state(record, state),
        ingress_failure_count=0,
        ingress_interruptions=0,
        ingress_next_attempt_at=None,
    )


def complete(record: SessionRecord, now: datetime, holder: Holder) -> SessionRecord:
    """Give the last record. It goes to the archive: the receipt is what completes a session."""
    phase = next_phase(record, "complete", autonomous=is_autonomous(record))
    holder.require_ours(f"complete session {record.id}")
    ended_at = record.ended_at or format_exact_time(now)
    return _next(record, now, phase=phase, claimed_by=None, completing=False, ended_at=ended_at)


def _next(record: SessionRecord, now: datetime, **fields: Any) -> SessionRecord:
    return record.changed(version=record.version + 1, updated_at=format_exact_time(now), **fields)


def _state(record: SessionRecord, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return record.state if given is None else checkpoints.next_state(record.state, given)


def _with_failure(
    record: SessionRecord, failure: IngressFailure, policy: RetryPolicy
) -> SessionRecord:
    attempt = record.ingress_failure_count + 1
    latest = failure.changed(
        attempt=attempt,
        at=record.updated_at,
        stage=failure.stage[:MAX_DIAGNOSTIC_LENGTH],
        code=failure.code and failure.code[:MAX_DIAGNOSTIC_LENGTH],
        message=failure.message[:MAX_DIAGNOSTIC_LENGTH],
    )
    kept = [*record.ingress_failures, latest][-policy.max_diagnostics :]
    return record.changed(ingress_failure_count=attempt, ingress_failures=FrozenList(kept))
