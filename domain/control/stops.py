"""Decide: what a stop request does. It never changes the lifecycle."""

from typing import Any, cast

from kcode_session_history.domain.chatend.metadata import SessionKind
from kcode_session_history.domain.control.decision import Decision
from kcode_session_history.domain.control.records import (
    SESSION_ENDED,
    Phase,
    SessionRecord,
    StopRequest,
    StopScope,
    StopStatus,
)
from kcode_session_history.domain.machines import StopMachine, next_state

_INTERACTIVE = {SessionKind.CONVERSATION, SessionKind.TELEGRAM, SessionKind.TELEGRAM_GROUP}
_TURN_COMMANDS = ("message", "retry")


def default_scope(record: SessionRecord) -> StopScope:
    """Choose what a stop button should mean for this session."""
    if record.phase is Phase.ACTIVE:
        kinds = record.kinds
        if SessionKind.SELF_TIME in kinds:
            return StopScope.SELF_TIME_RUN
        if kinds <= _INTERACTIVE:
            return StopScope.TURN
    return StopScope.SESSION


def request(
    decision: Decision, stop_id: str, idempotency_id: str, scope: StopScope | str | None
) -> StopRequest:
    """Add a stop. A turn stop also cancels the earliest unfinished message."""
    record = decision.record
    stop = StopRequest(
        id=stop_id,
        session_id=record.id,
        scope=default_scope(record) if scope is None else cast(StopScope, scope),
        requested_at=decision.time,
        idempotency_id=idempotency_id,
        after_source_ended=record.phase is not Phase.ACTIVE,
    )
    turns = (it for it in decision.unfinished_commands() if it.kind in _TURN_COMMANDS)
    if stop.scope is not StopScope.TURN or (turn := next(turns, None)) is None:
        return decision.add("request_stop", stop)
    stop = decision.add("request_stop", stop.changed(command_id=turn.id))
    decision.add("cancel_command", turn.changed(cancel_requested=True))
    return stop


def complete(decision: Decision, stop_id: str, outcome: Any) -> StopRequest:
    """Record that a stop has been acted on. A second call keeps the first outcome."""
    return _finish(decision, "complete", "complete_stop", decision.stored.stops[stop_id], outcome)


def settle(decision: Decision) -> None:
    """Give an outcome to each stop that is still pending when its session completes."""
    for stop in decision.stored.stops.values():
        _finish(decision, "end_with_session", "end_stop", stop, SESSION_ENDED)


def stops_ingress(stop: StopRequest) -> bool:
    """Tell a stop that is meant for ingress from one that the conversation left behind."""
    return (
        stop.status is StopStatus.PENDING
        and stop.after_source_ended
        and stop.scope is not StopScope.TURN
    )


def _finish(
    decision: Decision, trigger: str, name: str, stop: StopRequest, outcome: Any
) -> StopRequest:
    if (status := next_state(StopMachine, stop.status, trigger)) is None:
        return stop
    finished = stop.changed(status=StopStatus(status), outcome=outcome, completed_at=decision.time)
    return decision.add(name, finished)
