"""The base that the services of `SessionHistory` share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeVar

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.controls import DAMAGE, CompletedError, Controls
from kcode_session_history.application.digests import Digests
from kcode_session_history.application.final_records import read_final_records
from kcode_session_history.application.log_cache import LogCache
from kcode_session_history.application.open_log import OpenLog
from kcode_session_history.domain.checks import require_id
from kcode_session_history.domain.control import checkpoints, lifecycle
from kcode_session_history.domain.control.records import (
    CompletionReceipt,
    Phase,
    SessionCommand,
    SessionRecord,
    StopRequest,
)
from kcode_session_history.domain.control.state import Control, Key
from kcode_session_history.domain.errors import ConflictError, CorruptionError, NotFoundError

T = TypeVar("T")


class Service:
    """One open store, with the repositories of its two aggregates."""

    def __init__(self, backend: Backend, cache_bytes: int) -> None:
        self._backend = backend
        self._store = backend.store
        self._controls = Controls(backend)
        self._logs = LogCache(backend, cache_bytes)
        self._digests = Digests(backend)
        self._has_claimed = False

    def _claimant(self) -> str:
        self._has_claimed = True
        return self._store.claimant()

    def _borrow_log(self, record: SessionRecord) -> AbstractContextManager[OpenLog]:
        return self._logs.borrow(record.id, checkpoints.stored_metadata(record))

    @contextmanager
    def _changing_log(self, record: SessionRecord, trigger: str) -> Iterator[OpenLog]:
        """Borrow a log to change it. If the session completes meanwhile, say that instead."""
        try:
            with self._borrow_log(record) as log:
                yield log
        except (NotFoundError, CorruptionError):
            if self._receipt_if_gone(record.id):
                raise lifecycle.refusal(record.id, Phase.COMPLETE, trigger) from None
            raise

    @contextmanager
    def _holding(self, key: Key, *, write: bool = True) -> Iterator[Control]:
        """Hold the session that has a command or a stop."""
        require_id(key.value, f"the {key.kind}'s ID")
        if write:
            self._backend.require_writable()
        if session_id := self._controls.find(key):
            with self._controls.hold(session_id) as control:
                if key.value in control.commands or key.value in control.stops:
                    yield control
                    return
        raise NotFoundError(f"no session in progress has the {key.kind} {key.value}")

    def _live_or_completed(
        self,
        session_id: str,
        live: Callable[[SessionRecord], T],
        completed: Callable[[CompletionReceipt], T],
    ) -> T:
        """Read a session from wherever it is, even if it completes meanwhile."""
        try:
            with self._controls.read(session_id) as control:
                record = control.record
        except CompletedError as done:
            return completed(done.receipt)
        try:
            return live(record)
        except (NotFoundError, ConflictError, CorruptionError):
            if receipt := self._receipt_if_gone(session_id):
                return completed(receipt)
            raise

    def _receipt_if_gone(self, session_id: str) -> CompletionReceipt | None:
        """Explain a failure on a session that had a record. Only completion may take its log."""
        try:
            with suppress(*DAMAGE):
                self._store.logs.info(session_id)
        except NotFoundError:
            if not self._controls.receipt(session_id):
                raise CorruptionError(f"the log of session {session_id} is missing") from None
        return self._controls.receipt(session_id)

    def _control_records(self, session_id: str) -> tuple[list[SessionCommand], list[StopRequest]]:
        """List a session's commands and its stops."""
        try:
            with self._controls.read(session_id) as control:
                return list(control.commands.values()), list(control.stops.values())
        except CompletedError as done:
            final = read_final_records(self._backend.archive, done.receipt)
            return (final.commands, final.stops) if final else ([], [])
