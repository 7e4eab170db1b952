"""Records stop requests, and lets running work poll for them."""

import math
import time
from dataclasses import dataclass

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.repositories.controls import ControlRepository
from kcode_session_history.application.unit_of_work import WorkFactory
from kcode_session_history.domain.checks import require_idempotency_id, require_seconds, validating
from kcode_session_history.domain.control import stops
from kcode_session_history.domain.control.records import Created, StopRequest, StopScope
from kcode_session_history.domain.control.state import Key
from kcode_session_history.domain.json_values import freeze
from kcode_session_history.domain.times import instant

STOP_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class StopService:
    """Stop requests. They change neither a session's phase nor its version."""

    _backend: Backend
    _controls: ControlRepository
    _work: WorkFactory

    @validating
    def request_stop(
        self, id: str, *, idempotency_id: str, scope: StopScope | str | None = None
    ) -> Created[StopRequest]:
        """Ask for a stop, once for each idempotency ID.

        A `turn` stop also cancels the earliest unfinished `message` or `retry` command. The default
        scope is `turn` for a live conversation, `self-time-run` for self time, else `session`.
        """
        require_idempotency_id(idempotency_id)
        with self._work(id, "request_stop") as work:
            if known := work.decision.stored.replayed_stop(idempotency_id):
                return Created(known, created=False)
            stop = stops.request(work.decision, self._backend.new_id(), idempotency_id, scope)
            work.commit()
        return Created(stop, created=True)

    def stop_heads(self) -> list[StopRequest]:
        """List each session's earliest pending stop, oldest first. It is cheap when idle."""
        heads = self._controls.catalog().stop_heads()
        heads = [head for head in heads if head.session_id not in self._controls.damaged]
        return sorted(heads, key=lambda head: (instant(head.requested_at), head.id))

    def pending_stop(self, id: str) -> StopRequest | None:
        """Return a session's earliest pending stop. It is cheap enough to call between tokens."""
        with self._controls.read(id) as control:
            return control.stop_head

    def wait_for_stop(self, id: str, timeout: float = math.inf) -> StopRequest | None:
        """Wait for a pending stop from any process, and return it, or `None` on timeout."""
        deadline = time.monotonic() + require_seconds(timeout, "timeout")
        while not (stop := self.pending_stop(id)) and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, STOP_POLL_SECONDS))
        return stop

    def complete_stop(self, request_id: str, outcome: object = None) -> StopRequest:
        """Record that a stop has been acted on. A second call keeps the first outcome."""
        outcome = freeze(outcome, "outcome")
        with self._work.on(Key("stop", request_id)) as work:
            stop = stops.complete(work.decision, request_id, outcome)
            work.commit()
        return stop
