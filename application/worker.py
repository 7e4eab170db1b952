"""`IngressWorker`: takes ended sessions, one at a time, through a handler to their archive."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from inspect import isasyncgen, isawaitable, iscoroutine, iscoroutinefunction, isgenerator
from threading import TIMEOUT_MAX, Event, Lock
from typing import Any, TypeAlias

from kcode_session_history.application import logger
from kcode_session_history.application.history import HistoryFacade
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.events import HistoryIngressStarted, SourceTerminated
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata, kind_of
from kcode_session_history.domain.checks import (
    require_count,
    require_filled,
    require_seconds,
    require_text,
)
from kcode_session_history.domain.control import stops
from kcode_session_history.domain.control.lifecycle import MAX_DIAGNOSTIC_LENGTH
from kcode_session_history.domain.control.records import CompletionReceipt, SessionRecord
from kcode_session_history.domain.defaults import DEFAULT_CONTEXT_TOKENS
from kcode_session_history.domain.errors import (
    DAMAGE,
    CapacityExceededError,
    ConflictError,
    InvalidInputError,
    StorageError,
)

_NOT_PLAIN = "handler must be a plain function; it may call asyncio.run"


class IngressError(Exception):
    """Raise this from a handler to say exactly how the attempt failed."""

    def __init__(
        self,
        message: str,
        *,
        stage: str = "handler",
        code: str | None = None,
        retryable: bool = True,
    ) -> None:
        super().__init__(message)
        self.stage = require_filled(stage, "stage")
        self.code = None if code is None else require_text(code, "code")
        self.retryable = retryable


# Like a cancellation, these pass through a handler's own `except Exception`.
class _Stopped(BaseException):
    pass


class _ShuttingDown(BaseException):
    pass


class IngressJob:
    """What a handler works on: the open session, and the record with its last checkpoint."""

    def __init__(
        self, history: HistoryFacade, record: SessionRecord, session: Session, shutdown: Event
    ) -> None:
        self.record = record
        self.session = session
        self._history = history
        self._shutdown = shutdown

    @property
    def stop_requested(self) -> bool:
        """Whether somebody has asked this ingress to stop."""
        return any(map(stops.stops_ingress, self._history.stops(self.record.id)))

    def checkpoint(self, state: Mapping[str, Any]) -> None:
        """Save progress. A later attempt finds it in `record.state`."""
        self.record = self._history.checkpoint(self.record.id, state, expected_version=None)

    def check(self) -> None:
        """Leave the handler if it should not go on. Call this between its steps.

        At the context ceiling or after a stop, what has been done is committed. When the worker
        is shutting down, the session is given back for another to carry on.
        """
        if self.stop_requested:
            raise _Stopped
        state = self.session.state
        if state.status().current_context_tokens >= state.ingress_context_limit:
            raise CapacityExceededError(f"ingress reached {state.ingress_context_limit} tokens")
        if self._shutdown.is_set():
            raise _ShuttingDown


IngressHandler: TypeAlias = Callable[[IngressJob], CompletionReceipt | None]
"""Does a session's ingress. It returns a receipt only if it archived the session itself."""


@dataclass(frozen=True, slots=True)
class IngressResult:
    """How one attempt ended: with a receipt, with an error, or given back with neither."""

    session_id: str
    receipt: CompletionReceipt | None = None
    error: Exception | None = None


class IngressWorker:
    """Runs a handler on each due session. After a crash it runs again, from the last checkpoint.

    `effective_context_tokens` is only for sessions whose record has no metadata for replay.
    """

    def __init__(
        self,
        history: HistoryFacade,
        handler: IngressHandler,
        *,
        poll_seconds: float = 1.0,
        effective_context_tokens: int = DEFAULT_CONTEXT_TOKENS,
    ) -> None:
        if not callable(handler) or iscoroutinefunction(handler):
            raise InvalidInputError(_NOT_PLAIN)
        self._history = history
        self._handler = handler
        self._poll_seconds = min(require_seconds(poll_seconds, "poll_seconds"), TIMEOUT_MAX)
        self._context_size = require_count(effective_context_tokens, "effective_context_tokens", 1)
        self._shutdown = Event()
        self._stepping = Lock()
        self._unsettled: str | None = None

    def run(self) -> None:
        """Work until `stop` is called. A failing store is logged and tried again."""
        while not self._shutdown.is_set():
            try:
                if self.step():
                    continue
            except StorageError:
                logger.exception("the ingress worker could not use the store")
            self._shutdown.wait(self._poll_seconds)

    def stop(self) -> None:
        """Make `run` return, once the handler has ended or has called `job.check()`."""
        self._shutdown.set()

    def step(self) -> IngressResult | None:
        """Make one attempt on the next due session. Give `None` if there is none to be had."""
        # A second thread would take the first one's claim for a left-over, and give it back.
        with self._stepping:
            return self._step()

    def _step(self) -> IngressResult | None:
        self._give_back()
        record = self._history.next_ingress()
        if record is None:
            return None
        if self._history.read_only:
            raise ConflictError("the session history is open read-only")
        try:
            record = self._history.start_ingress(record.id, expected_version=record.version)
        except ConflictError:
            return None
        self._unsettled = record.id
        try:
            return self._attempt(record)
        except _ShuttingDown:
            return IngressResult(record.id)
        finally:
            with suppress(StorageError):
                self._give_back()

    def _attempt(self, record: SessionRecord) -> IngressResult:
        stage = "prepare"
        try:
            receipt = None
            if not record.completing:
                with self._open(record) as session:
                    _prepare(session)
                    stage = "handler"
                    with suppress(CapacityExceededError, _Stopped):
                        job = IngressJob(self._history, record, session, self._shutdown)
                        receipt = _own_receipt(self._handler(job))
            stage = "commit"
            result = IngressResult(record.id, receipt=self._history.complete(record.id, receipt))
        except Exception as error:
            logger.warning("ingress of session %s failed", record.id, exc_info=True)
            with suppress(ConflictError):  # the claim is lost, and the next claimer carries on
                self._fail(record.id, stage, error)
            result = IngressResult(record.id, error=error)
        self._unsettled = None
        return result

    def _open(self, record: SessionRecord) -> Session:
        metadata = record.metadata
        if metadata is None:
            kind = kind_of(record.session_type or "conversation")
            metadata = SessionMetadata(
                record.id, kind, self._history.log_header(record.id).created_at, self._context_size
            )
        return self._history.open_session(metadata)

    def _fail(self, session_id: str, stage: str, error: Exception) -> None:
        if not isinstance(error, IngressError):
            error = IngressError(
                f"{type(error).__name__}: {error}",
                stage=stage,
                code="damaged" if isinstance(error, DAMAGE) else None,
                retryable=not isinstance(error, DAMAGE),
            )
        self._history.fail_ingress(
            session_id,
            stage=error.stage,
            message=str(error)[:MAX_DIAGNOSTIC_LENGTH].encode(errors="backslashreplace").decode(),
            code=error.code,
            retryable=error.retryable,
        )

    def _give_back(self) -> None:
        """Release a claim that an interruption, or a failing store, kept us from settling."""
        if self._unsettled is not None:
            with suppress(ConflictError):
                self._history.release_ingress(self._unsettled)
            self._unsettled = None


def _own_receipt(returned: object) -> CompletionReceipt | None:
    # Its work has not run, so completing now would skip the session's ingress for good.
    if isawaitable(returned) or isgenerator(returned) or isasyncgen(returned):
        if iscoroutine(returned):
            returned.close()
        raise IngressError(_NOT_PLAIN, retryable=False)
    return returned if isinstance(returned, CompletionReceipt) else None


def _prepare(session: Session) -> None:
    state = session.state
    if not session.is_sealed:
        if not state.source_terminated:
            session.record(SourceTerminated(reason="ingress requested"))
        if not state.history_ingress_started:
            session.record(HistoryIngressStarted())
        session.repair_unfinished_tools()
    if state.active_context_limit != state.ingress_context_limit:
        session.configure_context(SessionKind.HISTORY_INGRESS, state.ingress_context_limit)
