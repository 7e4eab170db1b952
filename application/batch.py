"""`Batch`: many calls, one atomic write and one sync."""

from collections.abc import Callable
from typing import Self, TypeVar

from kcode_session_history.application.caller import Scope
from kcode_session_history.application.event_writer import EventWriter, Time
from kcode_session_history.application.handle_lock import HandleLock
from kcode_session_history.application.interruptions import interruptible, on_interruption
from kcode_session_history.application.repositories.stored_log import StoredLog
from kcode_session_history.domain.chatend.aggregate import Chatend, LedgerLease
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.views.written_batches import BatchEnded, WrittenBatches
from kcode_session_history.domain.checks import require_idempotency_id, validating
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.messages.fitting import Fitting

T = TypeVar("T")


class Batch(EventWriter):
    """The calls of one `with session.batch()` block. They are stored together when it ends.

    Each call is checked at once, sees the calls before it, and returns the IDs that its events
    will have. `session.state` does not change until they are stored.
    """

    def __init__(self, log: StoredLog, lock: HandleLock, idempotency_id: str | None) -> None:
        super().__init__(log, lock)
        self._id = None if idempotency_id is None else require_idempotency_id(idempotency_id)
        self._reservation = Scope()
        self._draft: Draft | None = None
        self._leases: list[LedgerLease] = []
        self._is_repeat = False

    @property
    def is_repeat(self) -> bool:
        """Whether this batch's ID has been written before, so that it will write nothing.

        The calls are then decided on the state that the first batch saw, so the same calls return
        the same IDs.
        """
        return self._is_repeat

    @property
    def state(self) -> Chatend:
        """The state that the calls so far lead to."""
        self._leases.append(lease := LedgerLease(self._open_draft().result()))
        return Chatend(lease, self._log.backend.clock_text)

    @interruptible
    def __enter__(self) -> Self:
        if self._reservation.is_over:
            raise ConflictError("a batch can be used only once; call session.batch() again")
        on_interruption(self._abandon)
        try:
            self._lock.reserve(self._reservation)
            self._draft = Draft(self._first_state(), "")
        except BaseException:
            self._lock.release(self._reservation)
            raise
        return self

    @interruptible
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        on_interruption(self._abandon)
        draft, self._draft = self._open_draft(), None
        try:
            for lease in self._leases:
                lease.end()
            if error is None and not self._is_repeat:
                if self._id is not None:
                    ended = BatchEnded(idempotency_id=self._id, first_event=draft.ledger.length + 1)
                    draft.add(ended, self._log.backend.clock_text())
                with self._lock.mutex:
                    self._lock.require_open()
                    self._log.store(draft)
        finally:
            self._lock.release(self._reservation)

    def _abandon(self) -> None:
        try:
            self._recover()
        finally:
            self._lock.release(self._reservation)

    def _first_state(self) -> Ledger:
        log = self._log
        log.backend.require_open()
        if self._id is not None and (batches := log.ledger.view(WrittenBatches)).start_of(self._id):
            self._is_repeat = True
            return batches.before(self._id)
        # The calls hand out IDs, so an upload cannot be taken in later, as a single call would.
        log.take_in_uploads()
        return log.ledger

    def _open_draft(self) -> Draft:
        if self._draft is None:
            raise ConflictError("a batch takes calls only inside its `with` block")
        return self._draft

    @validating
    def _commit(self, decide: Callable[[Draft], T], recorded_at: Time) -> T:
        with self._lock.mutex:
            self._lock.require_open()
            draft = self._open_draft()
            draft.recorded_at, count = self._log.backend.time_text(recorded_at), len(draft.events)
            try:
                return decide(draft)
            except BaseException:
                self._draft = draft.rewound(count)  # The block may catch the error and go on.
                raise

    def _ledger_to_summarize(self, fitting: Fitting) -> Ledger | None:
        ledger = self._open_draft().result()
        if self._is_repeat or not fitting.has_work(ledger):
            return None
        self._log.check_gate("reshape")
        return ledger
