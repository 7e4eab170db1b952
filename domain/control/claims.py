"""Claims on a session's work, and who holds them."""

from enum import Enum, auto
from typing import NamedTuple, Self

from kcode_session_history.domain.control.records import SessionCommand, SessionRecord


class Holder(Enum):
    """Who holds a claim, as one open history sees it."""

    NOBODY = auto()
    """No holder is recorded. The Rust implementation records none."""
    US = auto()
    ANOTHER = auto()
    DEAD = auto()

    @property
    def alive(self) -> bool:
        """Whether the claim still keeps others out."""
        return self in (Holder.US, Holder.ANOTHER)


class Claim(NamedTuple):
    """One claim on a command or, with no `command_id`, on a session's ingress."""

    session_id: str
    command_id: str | None
    claimant: str
    since: str | None
    """When it was made. This tells it from a later claim by the same history."""

    @classmethod
    def on(cls, subject: SessionRecord | SessionCommand | None) -> Self | None:
        """Return the claim that a record or a command names, whether or not it is still held."""
        if subject is None or subject.claimed_by is None:
            return None
        if isinstance(subject, SessionRecord):
            return cls(subject.id, None, subject.claimed_by, subject.claimed_at)
        since = subject.processing_started_at
        return cls(subject.conversation_id, subject.id, subject.claimed_by, since)
