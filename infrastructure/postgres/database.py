"""Runs statements, in the calling thread's transaction if it has one. It never retries."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from threading import Lock, local
from typing import Any
from weakref import WeakValueDictionary

import psycopg
from eventsourcing.postgres import PostgresDatastore
from psycopg.pq import TransactionStatus

from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.postgres.location import Location
from kcode_session_history.infrastructure.postgres.pool import Connection, Pool, storage_error

Row = tuple[Any, ...]


@dataclass(slots=True)
class Transaction:
    """One thread's open transaction, with its locks and rollback callbacks."""

    connection: Connection
    on_rollback: list[Callable[[], object]] = field(default_factory=list)
    locks: set[int] = field(default_factory=set)
    thread_locks: ExitStack = field(default_factory=ExitStack)


class _ThreadState(local):
    transaction: Transaction | None = None


class Database(PostgresDatastore):
    """One schema of one database. In a statement, `{schema}` stands for its name."""

    def __init__(self, location: Location, *, read_only: bool) -> None:
        # Skip the base constructor, which builds its own pool from only five parts of the URL. Set
        # just the attributes that `eventsourcing`'s recorder reads.
        self.schema = location.schema
        self.originator_id_type = "text"
        self.db_type_names = set()
        self.connections = Pool(location, read_only=read_only)
        self._thread = _ThreadState()
        self._thread_locks: WeakValueDictionary[int, Lock] = WeakValueDictionary()
        self._thread_locks_lock = Lock()

    @property
    def current(self) -> Transaction | None:
        """This thread's transaction."""
        return self._thread.transaction

    def register_type_adapters(self) -> None:
        """Do nothing: no statement of ours takes a composite type."""

    def run(self, statement: str, *parameters: object) -> int:
        """Run a statement, and return the number of rows that it changed."""
        with self.get_connection() as connection:
            return connection.raw.execute(self._qualified(statement), parameters).rowcount

    def rows(self, statement: str, *parameters: object) -> list[Row]:
        """Run a query."""
        with self.get_connection() as connection:
            cursor = connection.raw.execute(self._qualified(statement), parameters, binary=True)
            return cursor.fetchall()

    def value(self, statement: str, *parameters: object) -> Any:
        """Return the first value of a query's first row, or `None`."""
        rows = self.rows(statement, *parameters)
        return rows[0][0] if rows else None

    def script(self, statements: str) -> None:
        """Run several statements."""
        with self.get_connection() as connection:
            connection.script(self._qualified(statements).decode())

    @contextmanager
    def get_connection(self) -> Iterator[Connection]:
        transaction = self._thread.transaction
        connection = transaction.connection if transaction else self.connections.take()
        try:
            yield connection
        except psycopg.Error as error:
            raise storage_error(error) from error
        finally:
            if transaction is None:
                self.connections.give_back(connection)

    def lock_key(self, kind: str, name: str) -> int:
        """Return an advisory lock's key. It includes the schema, since keys are database-wide."""
        return _lock_key(self.schema, kind, name)

    @contextmanager
    def atomic(self, lock: int | None = None) -> Iterator[Transaction]:
        """Begin a transaction or join this thread's, and hold a lock until it ends."""
        if transaction := self._thread.transaction:
            if lock is not None:
                self.hold(lock)
            yield transaction
            return
        with self.get_connection() as connection:
            transaction = Transaction(connection)
            with transaction.thread_locks:
                try:
                    self._thread.transaction = transaction
                    locking = "" if lock is None else self._locking(transaction, lock)
                    connection.script(f"BEGIN; {locking}")
                    yield transaction
                    _commit(connection)
                except BaseException:
                    _roll_back(transaction)
                    raise
                finally:
                    self._thread.transaction = None

    def hold(self, lock: int) -> None:
        """Add a lock to this thread's transaction, if it has one.

        Call this before a statement that takes the advisory lock itself. A transaction with only
        the advisory lock would deadlock with a thread that has the thread lock and waits for it.
        """
        transaction = self._thread.transaction
        if transaction and lock not in transaction.locks:
            transaction.connection.script(self._locking(transaction, lock))

    def close(self) -> None:
        self.connections.close()

    def _locking(self, transaction: Transaction, lock: int) -> str:
        """Take the thread lock, and return the statement that takes the advisory lock."""
        # A lost connection frees the advisory lock, but our threads still share memory after that.
        with self._thread_locks_lock:
            thread_lock = self._thread_locks.setdefault(lock, Lock())
        transaction.thread_locks.enter_context(thread_lock)
        transaction.locks.add(lock)
        return f"SELECT pg_advisory_xact_lock({lock})"

    def _qualified(self, statement: str) -> bytes:
        return _qualify(statement, self.schema)


def _commit(connection: Connection) -> None:
    # The server would silently turn the COMMIT of a failed transaction into a rollback.
    if connection.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise StorageError("PostgreSQL: the transaction failed, and nothing of it was stored")
    connection.script("COMMIT")


def _roll_back(transaction: Transaction) -> None:
    for undo in transaction.on_rollback:
        undo()
    # Bypass psycopg, which would drop all prepared statements whenever a call is refused. If this
    # fails, the pool closes the connection, which also rolls back.
    with suppress(psycopg.Error):
        transaction.connection.pgconn.exec_(b"ROLLBACK")


@lru_cache(maxsize=1024)
def _qualify(statement: str, schema: str) -> bytes:
    return statement.replace("{schema}", f'"{schema}"').encode()


@lru_cache(maxsize=1024)
def _lock_key(*parts: str) -> int:
    digest = blake2b("/".join(parts).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
