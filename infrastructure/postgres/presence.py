"""Tracks liveness. A claimant is alive while its dedicated connection holds an advisory lock.

A process that loses that connection loses its claims, and continues under a new name.
"""

from contextlib import closing, suppress
from threading import Lock
from uuid import uuid4

from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.postgres.database import Database
from kcode_session_history.infrastructure.postgres.pool import Connection


class Presence:
    """Holds this store's claimant, and checks whether other claimants are alive."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._name: str | None = None
        self._connection: Connection | None = None
        self._lock = Lock()

    def claimant(self) -> str:
        # Get a connection before the lock: a thread waiting for it may hold the pool's last one.
        with self._database.atomic(), self._lock:
            if self._name is None or self.holder(self._name) is not Holder.US:
                self.close()
                name, self._connection = uuid4().hex, self._database.connections.connect()
                self._connection.script(f"SELECT pg_advisory_lock({self.lock_of(name)})")
                self._name = name
            return self._name

    def holder(self, claimant: str) -> Holder:
        if not self.is_alive(self.lock_of(claimant)):
            return Holder.DEAD
        # A forked child has its parent's name, but not its connection.
        ours = claimant == self._name and (connection := self._connection) and not connection.closed
        return Holder.US if ours else Holder.ANOTHER

    def is_alive(self, lock: int) -> bool:
        # Use a shared lock, so that concurrent checks never mistake each other for the holder.
        return not self._database.value("SELECT pg_try_advisory_xact_lock_shared($1::bigint)", lock)

    def close(self) -> None:
        """End this claimant, and return only once other processes can see that it is dead."""
        connection, self._connection, self._name = self._connection, None, None
        if connection:
            with closing(connection), suppress(StorageError):
                if connection.is_ready:
                    connection.script("SELECT pg_advisory_unlock_all()")

    def lock_of(self, claimant: str) -> int:
        """Return the advisory lock that a claimant holds while it lives."""
        return self._database.lock_key("claimant", claimant)
