"""Logs and journals on `eventsourcing`'s in-memory recorder."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from uuid import UUID

from eventsourcing.persistence import IntegrityError, StoredEvent
from eventsourcing.popo import POPOAggregateRecorder

from kcode_session_history.application.ports import Journals, LogHeader, LogInfo, Logs
from kcode_session_history.domain.errors import ConflictError, NotFoundError
from kcode_session_history.infrastructure.stored_events import check_follows, narrow

_DELETED = StoredEvent("", 0, "", b"")


class _Recorder(POPOAggregateRecorder):
    """Adds deletion, gapless versions, and reads that cost only what they return."""

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        with self._database_lock:
            index = self._stored_events_index.get(str(originator_id), {})
            first = max((gt or 0) + 1, next(iter(index), 1))
            versions = range(first, self._version(originator_id) + 1)
            events = [self._stored_events[index[version]] for version in versions]
        return narrow(events, lte, desc, limit)

    def session_ids(self) -> set[str]:
        with self._database_lock:
            return {str(name) for name, index in self._stored_events_index.items() if index}

    def delete(self, session_id: str) -> None:
        with self._database_lock:
            for row in self._stored_events_index.pop(session_id, {}).values():
                self._stored_events[row] = _DELETED

    def _version(self, session_id: UUID | str) -> int:
        return next(reversed(self._stored_events_index.get(str(session_id), {})), 0)

    def _assert_uniqueness(self, stored_events: Sequence[StoredEvent], **_: Any) -> None:
        if stored_events:
            check_follows(stored_events, self._version(stored_events[0].originator_id))


class MemoryJournals(_Recorder, Journals):
    """The control journals."""

    def replace(self, events: Sequence[StoredEvent]) -> None:
        with self._database_lock:
            self._assert_uniqueness(events)
            self.delete(str(events[0].originator_id))
            self._update_table(events)

    def raw_journal(self, session_id: str) -> bytes:
        return b"\n".join(event.state for event in self.select_events(session_id))


class MemoryLogs(_Recorder, Logs):
    """The session logs."""

    def __init__(self, lock: Callable[[str], AbstractContextManager[object]]) -> None:
        super().__init__()
        self._lock = lock
        self._infos: dict[str, LogInfo] = {}

    def create(self, header: LogHeader, events: Sequence[StoredEvent] = ()) -> None:
        with self._lock(header.session_id):
            if header.session_id in self._infos:
                raise ConflictError(f"session {header.session_id} already exists")
            self._infos[header.session_id] = LogInfo(header, 0, False, 0)
            self.insert_events(events)

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        if not stored_events:
            return
        session_id = str(stored_events[0].originator_id)
        with self._lock(session_id):
            info = self.info(session_id)
            if info.sealed:
                raise ConflictError(f"session {session_id} is sealed")
            super().insert_events(stored_events)
            size = info.size + sum(len(event.state) for event in stored_events)
            length = info.length + len(stored_events)
            self._infos[session_id] = LogInfo(info.header, length, False, size)

    def info(self, session_id: str) -> LogInfo:
        with self._lock(session_id):
            if session_id not in self._infos:
                raise NotFoundError(f"session {session_id} has no log")
            return self._infos[session_id]

    def seal(self, session_id: str, length: int) -> None:
        with self._lock(session_id):
            info = self.info(session_id)
            if info.length != length:
                raise IntegrityError(f"the log of {session_id} has {info.length} events")
            self._infos[session_id] = info._replace(sealed=True)

    def session_ids(self) -> set[str]:
        return set(self._infos)

    def delete(self, session_id: str) -> None:
        self._infos.pop(session_id, None)
        super().delete(session_id)
