"""The rules that a user can set: retries, the timeout of a claim, and guards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import TypeAlias

from kcode_session_history.domain.checks import require_count, require_mapping
from kcode_session_history.domain.control.records import SessionRecord
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.times import is_far_ahead

Guard: TypeAlias = Callable[[SessionRecord], bool]
"""Is given a session's record before a trigger, and returns whether the trigger may go ahead."""

GUARDED_TRIGGERS = (
    "start",
    "enqueue_ingress",
    "accept_input",
    "checkpoint",
    "request_ingress",
    "start_ingress",
    "release_ingress",
    "fail_ingress",
    "retry_ingress",
    "complete",
)


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """How many attempts a command or an ingress gets, and how long a retry waits."""

    max_attempts: int = 5
    delay: timedelta = timedelta(seconds=15)
    max_diagnostics: int = 5

    def __post_init__(self) -> None:
        require_count(self.max_attempts, "max_attempts", 1)
        require_count(self.max_diagnostics, "max_diagnostics", 1)
        if not isinstance(self.delay, timedelta) or not 0 <= self.delay.days <= 365:
            raise InvalidInputError("delay must be a timedelta from zero to a year")


@dataclass(frozen=True, slots=True)
class Rules:
    """One history's settings, as the decisions read them."""

    retry: RetryPolicy = field(default_factory=RetryPolicy)
    ingress_lanes: int = 1
    claim_timeout: timedelta | None = None
    guards: Mapping[str, Guard] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.retry, RetryPolicy):
            raise InvalidInputError("retry_policy must be a RetryPolicy")
        require_count(self.ingress_lanes, "ingress_lanes", 1)
        timeout = self.claim_timeout
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise InvalidInputError("claim_timeout must be a positive timedelta, or None")
        for trigger, guard in require_mapping(self.guards, "guards").items():
            if trigger not in GUARDED_TRIGGERS:
                known = ", ".join(GUARDED_TRIGGERS)
                raise InvalidInputError(
                    f"guards has the trigger {trigger!r:.80}; use one of {known}"
                )
            if not callable(guard) or iscoroutinefunction(guard):
                raise InvalidInputError(f"the guard of {trigger} must be a plain function")

    def allows(self, trigger: str, record: SessionRecord) -> bool:
        """Ask the user's guard for a trigger, if there is one."""
        guard = self.guards.get(trigger)
        return guard is None or bool(guard(record))

    def keeps_alive(self, activity: int, now: int) -> bool:
        """Tell whether activity at one instant keeps a claim alive at another."""
        if self.claim_timeout is None:
            return True
        limit = self.claim_timeout // timedelta(microseconds=1)
        return now - activity < limit and not is_far_ahead(activity - limit, now)
