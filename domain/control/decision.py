"""One decision on a session's control state: the facts that it reads and the changes it makes."""

from datetime import datetime
from typing import Protocol, TypeVar

from kcode_session_history.domain.chatend.metadata import SessionKind
from kcode_session_history.domain.control.claims import Claim, Holder
from kcode_session_history.domain.control.policy import Rules
from kcode_session_history.domain.control.records import (
    CommandStatus,
    Phase,
    SessionCommand,
    SessionRecord,
)
from kcode_session_history.domain.control.state import Control, ControlChange, Subject
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import LifecycleMachine, next_state, reason
from kcode_session_history.domain.times import format_exact_time, instant, wait_is_over

S = TypeVar("S", bound=Subject)


class Surroundings(Protocol):
    """What a decision may ask about the world outside the journal."""

    @property
    def rules(self) -> Rules:
        """The history's settings."""

    def claimant(self) -> str:
        """Return the name that this history puts on its claims."""

    def claimant_status(self, claimant: str) -> Holder:
        """Tell whether a claimant is us, another that lives, or dead."""

    def last_activity(self, session_id: str) -> int | None:
        """Return the instant at which the holder of a claim last wrote to a session."""

    def is_sealed(self, session_id: str) -> bool:
        """Tell whether a session's log is sealed."""

    def log_length(self, session_id: str) -> int | None:
        """Count the events of a session's log, unless it is damaged."""


class GuardError(ConflictError):
    """A user's guard has refused a trigger."""


def holder_of(
    subject: SessionRecord | SessionCommand | None, world: Surroundings, now: datetime
) -> Holder:
    """Tell who holds the claim on a record or a command. One that has timed out is `DEAD`."""
    claim = Claim.on(subject)
    if claim is None:
        return Holder.NOBODY
    holder, rules = world.claimant_status(claim.claimant), world.rules
    if rules.claim_timeout is None or not holder.alive:
        return holder
    # Archiving writes nothing to the session, so it goes on unless somebody else takes over.
    if holder is Holder.US and isinstance(subject, SessionRecord) and subject.completing:
        return holder
    if rules.keeps_alive(instant(claim.since), instant(now)):
        return holder
    activity = world.last_activity(claim.session_id)
    return holder if activity and rules.keeps_alive(activity, instant(now)) else Holder.DEAD


def refusal(session_id: str, phase: str, call: str, why: str = "") -> ConflictError:
    """Word the error of a call that a session's state does not allow."""
    because = f": {why}" if why else ""
    return ConflictError(f"cannot {call} for session {session_id} in phase {phase}{because}")


class Decision:
    """A session's control state as one history sees it, with the changes decided so far.

    The functions of `lifecycle`, `commands` and `stops` add to it. It never changes the `Control`
    that it starts from. Its boolean properties are the facts that the machines read.
    """

    def __init__(
        self, stored: Control, now: datetime, world: Surroundings, claim: Claim | None = None
    ) -> None:
        self.stored = stored
        self.now = now
        self.world = world
        self.record = stored.record
        self.changes: list[ControlChange] = []
        self.claim = claim
        """The claim that this history made on the session and has not ended itself."""
        self.in_anothers_block = False
        """Whether another thread or task of this history is working under that claim."""
        self.shows_activity = False
        """Whether the changes count as a write by the holder of that claim."""
        self._commands: dict[str, SessionCommand] = {}
        self._holders: dict[Claim | None, Holder] = {None: Holder.NOBODY}

    @property
    def time(self) -> str:
        """The time of the decision, as it is stored."""
        return format_exact_time(self.now)

    def add(self, name: str, subject: S) -> S:
        """Add a change: the name of what happened, and the record that results."""
        self.changes.append(ControlChange(name, subject))
        if isinstance(subject, SessionRecord):
            self.record = subject
        elif isinstance(subject, SessionCommand):
            self._commands[subject.id] = subject
        return subject

    def allows(self, trigger: str, **facts: bool) -> bool:
        """Tell whether the lifecycle machine and the user's guard both allow a trigger."""
        phase = next_state(LifecycleMachine, self.record.phase, trigger, self, **facts)
        return phase is not None and self.world.rules.allows(trigger, self.record)

    def next_phase(self, trigger: str, call: str | None = None, **facts: bool) -> Phase:
        """Ask the lifecycle machine where a trigger leads. `call` names it in a refusal."""
        phase = next_state(LifecycleMachine, self.record.phase, trigger, self, **facts)
        if phase is None:
            why = reason(LifecycleMachine, self.record.phase, trigger, self, **facts)
            raise self.refusal(call or trigger, why)
        return Phase(phase)

    def take(self, trigger: str, call: str | None = None, **facts: bool) -> Phase:
        """Do what `next_phase` does, and then ask the user's guard."""
        phase = self.next_phase(trigger, call, **facts)
        self.ask_guard(trigger, call)
        return phase

    def ask_guard(self, trigger: str, call: str | None = None) -> None:
        """Raise if the user's guard refuses a trigger."""
        if not self.world.rules.allows(trigger, self.record):
            error = self.refusal(call or trigger, f"the guard of {trigger} refused")
            raise GuardError(*error.args)

    def refusal(self, call: str, why: str) -> ConflictError:
        """Word a refusal. It names the stored phase, because a refusal stores nothing."""
        return refusal(self.record.id, self.stored.record.phase, call, why)

    def command(self, command_id: str) -> SessionCommand:
        """Return a command as the changes so far leave it."""
        return self._commands.get(command_id) or self.stored.commands[command_id]

    def unfinished_commands(self) -> list[SessionCommand]:
        """List the commands that have no outcome yet, in sequence."""
        commands = (self.command(it.id) for it in self.stored.unfinished_commands())
        return [it for it in commands if it.status is not CommandStatus.COMPLETE]

    @property
    def head(self) -> SessionCommand | None:
        """The earliest unfinished command."""
        if self._commands:
            return next(iter(self.unfinished_commands()), None)
        return self.stored.command_head

    def holder(self, subject: SessionRecord | SessionCommand | None) -> Holder:
        """Tell who holds a claim. The answer stays the same for the whole decision."""
        if (claim := Claim.on(subject)) not in self._holders:
            holder = holder_of(subject, self.world, self.now)
            # After a timeout, the caller's work may have gone to another thread of its history.
            is_newer = holder is Holder.US and self.claim not in (None, claim)
            self._holders[claim] = Holder.ANOTHER if is_newer else holder
        return self._holders[claim]

    def names(self, claim: Claim) -> bool:
        """Tell whether a claim is on the record or on the head, whether or not it is still held."""
        return claim in (Claim.on(self.record), Claim.on(self.head))

    def hold(self, subject: SessionRecord | SessionCommand) -> None:
        """Note that this history has just claimed a record or a command."""
        self.claim = Claim.on(subject)
        self._holders[self.claim] = Holder.US

    def forget_finished_claim(self) -> None:
        """Stop counting a claim as lost, if the work that it was for needs no worker any more."""
        if self.claim is None:
            return
        if self.claim.command_id is None:
            waiting = self.record.phase in (Phase.INGRESS_PENDING, Phase.INGRESS_IN_PROGRESS)
        else:
            waiting = (head := self.head) is not None and head.id == self.claim.command_id
        if not waiting:
            self.claim = None

    @property
    def holds_ingress(self) -> bool:
        """Whether this history holds the session's ingress."""
        return self.holder(self.record) is Holder.US

    @property
    def other_ingress(self) -> bool:
        """Whether another history holds it."""
        return self.holder(self.record) is Holder.ANOTHER

    @property
    def holds_turn(self) -> bool:
        """Whether this history is processing one of the session's commands."""
        return self.holder(self.head) is Holder.US

    @property
    def other_turn(self) -> bool:
        """Whether another history is, or another thread's block."""
        return self.holder(self.head) is Holder.ANOTHER or (
            self.holds_turn and self.in_anothers_block
        )

    @property
    def turn_running(self) -> bool:
        """Whether anybody is."""
        return self.holder(self.head).alive

    @property
    def claim_lost(self) -> bool:
        """Whether this history made a claim that has since died, timed out or been taken over."""
        return self.claim is not None and not (self.holds_ingress or self.holds_turn)

    @property
    def idle(self) -> bool:
        """Whether every command has its outcome."""
        return self.head is None

    @property
    def due(self) -> bool:
        """Whether the wait after the last failed ingress is over."""
        return wait_is_over(self.record.updated_at, self.record.ingress_next_attempt_at, self.now)

    @property
    def autonomous(self) -> bool:
        """Whether the session may complete without ingress."""
        return SessionKind.SELF_TIME in self.record.kinds or self.record.session_type == "wakeup"

    @property
    def sealed(self) -> bool:
        """Whether the log is sealed."""
        return self.world.is_sealed(self.record.id)

    @property
    def completing(self) -> bool:
        """Whether completion has begun."""
        return self.record.completing

    @property
    def takes_turns(self) -> bool:
        """Whether a command may still start."""
        return self.record.phase is Phase.ACTIVE and not self.completing
