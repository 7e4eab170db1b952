"""Tracks liveness. A claimant is alive while its dedicated connection holds an advisory lock.

A process that loses that connection loses its claims, and continues under a new name.
"""

import time
from collections.abc import Callable
from threading import RLock
from uuid import uuid4

from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.infrastructure.postgres.database import Database
from kcode_session_history.infrastructure.postgres.pool import Connection


class Presence:
    """Holds this store's claimant, and checks whether other claimants are alive."""

    def __init__(self, database: Database, has_claims: Callable[[], bool]) -> None:
        self._database, self._has_claims = database, has_claims
        database.connections.close_other_idle = self._close_if_idle
        self.reset()

    def reset(self) -> None:
        """Start with no claimant."""
        self._name: str | None = None
        self._connection: Connection | None = None
        self._last_needed = 0.0
        self._lock = RLock()

    def claimant(self) -> str:
        # Get a connection before the lock: a thread waiting for it may hold the pool's last one.
        with self._database.atomic() as transaction, self._lock:
            if self._name is None or self.holder(self._name) is not Holder.US:
                self.close()
                # Not a new connection: behind a full pooler, it would wait for the very threads
                # that wait for us.
                name, self._connection = uuid4().hex, transaction.connection
                self._database.connections.set_aside(self._connection)
                self._connection.script(f"SELECT pg_advisory_lock({self._lock_of(name)})")
                self._name = name
            self._last_needed = time.monotonic()
            return self._name

    def holder(self, claimant: str) -> Holder:
        # Use a shared lock, so that concurrent checks never mistake each other for the holder.
        lock = self.lock_to_check(claimant)
        if lock and self._database.value(
            "SELECT pg_try_advisory_xact_lock_shared($1::bigint)", lock
        ):
            return Holder.DEAD
        return Holder.US if claimant == self._name else Holder.ANOTHER

    def lock_to_check(self, claimant: str) -> int | None:
        """Return the lock that shows a claimant alive, unless this very transaction holds it."""
        transaction = self._database.current
        is_here = transaction and transaction.connection is self._connection
        return None if is_here and claimant == self._name else self._lock_of(claimant)

    def close(self) -> None:
        """End this claimant, and return only once other processes can see that it is dead."""
        with self._lock:
            self._name = None
            if self._connection:
                self._database.connections.dismiss(self._connection)
                self._connection = None

    def _lock_of(self, claimant: str) -> int:
        return self._database.lock_key("claimant", claimant)

    def _close_if_idle(self) -> bool:
        pool = self._database.connections
        with self._lock:
            # A transaction that is under way may be making a claim, or may fail to end one.
            if self._has_claims():
                self._last_needed = time.monotonic()
            elif pool.is_idle and time.monotonic() - self._last_needed > pool.idle_seconds:
                self.close()
            return self._connection is not None
