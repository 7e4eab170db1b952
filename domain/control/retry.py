"""How often, and how soon, failed ingress is tried again."""

from dataclasses import dataclass
from datetime import timedelta

from kcode_session_history.domain.checks import require_count
from kcode_session_history.domain.errors import InvalidInputError


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """The budget of failures (and, apart, of crashes), the wait, and the diagnostics kept."""

    max_attempts: int = 5
    delay: timedelta = timedelta(seconds=15)
    max_diagnostics: int = 5

    def __post_init__(self) -> None:
        require_count(self.max_attempts, "max_attempts", 1)
        require_count(self.max_diagnostics, "max_diagnostics", 1)
        if not isinstance(self.delay, timedelta) or not 0 <= self.delay.days <= 365:
            raise InvalidInputError("delay must be a timedelta from zero to a year")
