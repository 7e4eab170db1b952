"""A pool that opens connections on demand and then keeps them.

We do not use `psycopg_pool`. It connects in the background, so a wrong password or a stopped server
shows up only as a timeout, and it needs a round trip to detect a dead connection.
"""

import os
import select
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Self
from weakref import WeakSet

import psycopg
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import DictRow, dict_row, tuple_row

from kcode_session_history.domain.errors import ConflictError, StorageError
from kcode_session_history.infrastructure.postgres.location import Location

WAIT_SECONDS = 30

_SETTINGS = """
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';

    -- The server drops a host that has vanished, and with it its claims and locks, after 25 s.
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000;
    SELECT set_config('idle_session_timeout', '0', false)
        WHERE current_setting('idle_session_timeout', true) <> '0';

    -- Every query has an index. Force its use: a plan made for a small table is kept as it grows.
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan;
"""


def storage_error(error: psycopg.Error) -> StorageError:
    """Convert a psycopg error, leaving out the server's details, which can quote stored data."""
    problem = error.diag.message_primary or " ".join(str(error).split())
    return StorageError(f"PostgreSQL: {problem}")


class _BinaryCursor(psycopg.Cursor[Any]):
    def __init__(self, connection: psycopg.Connection[Any], **options: Any) -> None:
        super().__init__(connection, **options)
        self.format = Format.BINARY


class Connection(psycopg.Connection[DictRow]):
    """Serves `eventsourcing`'s queries with `cursor()`, and ours with the one cursor `raw`."""

    raw: psycopg.RawCursor[tuple[Any, ...]]
    _incoming: "select.poll"

    @classmethod
    def to(cls, location: Location, *, read_only: bool) -> Self:
        try:
            self = cls.connect(
                autocommit=True,
                row_factory=dict_row,
                cursor_factory=_BinaryCursor,
                **location.parameters,
            )
        except psycopg.Error as error:
            # The cause is left out because it carries the connection, password and all.
            raise storage_error(error) from None
        except UnicodeError:
            raise StorageError("PostgreSQL: the host's name is not valid") from None
        _connections.add(self)
        self.raw = psycopg.RawCursor(self, row_factory=tuple_row)
        self._incoming = select.poll()
        self._incoming.register(self.fileno(), select.POLLIN)
        try:
            self.script(f"{_SETTINGS} SET default_transaction_read_only = {read_only}")
        except BaseException:
            self.close()
            raise
        return self

    def script(self, statements: str) -> None:
        """Run statements that have no parameters, in one round trip."""
        try:
            self.raw.execute(statements.encode(), prepare=False)
        except psycopg.Error as error:
            raise storage_error(error) from error

    @property
    def is_ready(self) -> bool:
        """Whether it is idle and still open. Unrequested input means the server is closing it."""
        idle = self.pgconn.transaction_status == TransactionStatus.IDLE
        return idle and not self._incoming.poll(0)


class Pool:
    """Lends out up to `pool_size` connections."""

    def __init__(self, location: Location, *, read_only: bool) -> None:
        self._location = location
        self._read_only = read_only
        self._closed = False
        self._idle: deque[Connection] = deque()
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(location.pool_size):
            self._permits.put(None)

    def connect(self) -> Connection:
        """Open a connection outside the pool. The caller must close it."""
        if self._closed:
            raise ConflictError("the session history is closed")
        return Connection.to(self._location, read_only=self._read_only)

    def take(self) -> Connection:
        try:
            self._permits.get(timeout=WAIT_SECONDS)
        except Empty:
            raise StorageError(
                f"PostgreSQL: all {self._location.pool_size} connections stayed busy "
                f"for {WAIT_SECONDS} s; raise pool_size in the URL"
            ) from None
        try:
            while connection := self._pop():
                if connection.is_ready:
                    return connection
                connection.close()
            return self.connect()
        except BaseException:
            self._permits.put(None)
            raise

    def give_back(self, connection: Connection) -> None:
        if connection.pgconn.transaction_status == TransactionStatus.IDLE:
            self._idle.append(connection)
        else:
            connection.close()
        self._permits.put(None)
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        while connection := self._pop():
            connection.close()

    def _pop(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


_connections: WeakSet[Connection] = WeakSet()


def _disown_connections() -> None:
    """Keep a forked child from talking on its parent's sockets, or keeping its claims alive."""
    with open(os.devnull, "rb") as nothing:
        for connection in _connections:
            with suppress(psycopg.Error):
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
                connection.close()


os.register_at_fork(after_in_child=_disown_connections)
