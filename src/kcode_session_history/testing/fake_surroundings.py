"""A stand-in for the store, for making decisions without one."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime

from kcode_session_history.domain.chatend.metadata import SessionMetadata, kind_of
from kcode_session_history.domain.control import checkpoints, lifecycle
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.policy import Rules
from kcode_session_history.domain.control.records import SessionRecord
from kcode_session_history.domain.control.state import Control, ControlChange, ControlEvent
from kcode_session_history.domain.defaults import DEFAULT_CONTEXT_TOKENS
from kcode_session_history.domain.times import format_time


@dataclass(frozen=True)
class FakeSurroundings:
    """The world as one worker sees it. Every claimant that is not in `alive` is dead."""

    rules: Rules
    name: str
    alive: Collection[str]
    sealed: bool = False

    def claimant(self) -> str:
        """Return the worker's name."""
        return self.name

    def claimant_status(self, claimant: str) -> Holder:
        """Return whether a claimant is this worker, another that lives, or dead."""
        if claimant not in self.alive:
            return Holder.DEAD
        return Holder.US if claimant == self.name else Holder.ANOTHER

    def last_activity(self, session_id: str) -> None:
        """Report no activity, so that a claim times out from the moment that it was made."""

    def is_sealed(self, session_id: str) -> bool:
        """Return whether the log is sealed."""
        return self.sealed

    def log_length(self, session_id: str) -> int:
        """Report an empty log."""
        return 0


def first_record(trigger: str, session_id: str, session_type: str, now: datetime) -> SessionRecord:
    """Make the record that `start` or `enqueue_ingress` would."""
    kind, time = kind_of(session_type), format_time(now)
    metadata = SessionMetadata(session_id, kind, time, DEFAULT_CONTEXT_TOKENS)
    return lifecycle.begin(
        trigger, metadata, checkpoints.first_state(metadata, session_type, {}), now
    )


def evolved(control: Control, changes: Iterable[ControlChange]) -> Control:
    """Apply changes as if they had been stored."""
    numbered = enumerate(changes, control.version + 1)
    return control.evolve(
        ControlEvent(control.session_id, at, name, "", it) for at, (name, it) in numbered
    )
