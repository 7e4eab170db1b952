"""The unit of work: a use case locks one session, decides, and stores the result in one write."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.repositories.controls import (
    CompletedError,
    ControlRepository,
)
from kcode_session_history.application.repositories.log_cache import LogCache
from kcode_session_history.application.repositories.stored_log import StoredLog
from kcode_session_history.domain.control import lifecycle
from kcode_session_history.domain.control.records import Phase, SessionRecord
from kcode_session_history.domain.control.state import Change, Control, Key
from kcode_session_history.domain.errors import CorruptionError, NotFoundError


@dataclass(frozen=True)
class UnitOfWork:
    """One locked session. Nothing is stored until `commit`."""

    _controls: ControlRepository
    control: Control
    now: datetime

    def commit(self, *changes: Change) -> Control:
        """Store changes in one write, and return the state that they lead to."""
        self._controls.save(self.control, *changes)
        return self.control


@dataclass(frozen=True)
class WorkFactory:
    """Begins the units of work of one history."""

    _backend: Backend
    _controls: ControlRepository
    _logs: LogCache

    @contextmanager
    def __call__(
        self, session_id: str, call: str, expected_version: int | None = None
    ) -> Iterator[UnitOfWork]:
        """Lock a session in progress. `call` names the use case in a refusal."""
        self._backend.require_writable()
        try:
            with self._controls.read(session_id) as control:
                lifecycle.check_version(control.record, expected_version)
                yield UnitOfWork(self._controls, control, self._backend.now())
        except CompletedError:
            raise lifecycle.refusal(session_id, Phase.COMPLETE, call) from None

    @contextmanager
    def on(self, key: Key) -> Iterator[UnitOfWork]:
        """Lock the session that has a command or a stop."""
        self._backend.require_writable()
        with self._controls.read_by(key) as control:
            yield UnitOfWork(self._controls, control, self._backend.now())

    @contextmanager
    def changing_log(self, record: SessionRecord, call: str) -> Iterator[StoredLog]:
        """Borrow a log to change it. If the session completes meanwhile, say that instead."""
        try:
            with self._logs.borrow(record.id, record.metadata) as log:
                yield log
        except (NotFoundError, CorruptionError):
            if self._controls.receipt_if_gone(record.id):
                raise lifecycle.refusal(record.id, Phase.COMPLETE, call) from None
            raise
