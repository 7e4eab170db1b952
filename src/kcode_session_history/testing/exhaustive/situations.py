"""One state of the search: a session, its log, and the workers around it."""

from collections.abc import Hashable, Iterable
from datetime import datetime
from typing import NamedTuple

from kcode_session_history.domain.control.claims import Claim
from kcode_session_history.domain.control.policy import Rules
from kcode_session_history.domain.control.records import (
    CommandStatus,
    Phase,
    SessionCommand,
    SessionRecord,
    StopRequest,
    StopStatus,
)
from kcode_session_history.domain.control.state import ControlChange


class Actor(NamedTuple):
    """A worker or the client. A worker that dies comes back under a new `name`."""

    title: str
    name: str
    claim: Claim | None = None
    """The claim that it made and has not ended itself."""


class Situation(NamedTuple):
    """Where a session stands after some moves. This is what an invariant is given."""

    record: SessionRecord
    commands: tuple[SessionCommand, ...]
    stops: tuple[StopRequest, ...]
    workers: tuple[Actor, ...]
    now: datetime
    rules: Rules
    stage: str = "live"
    """The state of the log's machine."""
    call_open: bool = False
    """Whether the log has an unfinished tool call."""

    @property
    def phase(self) -> Phase:
        """The session's phase."""
        return self.record.phase

    @property
    def sealed(self) -> bool:
        """Whether the log has been ended."""
        return self.stage == "sealed"

    @property
    def unfinished(self) -> list[SessionCommand]:
        """The commands that have no outcome yet."""
        return [it for it in self.commands if it.status is not CommandStatus.COMPLETE]

    @property
    def turn_holder(self) -> Actor | None:
        """The worker that is processing a command, if it lives and has not timed out."""
        return next(filter(None, map(self.holder_of, self.unfinished)), None)

    @property
    def ingress_holder(self) -> Actor | None:
        """The worker that holds the ingress, if it lives and has not timed out."""
        return self.holder_of(self.record)

    def holder_of(self, subject: SessionRecord | SessionCommand) -> Actor | None:
        """Return the worker that holds the claim on a record or a command."""
        claim, timeout = Claim.on(subject), self.rules.claim_timeout
        if claim is None or claim.since is None or timeout is None:
            return None
        if self.now - datetime.fromisoformat(claim.since) >= timeout:
            return None
        return next((worker for worker in self.workers if worker.name == claim.claimant), None)

    def is_waiting(self, until: str | None) -> bool:
        """Tell whether a retry's time is still to come."""
        return until is not None and self.now < datetime.fromisoformat(until)

    def role_of(self, worker: Actor) -> Hashable:
        """Describe a worker. Two with the same role can make the same moves."""
        if worker.claim is None:
            return ""
        subjects: list[SessionRecord | SessionCommand] = [self.record, *self.unfinished]
        is_current = worker.claim in map(Claim.on, subjects)
        work = [None, *(it.id for it in self.unfinished)]
        place = work.index(worker.claim.command_id) if worker.claim.command_id in work else -1
        return f"{place} {is_current}"

    def key(self) -> Hashable:
        """Reduce the situation to what decisions depend on, so that the search is finite.

        Times become "due" and "timed out", workers lose their names, and finished commands and
        stops are left out.
        """
        record = self.record
        if record.phase is Phase.COMPLETE:
            return record.phase
        queue = (
            (it.status, it.attempts, self.is_waiting(it.next_attempt_at), bool(self.holder_of(it)))
            for it in self.unfinished
        )
        return (
            record.phase,
            (record.session_type, len(self.commands)) if record.phase is Phase.ACTIVE else None,
            (record.ingress_failure_count, record.ingress_interruptions),
            (record.completing, record.finishing, bool(self.ingress_holder)),
            self.is_waiting(record.ingress_next_attempt_at),
            tuple(queue),
            any(stop.status is StopStatus.PENDING for stop in self.stops),
            (self.stage, self.call_open),
            tuple(sorted(map(str, map(self.role_of, self.workers)))),
        )

    def changed_by(self, changes: Iterable[ControlChange]) -> "Situation":
        """Return the situation after a decision's changes."""
        record, commands = self.record, {it.id: it for it in self.commands}
        stops = {it.id: it for it in self.stops}
        for _, subject in changes:
            if isinstance(subject, SessionRecord):
                record = subject
            elif isinstance(subject, SessionCommand):
                commands[subject.id] = subject
            elif isinstance(subject, StopRequest):
                stops[subject.id] = subject
        return self._replace(
            record=record, commands=(*commands.values(),), stops=(*stops.values(),)
        )

    def replacing(self, old: Actor, new: Actor) -> "Situation":
        """Return the situation with one worker changed."""
        return self._replace(workers=tuple(new if it == old else it for it in self.workers))

    def without(self, worker: Actor) -> "Situation":
        """Return the situation after a worker has died and started again."""
        return self.replacing(worker, Actor(worker.title, f"{worker.name}'"))
