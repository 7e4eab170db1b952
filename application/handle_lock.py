"""Lets threads and tasks share a `Session`: one call, or one batch, uses it at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, RLock

from kcode_session_history.application.caller import Scope
from kcode_session_history.domain.errors import ConflictError


class HandleLock:
    """Hold it for a call that writes. A batch reserves it, since it may span several threads."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._mutex = RLock()
        self._released = Condition(self._mutex)
        self._reservation: Scope | None = None
        self._closed = False

    def __enter__(self) -> None:
        self._mutex.acquire()
        if self._reservation or self._closed:
            try:
                self._wait_for_batch()
                self._require_open()
            except BaseException:
                self._mutex.release()
                raise

    def __exit__(self, *_: object) -> None:
        self._mutex.release()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Hold the handle for a call that changes nothing, and so may be made inside a batch."""
        with self._mutex:
            self._require_open()
            yield

    @contextmanager
    def closing(self) -> Iterator[bool]:
        """Refuse every later call, and tell whether the handle was still open."""
        with self._mutex:
            self._wait_for_batch()
            was_open, self._closed = not self._closed, True
            yield was_open

    def reserve(self, reservation: Scope) -> None:
        """Keep other writers out until `release`."""
        with self:
            self._reservation = reservation

    def release(self, reservation: Scope) -> None:
        """End a reservation, whether or not it was granted."""
        with self._mutex:
            reservation.is_over = True
            if self._reservation is reservation:
                self._reservation = None
                self._released.notify_all()

    def _wait_for_batch(self) -> None:
        while self._reservation:
            if self._reservation.blocks_caller:
                raise ConflictError(
                    f"a batch is open on this handle of session {self._session_id}; "
                    "make the call on the batch, or after its block"
                )
            self._released.wait()

    def _require_open(self) -> None:
        if self._closed:
            raise ConflictError(f"this handle of session {self._session_id} is closed")
