"""Decide: what a stop request does. It never changes the lifecycle."""

from datetime import datetime
from typing import Any

from kcode_session_history.domain.chatend.metadata import SessionKind
from kcode_session_history.domain.control.records import (
    Phase,
    SessionCommand,
    SessionRecord,
    StopRequest,
    StopScope,
    StopStatus,
)
from kcode_session_history.domain.control.state import Control
from kcode_session_history.domain.times import format_exact_time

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
    control: Control, now: datetime, stop_id: str, idempotency_id: str, scope: StopScope | None
) -> tuple[StopRequest, SessionCommand | None]:
    """Give the new stop, and the command that it cancels, if any."""
    stop = StopRequest(
        id=stop_id,
        session_id=control.session_id,
        scope=default_scope(control.record) if scope is None else scope,
        requested_at=format_exact_time(now),
        idempotency_id=idempotency_id,
        after_source_ended=control.record.phase is not Phase.ACTIVE,
    )
    if stop.scope is StopScope.TURN:
        for command in control.unfinished_commands():
            if command.kind in _TURN_COMMANDS:
                return stop.changed(command_id=command.id), command.changed(cancel_requested=True)
    return stop, None


def complete(stop: StopRequest, now: datetime, outcome: Any) -> StopRequest:
    """Record that a stop has been acted on."""
    return stop.changed(
        status=StopStatus.COMPLETE, outcome=outcome, completed_at=format_exact_time(now)
    )


def stops_ingress(stop: StopRequest) -> bool:
    """Tell a stop that is meant for ingress from one that the conversation left behind."""
    return (
        stop.status is StopStatus.PENDING
        and stop.after_source_ended
        and stop.scope is not StopScope.TURN
    )
