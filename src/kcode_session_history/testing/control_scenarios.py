"""Given, when, then on the control aggregate (lifecycle, commands and stops), with no store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kcode_session_history.domain import times
from kcode_session_history.domain.chatend.metadata import SessionMetadata, kind_of
from kcode_session_history.domain.control import checkpoints, commands, lifecycle, stops
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import IngressFailure, SessionCommand, StopScope
from kcode_session_history.domain.control.retry import RetryPolicy
from kcode_session_history.domain.control.state import Change, Control, ControlEvent
from kcode_session_history.domain.defaults import DEFAULT_CONTEXT_TOKENS
from kcode_session_history.domain.errors import NotFoundError, SessionHistoryError
from kcode_session_history.testing.clock import FakeClock, RepeatableIds
from kcode_session_history.testing.differences import require_error, require_same


class Step:
    """A control event, by name. Its keywords are its call's; in `then` they are its record's."""

    def __init__(self, name: str, **keywords: Any) -> None:
        self.name = name
        self.keywords = keywords

    def __repr__(self) -> str:
        keywords = (f", {key}={value!r}" for key, value in self.keywords.items())
        return f"Step({self.name!r}{''.join(keywords)})"


def _as_step(step: Step | str) -> Step:
    return Step(step) if isinstance(step, str) else step


class Steps:
    """The calls on one control aggregate. `ours=False` makes one as a worker without the claim.

    Commands and stops are named by their number, from 1.
    """

    def __init__(self, policy: RetryPolicy) -> None:
        self.clock, self._ids, self._policy = FakeClock(), RepeatableIds(), policy
        self.control = Control(str(self._ids()))

    def take(self, step: Step) -> list[Change]:
        """Decide on a call, and evolve the aggregate by its events."""
        if step.name.startswith("_") or step.name == "take" or step.name not in vars(Steps):
            raise ValueError(f"there is no step named {step.name!r}")
        subjects = getattr(self, step.name)(**step.keywords)
        subjects = subjects if isinstance(subjects, list) else [subjects]
        changes = list(map(Change, (step.name, "cancel_command"), subjects))
        control, now = self.control, times.format_time(self.clock())
        control.evolve(
            ControlEvent(control.session_id, version, name, now, subject)
            for version, (name, subject) in enumerate(changes, control.version + 1)
        )
        return changes

    def wait(self, seconds: float = 15) -> object:
        """Let time pass. It is no event."""
        self.clock.advance(seconds)
        return []

    def start(self, session_type: str = "conversation") -> object:
        """Begin as an active session."""
        return self._begin("start", session_type)

    def enqueue_ingress(self, session_type: str = "audio") -> object:
        """Begin as a prepared source."""
        return self._begin("enqueue_ingress", session_type)

    def checkpoint(self, state: Any, user_activity: bool = False, ours: bool = True) -> object:
        """Save the caller's state."""
        return lifecycle.checkpoint(*self._claimed(ours), state, user_activity)

    def request_ingress(self, state: Any = None) -> object:
        """End the session."""
        return lifecycle.request_ingress(self.control.record, self.clock(), state)

    def start_ingress(self, lane_free: bool = True) -> object:
        """Claim the lane."""
        record = self.control.record
        return lifecycle.start_ingress(record, self.clock(), lambda: "us", lane_free=lane_free)

    def fail_ingress(self, retryable: bool = True, ours: bool = True, **failure: Any) -> object:
        """Fail an attempt. Other keywords are those of `IngressFailure`."""
        diagnostic = IngressFailure(**{"stage": "commit", **failure})
        return lifecycle.fail_ingress(*self._claimed(ours), diagnostic, retryable, self._policy)

    def release_ingress(self, ours: bool = True) -> object:
        """Give the lane back."""
        return lifecycle.release_ingress(*self._claimed(ours))

    def interrupted(self) -> object:
        """Find that the claimer has died."""
        return lifecycle.requeue_interrupted(self.control.record, self.clock(), self._policy)

    def retry_ingress(self, state: Any = None) -> object:
        """Retry by hand."""
        return lifecycle.retry_ingress(self.control.record, self.clock(), state)

    def complete(self, ours: bool = True) -> object:
        """Complete the session."""
        return lifecycle.complete(*self._claimed(ours))

    def enqueue_command(self, kind: str = "message", payload: Any = None) -> object:
        """Queue a command."""
        name = str(self._ids())
        return commands.enqueue(self.control, self.clock(), name, name, kind, payload or {})

    def claim_command(self, number: int = 1, abandoned: bool = False) -> object:
        """Claim a command. With `abandoned`, its last claimer is dead."""
        command, holder = self._command(number, True)
        holder = Holder.DEAD if abandoned else holder
        return commands.claim(self.control, command, self.clock(), holder, lambda: "us")

    def release_command(self, number: int = 1, ours: bool = True) -> object:
        """Give a command back."""
        return commands.release(*self._command(number, ours))

    def complete_command(self, number: int = 1, outcome: Any = None, ours: bool = True) -> object:
        """Record a command's outcome."""
        command, holder = self._command(number, ours)
        return commands.complete(command, self.clock(), holder, outcome)

    def request_stop(self, scope: str | None = None) -> object:
        """Ask for a stop. A `cancel_command` event may follow."""
        name, asked = str(self._ids()), StopScope(scope) if scope else None
        return list(filter(None, stops.request(self.control, self.clock(), name, name, asked)))

    def complete_stop(self, number: int = 1, outcome: Any = None) -> object:
        """Record a stop's outcome."""
        return stops.complete(_numbered(self.control.stops, number), self.clock(), outcome)

    def _begin(self, trigger: str, session_type: str) -> object:
        if self.control.exists:
            raise lifecycle.refusal(self.control.session_id, self.control.record.phase, trigger)
        kind, now = kind_of(session_type), times.format_time(self.clock())
        metadata = SessionMetadata(self.control.session_id, kind, now, DEFAULT_CONTEXT_TOKENS)
        state = checkpoints.first_state(metadata, session_type, {})
        return lifecycle.begin(trigger, metadata, state, self.clock())

    def _claimed(self, ours: bool) -> tuple[Any, Any, Holder]:
        record = self.control.record
        return record, self.clock(), _holder(record.claimed_by, ours)

    def _command(self, number: int, ours: bool) -> tuple[SessionCommand, Holder]:
        command = _numbered(self.control.commands, number)
        return command, _holder(command.claimed_by, ours)


def _holder(claimed_by: str | None, ours: bool) -> Holder:
    return Holder.NOBODY if claimed_by is None else Holder.US if ours else Holder.ANOTHER


def _numbered(items: dict[str, Any], number: int) -> Any:
    if not 1 <= number <= len(items):
        raise NotFoundError(f"there is no number {number} among {len(items)}")
    return list(items.values())[number - 1]


@dataclass(frozen=True)
class ControlOutcome:
    """What a call did: its events, each with a `name` and a `subject`, or its error."""

    events: Sequence[Change]
    error: SessionHistoryError | None = None

    def then(self, *expected: Step | str) -> "ControlOutcome":
        """Require these events. Of each record, only the fields that its step names count."""
        __tracebackhide__ = True
        if self.error:
            raise AssertionError(f"expected events, but got {self.error!r}") from self.error
        steps = list(map(_as_step, expected))
        named = [step.keywords for step in steps] + [{}] * len(self.events)
        actual = [
            {name: {field: getattr(subject, field) for field in fields}}
            for (name, subject), fields in zip(self.events, named, strict=False)
        ]
        require_same("the new events", actual, [{step.name: step.keywords} for step in steps])
        return self

    def then_raises(self, error: type[SessionHistoryError], match: str = "") -> "ControlOutcome":
        """Require an error whose message has `match` in it."""
        __tracebackhide__ = True
        require_error(self.error, error, match, [event.name for event in self.events])
        return self


@dataclass(frozen=True)
class GivenControl:
    """A session's past. Each `when` starts from it afresh."""

    past: Sequence[Step | str]
    policy: RetryPolicy

    def when(self, name: str, **keywords: Any) -> ControlOutcome:
        """Make a call."""
        steps = Steps(self.policy)
        for step in self.past:
            steps.take(_as_step(step))
        try:
            return ControlOutcome(steps.take(Step(name, **keywords)))
        except SessionHistoryError as error:
            return ControlOutcome([], error)


def given_control(*past: Step | str, retry_policy: RetryPolicy | None = None) -> GivenControl:
    """Begin a scenario: `given_control("start").when("request_ingress").then(Step(...))`."""
    return GivenControl(past, retry_policy or RetryPolicy())
