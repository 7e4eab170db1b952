"""Lets threads and tasks share a `Session`: one call, or one batch, uses it at a time."""

from contextlib import suppress
from threading import Condition, RLock

from kcode_session_history.application.caller import Scope
from kcode_session_history.domain.errors import ConflictError


class HandleLock:
    """Hold `mutex` for any call, and then call `wait_to_write` or `require_open`.

    A batch may span several threads, so it reserves the handle instead of holding the mutex.
    """

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._reservation: Scope | None = None
        self.is_closed = False
        self._make_mutex()

    def wait_to_write(self) -> None:
        """Wait for another thread's batch to end, and refuse if the handle is closed."""
        while self._reservation:
            if self._reservation.blocks_caller:
                raise ConflictError(
                    f"a batch is open on this handle of session {self._session_id}; make the call "
                    "on the batch, or if its block has ended, close the handle and reopen it"
                )
            self._released.wait()
        self.require_open()

    def require_open(self) -> None:
        """Refuse any use after `close`."""
        if self.is_closed:
            raise ConflictError(f"this handle of session {self._session_id} is closed")

    def close(self) -> bool:
        """Refuse every later call, and tell whether it was open. The caller's batch is dropped."""
        if self._reservation and self._reservation.blocks_caller:
            self.release(self._reservation)
        if self.is_closed:
            return False
        with suppress(ConflictError):  # Another thread closed it while we waited.
            self.wait_to_write()
            self.is_closed = True
            return True
        return False

    def reserve(self, reservation: Scope) -> None:
        """Keep other writers out until `release`."""
        with self.mutex:
            self.wait_to_write()
            self._reservation = reservation

    def release(self, reservation: Scope) -> None:
        """End a reservation, whether or not it was granted."""
        with self.mutex:
            reservation.is_over = True
            if self._reservation is reservation:
                self._released.notify_all()
                self._reservation = None

    def renew(self) -> bool:
        """Start afresh in a forked child, and tell whether another thread was in a call."""
        was_in_use = not self.mutex.acquire(blocking=False)
        self._reservation, self.is_closed = None, self.is_closed or was_in_use
        self._make_mutex()
        return was_in_use

    def _make_mutex(self) -> None:
        self.mutex = RLock()
        self._released = Condition(self.mutex)
