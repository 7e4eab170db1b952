"""Decide: how commands are queued, claimed and completed."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from kcode_session_history.domain.control import lifecycle
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import CommandStatus, SessionCommand
from kcode_session_history.domain.control.state import Control
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import CommandMachine, advance
from kcode_session_history.domain.times import format_exact_time


def enqueue(
    control: Control, now: datetime, command_id: str, idempotency_id: str, kind: str, payload: Any
) -> SessionCommand:
    """Put a command last in its session's queue."""
    _require_active(control, "enqueue_command")
    return SessionCommand(
        id=command_id,
        conversation_id=control.session_id,
        sequence=control.last_sequence + 1,
        kind=kind,
        payload=payload,
        status=CommandStatus.PENDING,
        created_at=format_exact_time(now),
        idempotency_id=idempotency_id,
    )


def claim(
    control: Control,
    command: SessionCommand,
    now: datetime,
    holder: Holder,
    claimant: Callable[[], str],
) -> SessionCommand:
    """Take the head of the queue, or take it over from a dead claimer."""
    head = control.command_head
    is_head = head is not None and head.id == command.id
    status = _next_status(command, "claim", is_head=is_head, abandoned=not holder.alive)
    return command.changed(
        status=status, claimed_by=claimant(), processing_started_at=format_exact_time(now)
    )


def release(command: SessionCommand, holder: Holder) -> SessionCommand:
    """Give a claim back."""
    status = _next_status(command, "release")
    holder.require_ours(f"release command {command.id}")
    return command.changed(status=status, claimed_by=None, processing_started_at=None)


def complete(
    command: SessionCommand, now: datetime, holder: Holder, outcome: Any
) -> SessionCommand:
    """Record the outcome of a claimed command."""
    status = _next_status(command, "complete")
    holder.require_ours(f"complete command {command.id}")
    return command.changed(
        status=status, claimed_by=None, outcome=outcome, completed_at=format_exact_time(now)
    )


def check_upload(control: Control) -> None:
    """Refuse an upload that could take an event ID from under a running turn."""
    _require_active(control, "stage_object")
    if head := control.command_head:
        raise ConflictError(f"cannot stage_object while command {head.id} is {head.status}")


def _require_active(control: Control, action: str) -> None:
    try:
        lifecycle.next_phase(control.record, "accept_input")
    except ConflictError:
        raise lifecycle.refusal(control.session_id, control.record.phase, action) from None


def _next_status(command: SessionCommand, trigger: str, **facts: bool) -> CommandStatus:
    status = advance(CommandMachine, command.status.value, trigger, **facts)
    if status is None:
        waiting = trigger == "claim" and command.status is CommandStatus.PENDING
        reason = "an earlier command is unfinished" if waiting else f"it is {command.status}"
        raise ConflictError(f"cannot {trigger} command {command.id}: {reason}")
    return CommandStatus(status)
