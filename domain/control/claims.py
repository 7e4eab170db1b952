"""Whose a claim is, seen from one open history."""

from enum import Enum, auto

from kcode_session_history.domain.errors import ConflictError


class Holder(Enum):
    """Who holds a claim."""

    NOBODY = auto()
    """No holder is recorded. The Rust implementation records none."""
    US = auto()
    ANOTHER = auto()
    DEAD = auto()

    @property
    def alive(self) -> bool:
        """Whether the claim still keeps others out."""
        return self in (Holder.US, Holder.ANOTHER)

    def require_ours(self, action: str) -> None:
        """Refuse to finish work that somebody else claimed."""
        if self is Holder.ANOTHER:
            raise ConflictError(f"cannot {action}: another worker holds the claim")
        if self is Holder.DEAD:
            raise ConflictError(f"cannot {action}: the claim was lost; claim it again first")
