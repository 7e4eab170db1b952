"""The unit of work: a use case locks one session, decides, and stores the result in one write."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.own_claims import OwnClaims
from kcode_session_history.application.repositories.controls import (
    CompletedError,
    ControlRepository,
)
from kcode_session_history.domain.control import lifecycle
from kcode_session_history.domain.control.decision import Decision, refusal
from kcode_session_history.domain.control.records import Phase
from kcode_session_history.domain.control.state import Control, Key
from kcode_session_history.domain.errors import DAMAGE
from kcode_session_history.domain.times import instant


class UnitOfWork:
    """One locked session. Use cases add to `decision`, and nothing is stored until `commit`."""

    def __init__(
        self, backend: Backend, controls: ControlRepository, claims: OwnClaims, control: Control
    ) -> None:
        self._store, self._controls, self._claims = backend.store, controls, claims
        self._first_claim = claims.of_caller(control.session_id)
        self.decision = Decision(control, backend.now(), backend, self._first_claim)
        self.decision.in_anothers_block = claims.is_in_anothers_block(self._first_claim)

    def commit(self) -> Decision:
        """Store the decided changes in one write."""
        decision = self.decision
        session_id, claim = decision.record.id, decision.claim
        if (
            decision.shows_activity
            and claim
            and claim == self._first_claim
            and not decision.claim_lost
        ):
            self._store.logs.note_activity(session_id, instant(decision.now))
        if decision.changes:
            self._controls.save(decision.stored, *decision.changes)
        self._keep_claim()
        return decision

    def forgive(self) -> None:
        """Let this history write again after a lost claim, once somebody has done that work."""
        if (claim := self.decision.claim) and not self._claims.is_in_use(claim):
            self.decision.forget_finished_claim()
            self._keep_claim()

    def _keep_claim(self) -> None:
        session_id, put = self.decision.record.id, self._claims.put
        if self.decision.claim != self._first_claim:
            self._store.on_rollback(
                partial(put, session_id, self._claims.by_session.get(session_id))
            )
            put(session_id, self.decision.claim)


class WorkFactory:
    """Begins the units of work of one history."""

    def __init__(self, backend: Backend, controls: ControlRepository) -> None:
        self.claims = OwnClaims()
        self._backend = backend
        self._controls = controls

    @contextmanager
    def __call__(
        self, session_id: str, call: str, expected_version: int | None = None
    ) -> Iterator[UnitOfWork]:
        """Lock a session in progress to change it. `call` names the use case in a refusal."""
        self._backend.require_writable()
        try:
            with self._controls.read(session_id) as control:
                lifecycle.check_version(control.record, expected_version)
                yield self.begin(control)
        except CompletedError:
            raise refusal(session_id, Phase.COMPLETE, call) from None

    @contextmanager
    def on(self, key: Key) -> Iterator[UnitOfWork]:
        """Lock the session that has a command or a stop, to change it."""
        self._backend.require_writable()
        with self._controls.read_by(key) as control:
            yield self.begin(control)

    @contextmanager
    def if_sound(self, session_id: str) -> Iterator[UnitOfWork | None]:
        """Lock a session that a scan found. It is `None` if it has completed or is damaged."""
        with ExitStack() as stack:
            work = None
            with suppress(*DAMAGE):
                control = stack.enter_context(self._controls.hold(session_id))
                work = self.begin(control) if control.exists else None
            yield work

    def begin(self, control: Control) -> UnitOfWork:
        """Begin work on a session that the caller has locked."""
        return UnitOfWork(self._backend, self._controls, self.claims, control)
