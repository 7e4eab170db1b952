"""A pool that opens connections on demand, and closes them again when they have been idle.

We do not use `psycopg_pool`. It connects in the background, so a wrong password or a stopped server
shows up only as a timeout, and it needs a round trip to detect a dead connection.
"""

import os
import select
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from threading import Condition, Event, RLock, Thread
from typing import Any, Self
from weakref import WeakSet

import psycopg
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import DictRow, dict_row, tuple_row

from kcode_session_history.application.interruptions import this_thread
from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.postgres.location import Location

WAIT_SECONDS = 30
IDLE_SECONDS = 10.0
"""How long an idle connection is kept."""
POOLER_IDLE_SECONDS = 0.5
"""The same behind a pooler, where connecting is cheap and others wait for the server's."""

_TRIES_BESIDE_FORKS = 5

_SETTINGS = """
    SELECT set_config('application_name', 'session-history', false)
        WHERE current_setting('application_name') = '';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';

    -- The server drops a host that has vanished, and with it its claims and locks, after 25 s.
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000;

    -- Every query has an index. Force its use: a plan made for a small table is kept as it grows.
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan;
"""

_STAY = """
    SELECT set_config('idle_session_timeout', '0', false)
    WHERE current_setting('idle_session_timeout', true) <> '0'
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
    idle_since = 0.0
    after_loan: "Callable[[Connection], None] | None" = None
    """What becomes of it instead of going back to the pool."""
    _incoming: "select.poll"

    @classmethod
    def to(cls, location: Location) -> Self:
        """Connect, and change no setting."""
        # A child that was forked meanwhile has the socket without knowing of it, and would keep
        # our claims alive after our death. Closing ends the server's session for both of us.
        for _ in range(_TRIES_BESIDE_FORKS):
            ended = _forks["ended"]
            self = cls._open(location)
            if _forks["begun"] == ended:
                return self
            self.close()
        return cls._open(location)

    @classmethod
    def _open(cls, location: Location) -> Self:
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


class Loan:
    """Borrows a connection for a block, and turns psycopg's errors into ours."""

    __slots__ = ("_held", "_pool", "connection")

    def __init__(self, pool: "Pool") -> None:
        self._pool, self._held = pool, this_thread.held
        self.connection: Connection | None = None

    def __enter__(self) -> Connection:
        self._held[self] = self
        try:
            return self._pool.lend(self)
        except BaseException:
            self.release()
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.release()
        if isinstance(error, psycopg.Error):
            raise storage_error(error) from error

    def release(self) -> None:
        """Give the connection back."""
        self._pool.take_back(self)
        self._held.pop(self, None)


class Pool:
    """Lends out up to `pool_size` connections. After `close`, it keeps none between loans."""

    def __init__(self, location: Location, *, read_only: bool) -> None:
        self._location = location
        # A writer leaves the administrator's choice as it is.
        self._settings = _SETTINGS + "SET default_transaction_read_only = on;" * read_only
        self._closed = Event()
        self.idle_seconds = IDLE_SECONDS
        self.close_other_idle: Callable[[], bool] = lambda: False
        """Closes an idle connection from outside the pool, and tells whether that is still open."""
        self.reset()

    def reset(self) -> None:
        """Start with no connections."""
        self._idle: deque[Connection] = deque()
        self._loans: set[Loan] = set()
        self._lock = RLock()
        self._freed = Condition(self._lock)
        self._sweeper: Thread | None = None

    @property
    def is_idle(self) -> bool:
        """Whether no connection is lent out."""
        return not self._loans

    def set_aside(self, connection: Connection) -> None:
        """Take a connection out of the pool when its loan ends, until it is given to `dismiss`."""
        connection.after_loan = _stay_connected

    def dismiss(self, connection: Connection) -> None:
        """Free the locks of a connection that was set aside, and close it, once no loan has it."""
        with self._lock:
            if any(loan.connection is connection for loan in self._loans):
                connection.after_loan = _unlock_and_close
                return
        _unlock_and_close(connection)

    def lend(self, loan: Loan) -> Connection:
        """Give a loan its connection."""
        with self._lock:
            if not (self._has_room() or self._freed.wait_for(self._has_room, WAIT_SECONDS)):
                raise StorageError(
                    f"PostgreSQL: all {self._location.pool_size} connections stayed busy "
                    f"for {WAIT_SECONDS} s; raise pool_size in the URL"
                )
            self._loans.add(loan)
            while self._idle:
                loan.connection = self._idle.pop()
                if loan.connection.is_ready:
                    return loan.connection
                loan.connection.close()
        loan.connection = self.set_up(Connection.to(self._location))
        return loan.connection

    def take_back(self, loan: Loan) -> None:
        """End a loan. A connection that is not idle is closed, which rolls its transaction back."""
        connection = loan.connection
        if (
            connection
            and (status := connection.pgconn.transaction_status) != TransactionStatus.IDLE
        ):
            if status == TransactionStatus.ACTIVE:  # It may be waiting for a lock.
                with suppress(psycopg.Error):
                    connection.cancel_safe(timeout=1)
            connection.close()
        with self._lock:
            if connection and connection.after_loan:
                connection.after_loan(connection)
            self._freed.notify()
            self._loans.discard(loan)
            loan.connection = None
            if connection and not (connection.closed or connection.after_loan):
                self.keep(connection)
            self._keep_sweeping()

    def keep(self, connection: Connection) -> None:
        """Keep an idle connection for the next loan."""
        with self._lock:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
            if self._closed.is_set():
                self.close()
            self._keep_sweeping()

    def close(self) -> None:
        self._closed.set()
        self._close_idle(since=float("inf"))

    def set_up(self, connection: Connection) -> Connection:
        """Give a new connection our settings. If that fails, it is closed."""
        try:
            connection.script(self._settings)
        except BaseException:
            connection.close()
            raise
        return connection

    def _keep_sweeping(self) -> None:
        if self._sweeper is None and not self._closed.is_set():
            sweeper = Thread(target=self._sweep, name="session-history-pool", daemon=True)
            sweeper.start()
            self._sweeper = sweeper

    def _has_room(self) -> bool:
        return len(self._loans) < self._location.pool_size

    def _close_idle(self, since: float) -> None:
        with self._lock:
            while self._idle and self._idle[0].idle_since <= since:
                self._idle.popleft().close()

    def _sweep(self) -> None:
        """Close idle connections, for as long as any is open."""
        while not self._closed.wait(self.idle_seconds / 2):
            self._close_idle(since=time.monotonic() - self.idle_seconds)
            has_other = self.close_other_idle()
            with self._lock:
                if not (self._idle or self._loans or has_other):
                    self._sweeper = None
                    return


def _stay_connected(connection: Connection) -> None:
    with suppress(StorageError):
        connection.script(_STAY)


def _unlock_and_close(connection: Connection) -> None:
    with closing(connection), suppress(StorageError):
        if connection.is_ready:
            connection.script("SELECT pg_advisory_unlock_all()")


_connections: WeakSet[Connection] = WeakSet()
_forks = Counter[str]()


def _disown_connections() -> None:
    """Keep a forked child from talking on its parent's sockets, or keeping its claims alive."""
    _forks.clear()
    with open(os.devnull, "rb") as nothing:
        for connection in _connections:
            with suppress(psycopg.Error):
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
                connection.close()


os.register_at_fork(
    before=partial(_forks.update, ["begun"]),
    after_in_parent=partial(_forks.update, ["ended"]),
    after_in_child=_disown_connections,
)
