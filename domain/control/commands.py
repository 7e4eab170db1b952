"""Decide: how commands are queued, claimed, retried and completed."""

from typing import Any

from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.decision import Decision
from kcode_session_history.domain.control.records import (
    MAX_DIAGNOSTIC_LENGTH,
    SESSION_ENDED,
    CommandStatus,
    SessionCommand,
    error_outcome,
)
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import CommandMachine, next_state, reason
from kcode_session_history.domain.times import format_exact_time

_DIED = "its worker died, or wrote nothing for longer than the claim_timeout"


def enqueue(
    decision: Decision, command_id: str, idempotency_id: str, kind: str, payload: Any
) -> SessionCommand:
    """Put a command last in its session's queue."""
    decision.take("accept_input", "enqueue_command")
    command = SessionCommand(
        id=command_id,
        conversation_id=decision.record.id,
        sequence=decision.stored.last_sequence + 1,
        kind=kind,
        payload=payload,
        status=CommandStatus.PENDING,
        created_at=decision.time,
        idempotency_id=idempotency_id,
    )
    return decision.add("enqueue_command", command)


def may_claim(decision: Decision, command: SessionCommand) -> bool:
    """Tell whether `claim` would succeed."""
    return _CommandFacts(decision, command).can("claim")


def claim(decision: Decision, command_id: str) -> SessionCommand:
    """Begin an attempt on the head of the queue, or take it over from a dead worker."""
    command = decision.command(command_id)
    claimed = command.changed(
        status=_CommandFacts(decision, command).next_status("claim"),
        claimed_by=decision.world.claimant(),
        processing_started_at=decision.time,
        attempts=command.attempts + 1,
        last_error=_DIED if command.status is CommandStatus.PROCESSING else command.last_error,
        failed_at=None,
        next_attempt_at=None,
    )
    decision.hold(claimed)
    return decision.add("claim_command", claimed)


def release(decision: Decision, command_id: str) -> SessionCommand:
    """Give a claim back. The attempt is not counted."""
    command = decision.command(command_id)
    _CommandFacts(decision, command).next_status("release")
    return _requeue(decision, "release_command", command.changed(attempts=command.attempts - 1))


def fail(decision: Decision, command_id: str, error: str) -> SessionCommand:
    """End an attempt that failed. The command is retried, or after its last attempt given up."""
    command = decision.command(command_id).changed(last_error=error[:MAX_DIAGNOSTIC_LENGTH])
    if _CommandFacts(decision, command).next_status("fail") is CommandStatus.COMPLETE:
        decision.claim = None
        return _give_up(decision, command)
    if command.attempts > 1:  # The first retry is due at once.
        due = format_exact_time(decision.now + decision.world.rules.retry.delay)
        command = command.changed(failed_at=decision.time, next_attempt_at=due)
    return _requeue(decision, "fail_command", command)


def complete(decision: Decision, command_id: str, outcome: Any) -> SessionCommand:
    """Record the outcome of a claimed command. A second call keeps the first outcome."""
    command = decision.command(command_id)
    lost = decision.claim is not None and decision.claim.command_id == command_id
    # A worker whose command was finished for it must hear that its own outcome is not kept.
    if command.status is CommandStatus.COMPLETE and not lost:
        return command
    _CommandFacts(decision, command).next_status("complete")
    decision.claim = None
    return _finish(decision, "complete_command", command, outcome)


def settle(decision: Decision) -> None:
    """Give an outcome to each command that can never run again."""
    # While a session takes turns, only its head can be past hope.
    for command in filter(
        None, [decision.head] if decision.takes_turns else decision.unfinished_commands()
    ):
        facts = _CommandFacts(decision, command)
        if command.status is CommandStatus.PROCESSING:
            command = command.changed(last_error=_DIED)
        if facts.can("exhaust"):
            _give_up(decision, command)
        elif facts.can("end_with_session"):
            _finish(decision, "end_command", command, SESSION_ENDED)


class _CommandFacts:
    """One command with the facts that its machine reads."""

    def __init__(self, decision: Decision, command: SessionCommand) -> None:
        self._decision, self._command = decision, command

    def can(self, trigger: str) -> bool:
        return next_state(CommandMachine, self._command.status, trigger, self) is not None

    def next_status(self, trigger: str) -> CommandStatus:
        command = self._command
        if status := next_state(CommandMachine, command.status, trigger, self):
            return CommandStatus(status)
        why = reason(CommandMachine, command.status, trigger, self) or f"it is {command.status}"
        raise ConflictError(f"cannot {trigger} command {command.id}: {why}")

    @property
    def takes_turns(self) -> bool:
        return self._decision.takes_turns

    @property
    def is_head(self) -> bool:
        return (head := self._decision.head) is not None and head.id == self._command.id

    @property
    def due(self) -> bool:
        return self._command.is_due(self._decision.now)

    @property
    def ours(self) -> bool:
        return self._decision.holder(self._command) is Holder.US

    @property
    def abandoned(self) -> bool:
        return not self._decision.holder(self._command).alive

    @property
    def may_retry(self) -> bool:
        return self._command.attempts < self._decision.world.rules.retry.max_attempts


def _requeue(decision: Decision, name: str, command: SessionCommand) -> SessionCommand:
    decision.claim = None
    pending = CommandStatus.PENDING
    decision.add(name, command.changed(status=pending, claimed_by=None, processing_started_at=None))
    settle(decision)
    return decision.command(command.id)


def _give_up(decision: Decision, command: SessionCommand) -> SessionCommand:
    message = f"gave up after {command.attempts} attempt(s); the last error: {command.last_error}"
    return _finish(
        decision, "exhaust_command", command, error_outcome("attempts_exhausted", message)
    )


def _finish(decision: Decision, name: str, command: SessionCommand, outcome: Any) -> SessionCommand:
    finished = command.changed(
        status=CommandStatus.COMPLETE,
        outcome=outcome,
        completed_at=decision.time,
        claimed_by=None,
        failed_at=None,
        next_attempt_at=None,
    )
    return decision.add(name, finished)
