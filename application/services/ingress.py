"""Moves sessions through their lifecycle, and schedules the single writer lane."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kcode_session_history.application import logger
from kcode_session_history.application.backend import Backend
from kcode_session_history.application.repositories.controls import ControlRepository
from kcode_session_history.application.unit_of_work import WorkFactory
from kcode_session_history.domain.checks import require_filled, require_text, validating
from kcode_session_history.domain.control import lifecycle
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import IngressFailure, Phase, SessionRecord
from kcode_session_history.domain.control.state import Change
from kcode_session_history.domain.errors import StorageError
from kcode_session_history.domain.times import instant

LANE = "lane"


@dataclass(frozen=True)
class IngressService:
    """The transitions. `expected_version=None` checks nothing."""

    _backend: Backend
    _controls: ControlRepository
    _work: WorkFactory

    def checkpoint(
        self,
        id: str,
        state: Mapping[str, Any],
        *,
        expected_version: int | None,
        user_activity: bool = False,
    ) -> SessionRecord:
        """Replace the caller's state. The keys that the library owns are carried over."""
        with self._work(id, "checkpoint", expected_version) as work:
            record, now = work.control.record, work.now
            record = lifecycle.checkpoint(record, now, self._holder(record), state, user_activity)
            return work.commit(Change("checkpoint", record)).record

    def request_ingress(
        self,
        id: str,
        *,
        state: Mapping[str, Any] | None = None,
        expected_version: int | None = None,
    ) -> SessionRecord:
        """End an active session, and queue it for ingress."""
        with self._work(id, "request_ingress", expected_version) as work:
            record, now = work.control.record, work.now
            record = lifecycle.request_ingress(record, now, state)
            return work.commit(Change("request_ingress", record)).record

    def next_ingress(self) -> SessionRecord | None:
        """Give our own or an abandoned claim, or else the oldest due session.

        While another worker holds the lane, give `None`.
        """
        claims = self.claims()
        if any(holder is Holder.ANOTHER for _, holder in claims):
            return None
        if claims:
            return min(claims, key=lambda claim: claim[1] is not Holder.US)[0]
        now = self._backend.now()
        first = self._backend.store.catalog.first_due(instant(now))
        if first and first.id in self._controls.damaged:  # it must not hold up the rest
            pending = self._controls.records(Phase.INGRESS_PENDING)
            return min((it for it in pending if lifecycle.is_due(it, now)), key=_age, default=None)
        return first

    def start_ingress(
        self, id: str, *, provenance_id: str | None = None, expected_version: int | None = None
    ) -> SessionRecord:
        """Claim the writer lane for a due session, or for one whose claimer died."""
        if provenance_id is not None:
            require_text(provenance_id, "provenance_id")
        self._backend.require_writable()
        with self._backend.store.named_lock(LANE):
            record = self._claim_lane(id, "start_ingress", expected_version, provenance_id)
        return require_claimed(record, "start_ingress")

    @validating
    def fail_ingress(
        self,
        id: str,
        *,
        stage: str,
        message: str,
        code: str | None = None,
        retryable: bool = True,
        expected_version: int | None = None,
        rounds_used: int | None = None,
        context_tokens: int | None = None,
        context_window_tokens: int | None = None,
    ) -> SessionRecord:
        """Record a failed attempt. The session waits and is retried, or is `ingress_failed`."""
        failure = IngressFailure(
            stage=require_filled(stage, "stage"),
            message=require_text(message, "message"),
            code=None if code is None else require_text(code, "code"),
            rounds_used=rounds_used,
            context_tokens=context_tokens,
            context_window_tokens=context_window_tokens,
        )
        with self._work(id, "fail_ingress", expected_version) as work:
            record, now = work.control.record, work.now
            record = lifecycle.fail_ingress(
                record, now, self._holder(record), failure, retryable, self._backend.retry_policy
            )
            return work.commit(Change("fail_ingress", record)).record

    def retry_ingress(
        self,
        id: str,
        *,
        state: Mapping[str, Any] | None = None,
        expected_version: int | None = None,
    ) -> SessionRecord:
        """Give a failed session a fresh budget. It keeps its checkpoint and its diagnostics."""
        with self._work(id, "retry_ingress", expected_version) as work:
            record, now = work.control.record, work.now
            record = lifecycle.retry_ingress(record, now, state)
            return work.commit(Change("retry_ingress", record)).record

    def release_ingress(self, id: str) -> SessionRecord:
        """Give the writer lane back. The session is due at once, and no failure is counted."""
        with self._work(id, "release_ingress", None) as work:
            record, now = work.control.record, work.now
            record = lifecycle.release_ingress(record, now, self._holder(record))
            return work.commit(Change("release_ingress", record)).record

    def _holder(self, record: SessionRecord) -> Holder:
        return self._backend.holder(record.claimed_by)

    def claim_if_free(self, session_id: str) -> SessionRecord | None:
        """End and claim a session for `finish`, unless the lane is taken."""
        with self._backend.store.named_lock(LANE):
            if any(holder.alive for _, holder in self.claims()):
                return None
            return self._claim_lane(session_id, "finish")

    def claims(self) -> list[tuple[SessionRecord, Holder]]:
        """List the sessions in ingress, with their holders."""
        records = sorted(self._controls.records(Phase.INGRESS_IN_PROGRESS), key=_age)
        return [(record, self._holder(record)) for record in records]

    def _claim_lane(
        self,
        session_id: str,
        trigger: str,
        expected_version: int | None = None,
        provenance_id: str | None = None,
    ) -> SessionRecord:
        """Claim the lane in one write; `finish` ends the session in it too. Hold the lane's lock.

        The record that results is `ingress_failed` if its last claimer was one death too many.
        """
        claims = self.claims()
        lane_free = not any(holder.alive for _, holder in claims)
        with self._work(session_id, trigger, expected_version) as work:
            now, record = work.now, work.control.record
            changes = []
            if trigger == "finish" and record.phase is Phase.ACTIVE:
                lifecycle.check_idle(work.control)
                record = lifecycle.request_ingress(record, now)
                changes.append(Change("request_ingress", record))
            elif lane_free and self.abandoned(record):
                record = self._requeued(record)
                changes.append(Change("interrupted", record))
            if not (changes and record.phase is Phase.INGRESS_FAILED):
                record = lifecycle.start_ingress(
                    record,
                    now,
                    self._backend.claimant,
                    lane_free=lane_free,
                    provenance_id=provenance_id,
                )
                changes.append(Change("start_ingress", record))
            work.commit(*changes)
        self.requeue_abandoned(claims)
        return record

    def abandoned(self, record: SessionRecord) -> bool:
        """Tell whether a session's claimer has died."""
        return record.phase is Phase.INGRESS_IN_PROGRESS and not self._holder(record).alive

    def _requeued(self, record: SessionRecord) -> SessionRecord:
        now, policy = self._backend.now(), self._backend.retry_policy
        return lifecycle.requeue_interrupted(record, now, policy)

    def requeue_abandoned(self, claims: list[tuple[SessionRecord, Holder]]) -> None:
        """Tidy up. It must not fail its caller, who may have just taken the lane."""
        for session_id in (record.id for record, holder in claims if not holder.alive):
            try:
                with self._controls.hold(session_id) as control:
                    if control.exists and self.abandoned(control.record):
                        requeued = self._requeued(control.record)
                        self._controls.save(control, Change("interrupted", requeued))
            except StorageError as error:
                logger.warning("session %s was not requeued: %s", session_id, error)


def _age(record: SessionRecord) -> tuple[int, str]:
    return instant(record.updated_at), record.id


def require_claimed(record: SessionRecord, trigger: str) -> SessionRecord:
    """Refuse a claim that parked its session instead. Call it after the transaction."""
    if record.phase is not Phase.INGRESS_IN_PROGRESS:
        raise lifecycle.refusal(record.id, record.phase, trigger, "its claimers kept dying")
    return record
