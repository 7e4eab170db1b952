"""Keeps recently used logs in memory, so that reopening one reads only what is new."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import NamedTuple

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.gate import WriteGate
from kcode_session_history.application.ports.streams import LogInfo
from kcode_session_history.application.repositories.controls import ControlRepository
from kcode_session_history.application.repositories.stored_log import StoredLog
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.control.decision import refusal
from kcode_session_history.domain.control.records import Phase, SessionRecord
from kcode_session_history.domain.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    SessionHistoryError,
)
from kcode_session_history.domain.json_values import same_json

_LEAST_WEIGHT = 16 * 1024


class _Kept(NamedTuple):
    log: StoredLog
    info: LogInfo

    @property
    def weight(self) -> int:
        return max(self.info.size, _LEAST_WEIGHT)


class LogCache:
    """Lends out logs. One that is out belongs to its borrower alone."""

    def __init__(
        self, backend: Backend, controls: ControlRepository, gate: WriteGate, capacity: int
    ) -> None:
        self._backend = backend
        self._controls = controls
        self._gate = gate
        self._capacity = capacity
        self._weight = 0
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._lock = Lock()

    def take(self, metadata: SessionMetadata, replayed: Ledger | None = None) -> StoredLog:
        """Return an up-to-date log. Its header must match the metadata.

        Whoever has just made the log can bring its ledger, which saves a replay.
        """
        if replayed:
            return StoredLog(self._backend, self._gate, metadata, replayed)
        log = self._take(metadata)
        if log.header.created_at != metadata.created_at:
            raise InvalidInputError(
                f"created_at is {metadata.created_at!r:.80}, "
                f"but the log of {log.id} says {log.header.created_at!r:.80}"
            )
        return log

    def give_back(self, log: StoredLog) -> None:
        """Keep a log for the next borrower, if it can be trusted and there is room."""
        if not log.reusable or not self._capacity:
            return
        with suppress(SessionHistoryError):
            kept = _Kept(log, log.info())
            self.discard(log.id)
            with self._lock:
                if kept.weight <= self._capacity and self._kept.setdefault(log.id, kept) is kept:
                    self._weight += kept.weight
                while self._weight > self._capacity:
                    self._weight -= self._kept.popitem(last=False)[1].weight

    @contextmanager
    def borrow(self, session_id: str, metadata: SessionMetadata | None) -> Iterator[StoredLog]:
        """Use a log for a moment. Without metadata, all but its projection is still right."""
        log = self._take(metadata or SessionMetadata(session_id, SessionKind.CONVERSATION, "", 0))
        # After an error, a transaction may have rolled back what the log holds in memory.
        yield log
        self.give_back(log)

    @contextmanager
    def changing(self, record: SessionRecord, call: str) -> Iterator[StoredLog]:
        """Borrow a log to change it. If the session completes meanwhile, say that instead."""
        try:
            with self.borrow(record.id, record.metadata) as log:
                yield log
        except (NotFoundError, CorruptionError):
            if self._controls.receipt_if_gone(record.id):
                raise refusal(record.id, Phase.COMPLETE, call) from None
            raise

    def discard(self, session_id: str) -> _Kept | None:
        """Forget a log."""
        with self._lock:
            kept = self._kept.pop(session_id, None)
            self._weight -= kept.weight if kept else 0
        return kept

    def clear(self) -> None:
        """Forget every log."""
        with self._lock:
            self._kept.clear()
            self._weight = 0

    def _take(self, metadata: SessionMetadata) -> StoredLog:
        self._backend.require_open()
        kept = self.discard(metadata.session_id)
        first = kept.log.ledger.initial_metadata if kept else metadata
        if kept and first == metadata and same_json(first.channel, metadata.channel):
            # Whatever is wrong with a kept log, a replay has the last word.
            with suppress(ConflictError, CorruptionError):
                if _bring_up_to_date(kept):
                    return kept.log
        return StoredLog(self._backend, self._gate, metadata)


def _bring_up_to_date(kept: _Kept) -> bool:
    """Take in what was appended. Give `False` if the log has changed in any other way."""
    log, info = kept.log, kept.log.info()
    grown = info.header == log.header and info.length > kept.info.length
    if info != kept.info and not grown:
        return False
    log.check_objects()
    if (info.length, info.sealed) != (log.length, log.sealed):
        log.refresh()
    return True
