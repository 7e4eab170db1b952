"""Maps a framework's conversation ID, which is any text, to the session that holds it.

A conversation's sessions are started under the idempotency IDs `{framework}:{hash}:0`, `:1` and so
on, so every process finds the same one. When a session has ended, the next write starts another.

Adapters are made for each request, so the open handles belong to the history and not to them.
"""

import os
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import sha256
from threading import Lock
from typing import TypeVar
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from kcode_session_history.aio import AsyncSessionHistory
from kcode_session_history.aio._threads import blocking
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.checks import require_count
from kcode_session_history.domain.control.records import Phase, SessionRecord
from kcode_session_history.domain.errors import ConflictError, InvalidInputError, StorageError
from kcode_session_history.wiring import SessionHistory

T = TypeVar("T")
Q = TypeVar("Q")

OPEN_HANDLES = 16
"""How many conversations of a history stay open. The rest wait in its own, bounded cache."""
_SHOWN_ID_LENGTH = 512


@dataclass(slots=True)
class _Handle:
    session: Session | None = None
    lock: Lock = field(default_factory=Lock)

    def close(self) -> None:
        session, self.session = self.session, None
        if session:
            session.close()


_handles: WeakKeyDictionary[SessionHistory, OrderedDict[str, _Handle]] = WeakKeyDictionary()
_handles_lock = Lock()
_held: ContextVar[Lock] = ContextVar("held")
"""The lock of the conversation that the running call acts on."""


def _forget_handles() -> None:
    """Start afresh in a forked child, where another thread may have held any of these locks."""
    global _handles, _handles_lock
    _handles, _handles_lock = WeakKeyDictionary(), Lock()


os.register_at_fork(after_in_child=_forget_handles)


class ConversationSessions:
    """One framework's conversations in one history. Its methods block."""

    def __init__(
        self,
        history: SessionHistory | AsyncSessionHistory,
        framework: str,
        effective_context_tokens: int,
    ) -> None:
        sync = history.sync if isinstance(history, AsyncSessionHistory) else history
        if not isinstance(sync, SessionHistory):
            raise InvalidInputError(
                "history must be a SessionHistory or an AsyncSessionHistory, "
                f"not {type(history).__name__}"
            )
        self._history = sync
        self._framework = framework
        self._size = require_count(effective_context_tokens, "effective_context_tokens", 1)

    def use(self, name: str, act: Callable[[Session], T]) -> T | None:
        """Act on a conversation's session. If it has none, start none, and return `None`."""
        return self._attempt(self._key(name), act, lambda _: None, refresh=True)

    def use_or_start(self, name: str, act: Callable[[Session], T]) -> T:
        """Write to a conversation's session, which is started if need be.

        The state may be behind at first: the write then conflicts, and is decided again.
        """

        def start(idempotency_id: str) -> T:
            shown = name[:_SHOWN_ID_LENGTH].encode(errors="backslashreplace").decode()
            self._history.start(
                idempotency_id=idempotency_id,
                effective_context_tokens=self._size,
                channel={"framework": self._framework, "conversationId": shown},
            )
            return self.use_or_start(name, act)

        return self._attempt(self._key(name), act, start)

    def use_each(self, act: Callable[[Session], T]) -> Iterator[T | None]:
        """Act on each conversation in progress. One that ends meanwhile gives `None`."""
        rows = self._history.summaries(phase=Phase.ACTIVE)
        records = (row.record for row in rows if row.record and not row.damaged)
        starts = (record.start_idempotency_id or "" for record in records)
        keys = (
            text.rpartition(":")[0] for text in starts if text.startswith(f"{self._framework}:")
        )
        return (self._attempt(key, act, lambda _: None, refresh=True) for key in keys)

    def session_id(self, name: str) -> str | None:
        """Return the ID of a conversation's session, if it has one."""
        return self.use(name, lambda session: session.id)

    def _key(self, name: str) -> str:
        digest = sha256(require_name(name).encode(errors="surrogatepass")).hexdigest()
        return f"{self._framework}:{digest}"

    def _attempt(
        self,
        key: str,
        act: Callable[[Session], T],
        missing: Callable[[str], T],
        refresh: bool = False,
    ) -> T:
        """Act on the active session, or else give `missing` the idempotency ID for one."""
        handle = self._handle(key)
        with handle.lock:
            while (next_start := self._open(key, handle, refresh)) is None:
                session = handle.session
                assert session is not None
                seen = session.state.next_id
                try:
                    _held.set(handle.lock)
                    return act(session)
                except ConflictError:
                    # It is tried again only if another writer got in first, or the session ended.
                    if (
                        self._is_active(handle, refresh=True)
                        and handle.session is session
                        and session.state.next_id == seen
                    ):
                        raise
                except StorageError:
                    handle.close()  # After a failed sync, only a new handle may write.
                    raise
        return missing(next_start)

    def _open(self, key: str, handle: _Handle, refresh: bool) -> str | None:
        """Put the active session into a handle, or else return the idempotency ID for one."""
        while not self._is_active(handle, refresh):
            handle.close()
            record, next_start = self._newest(key)
            if record is None or record.phase is not Phase.ACTIVE:
                return next_start
            try:
                handle.session, refresh = self._history.open_session(record.id), False
            except ConflictError:
                if self._history.get(record.id).phase is Phase.ACTIVE:
                    raise
        return None

    def _is_active(self, handle: _Handle, refresh: bool) -> bool:
        """Check the phase last, so that a handle that has seen any ingress event knows of it."""
        if handle.session is None:
            return False
        try:
            if refresh:
                with suppress(ConflictError):  # The session is complete, as the record will say.
                    handle.session.refresh()
            return self._history.get(handle.session.id).phase is Phase.ACTIVE
        except StorageError:
            handle.close()
            raise

    def _newest(self, key: str) -> tuple[SessionRecord | None, str]:
        """Find a conversation's last session, and the idempotency ID of the one to follow it."""

        def find(number: int) -> SessionRecord | None:
            return self._history.find_started(f"{key}:{number}")

        # At most one is active. Finding it first spares a new process the search for a missing ID.
        bound = 0
        while record := find(bound):
            if record.phase is Phase.ACTIVE:
                return record, ""
            bound = 2 * bound or 1
        count = bisect_left(range(bound), True, key=lambda number: not find(number))
        return find(count - 1) if count else None, f"{key}:{count}"

    def _handle(self, key: str) -> _Handle:
        with _handles_lock:
            handles = _handles.setdefault(self._history, OrderedDict())
            handle = handles.setdefault(key, _Handle())
            handles.move_to_end(key)
            oldest = handles.popitem(last=False)[1] if len(handles) > OPEN_HANDLES else None
        if oldest and oldest.lock.acquire(blocking=False):
            try:
                oldest.close()
            finally:
                oldest.lock.release()
        return handle


def require_name(given: object) -> str:
    """Take any string as a conversation's ID."""
    if not isinstance(given, str):
        raise InvalidInputError(f"a conversation's ID must be text, not {type(given).__name__}")
    return given


def asking_once(
    function: Callable[[Q], Awaitable[str | None] | str | None] | None,
) -> Callable[[Q], str | None] | None:
    """Prepare a user's summarizer for one call in a thread, with the conversation unlocked.

    It is asked only once about any content. Were it asked again after each conflict, two slow
    writers could undo each other for ever.
    """
    if function is None:
        return None
    ask, answers = blocking(function), dict[bytes, str | None]()

    def answer(question: Q) -> str | None:
        content = question.canonical.content if isinstance(question, BoxState) else question
        if (key := sha256(to_json(content)).digest()) not in answers:
            lock = _held.get()
            lock.release()
            try:
                answers[key] = ask(question)
            finally:
                lock.acquire()
        return answers[key]

    return answer
