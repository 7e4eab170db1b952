"""Queues commands and stops, and hands them to workers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.repositories.controls import ControlRepository
from kcode_session_history.application.unit_of_work import WorkFactory
from kcode_session_history.domain.checks import require_filled, require_idempotency_id, validating
from kcode_session_history.domain.control import commands
from kcode_session_history.domain.control.records import CommandStatus, Created, SessionCommand
from kcode_session_history.domain.control.state import Change, Key
from kcode_session_history.domain.errors import NotFoundError, SessionHistoryError
from kcode_session_history.domain.json_values import freeze
from kcode_session_history.domain.times import instant


@dataclass(slots=True)
class CommandClaim:
    """A command that is being processed. Set `outcome` to what its client should be told."""

    command: SessionCommand
    outcome: Any = None


@dataclass(frozen=True)
class CommandService:
    """Each session's ordered queue of commands."""

    _backend: Backend
    _controls: ControlRepository
    _work: WorkFactory

    @validating
    def enqueue_command(
        self, id: str, *, idempotency_id: str, kind: str, payload: object = None
    ) -> Created[SessionCommand]:
        """Queue a command for an active session, once for each idempotency ID."""
        require_idempotency_id(idempotency_id)
        require_filled(kind, "kind")
        payload = freeze({} if payload is None else payload, "payload")
        with self._work(id, "enqueue_command") as work:
            if known := work.control.replayed_command(idempotency_id):
                return Created(known, created=False)
            now, command_id = work.now, self._backend.new_id()
            command = commands.enqueue(work.control, now, command_id, idempotency_id, kind, payload)
            work.commit(Change("enqueue_command", command))
        return Created(command, created=True)

    def get_command(self, command_id: str) -> SessionCommand:
        """Get a command of a session in progress, to see its outcome or its cancellation."""
        with self._controls.read_by(Key("command", command_id)) as control:
            return control.commands[command_id]

    def command_heads(self) -> list[SessionCommand]:
        """List each session's earliest unfinished command, oldest first. Idle, it costs little."""
        heads = self._controls.catalog().command_heads()
        heads = [head for head in heads if head.conversation_id not in self._controls.damaged]
        return sorted(heads, key=lambda head: (instant(head.created_at), head.id))

    def claimable_commands(self) -> list[SessionCommand]:
        """List the heads that nobody alive has claimed."""
        holder = self._backend.holder
        return [head for head in self.command_heads() if not holder(head.claimed_by).alive]

    def claim_command(self, command_id: str) -> SessionCommand:
        """Claim a head that is pending, or whose claimer died. Of all who try, one succeeds."""
        with self._work.on(Key("command", command_id)) as work:
            command = work.control.commands[command_id]
            holder = self._backend.holder(command.claimed_by)
            command = commands.claim(
                work.control, command, work.now, holder, self._backend.claimant
            )
            work.commit(Change("claim_command", command))
        return command

    def release_command(self, command_id: str) -> SessionCommand:
        """Give a claim back, so that the command is pending again."""
        with self._work.on(Key("command", command_id)) as work:
            command = work.control.commands[command_id]
            command = commands.release(command, self._backend.holder(command.claimed_by))
            work.commit(Change("release_command", command))
        return command

    def complete_command(self, command_id: str, outcome: object = None) -> SessionCommand:
        """Record the outcome of a claimed command. A second call keeps the first outcome."""
        outcome = freeze(outcome, "outcome")
        with self._work.on(Key("command", command_id)) as work:
            command = work.control.commands[command_id]
            if command.status is not CommandStatus.COMPLETE:
                holder = self._backend.holder(command.claimed_by)
                command = commands.complete(command, work.now, holder, outcome)
                work.commit(Change("complete_command", command))
        return command

    @contextmanager
    def processing(self, command_id: str) -> Iterator[CommandClaim]:
        """Claim a command for a block: complete it at the end, or give it back on an exception."""
        claim = CommandClaim(self.claim_command(command_id))
        try:
            yield claim
            # The block may have ended the session, and a worker may have completed it since.
            with suppress(NotFoundError):
                self.complete_command(command_id, claim.outcome)
        except BaseException:
            with suppress(SessionHistoryError):
                self.release_command(command_id)
            raise
