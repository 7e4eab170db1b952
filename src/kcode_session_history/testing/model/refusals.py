"""How the model says that a call must fail."""

from kcode_session_history.domain.errors import ConflictError, SessionHistoryError


class RefusedError(Exception):
    """The call must raise one of `errors`, or by default a `ConflictError`."""

    def __init__(self, reason: str, *errors: type[SessionHistoryError]) -> None:
        super().__init__(reason)
        self.errors = errors or (ConflictError,)


def need(condition: object, otherwise: str, *errors: type[SessionHistoryError]) -> None:
    """Refuse the call unless a condition holds."""
    if not condition:
        raise RefusedError(otherwise, *errors)
