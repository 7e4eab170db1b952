"""Who is alive: a claimant lives while a connection of its own holds an advisory lock.

A process can outlive that connection. It then goes on under a new name, and the sessions that it
had claimed under the old one are fenced, so that it cannot write behind their next claimer.
"""

from contextlib import closing, suppress
from threading import Lock
from typing import NamedTuple
from uuid import uuid4

from kcode_session_history.application.ports.catalog import Listing
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import Phase
from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.postgres.database import Database
from kcode_session_history.infrastructure.postgres.pool import Connection


class Claim(NamedTuple):
    """A claim of ours: on a command, or else on the session's ingress."""

    lock: int
    command_id: str | None

    def is_done(self, listing: Listing) -> bool:
        """Tell whether the claimed work needs no worker any more."""
        if self.command_id is None:
            return listing.record.phase not in (Phase.INGRESS_PENDING, Phase.INGRESS_IN_PROGRESS)
        return listing.command_head is None or listing.command_head.id != self.command_id


class Claims:
    """This store's claimant, and the sessions on which it has, or has lost, a claim."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._name: str | None = None
        self._presence: Connection | None = None
        self._presence_lock = Lock()
        self._claims: dict[str, Claim] = {}

    def claimant(self) -> str:
        # The connection first: whoever waits for the lock may hold the pool's last one.
        with self._database.atomic(), self._presence_lock:
            if self._name is None or self.holder(self._name) is not Holder.US:
                self.close()
                name, self._presence = uuid4().hex, self._database.connections.connect()
                self._presence.script(f"SELECT pg_advisory_lock({self._lock_of(name)})")
                self._name = name
            return self._name

    def holder(self, claimant: str) -> Holder:
        if not self.is_alive(self._lock_of(claimant)):
            return Holder.DEAD
        # A forked child has its parent's name, but not its connection.
        ours = claimant == self._name and (presence := self._presence) and not presence.closed
        return Holder.US if ours else Holder.ANOTHER

    def is_alive(self, lock: int) -> bool:
        # Shared, so that those who ask never look like the holder to each other.
        return not self._database.value("SELECT pg_try_advisory_xact_lock_shared($1::bigint)", lock)

    def on(self, session_id: str) -> Claim | None:
        """Give the claim that must be alive for us to write to a session's log."""
        return self._claims.get(session_id)

    def follow(self, listing: Listing) -> None:
        """Note the claim that we are making, or giving back, in this transaction."""
        session_id, claim = listing.record.id, self._ours(listing)
        known = self._claims.get(session_id)
        if claim == known:
            return
        with self._database.atomic() as transaction:
            if claim:
                transaction.on_commit.append(lambda: self._claims.update({session_id: claim}))
            elif known and self.is_alive(known.lock):
                transaction.on_commit.append(lambda: self.forget(session_id))

    def forget(self, session_id: str) -> None:
        self._claims.pop(session_id, None)

    def close(self) -> None:
        """Die, and do not return before the others can see it."""
        presence, self._presence, self._name = self._presence, None, None
        if presence:
            with closing(presence), suppress(StorageError):
                if presence.is_ready:
                    presence.script("SELECT pg_advisory_unlock_all()")

    def _ours(self, listing: Listing) -> Claim | None:
        name, head = self._name, listing.command_head
        if name and listing.record.claimed_by == name:
            return Claim(self._lock_of(name), None)
        if name and head and head.claimed_by == name:
            return Claim(self._lock_of(name), head.id)
        return None

    def _lock_of(self, claimant: str) -> int:
        return self._database.lock_key("claimant", claimant)
