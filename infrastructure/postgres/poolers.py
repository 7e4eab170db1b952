"""Finds out whether a pooler stands before the server, and whether it keeps sessions apart.

A claim is a lock of one server session, and so are our settings. A pooler in transaction mode hands
that session to other clients, so it is refused before any setting is changed.
"""

import select
from contextlib import closing

import psycopg

from kcode_session_history.domain.errors import StorageError
from kcode_session_history.infrastructure.postgres.location import Location
from kcode_session_history.infrastructure.postgres.pool import Connection, storage_error

_ROUNDS = 3
_WAIT_MILLISECONDS = 2000


def is_behind_pooler(connection: Connection, location: Location) -> bool:
    """Tell whether a new connection goes through a pooler, and refuse one in transaction mode."""
    try:
        first = _server_of(connection)
        # A pooler gives its clients process IDs of its own.
        if first == connection.info.backend_pid:
            return False
        with closing(Connection.to(location)) as second:
            # If the second one has to wait while the first is idle, each has a session to itself.
            other = _server_of(second, _WAIT_MILLISECONDS)
            is_shared = other == first or any(
                _server_of(it) != server
                for it, server in ((connection, first), (second, other))
                for _ in range(_ROUNDS if server else 0)
            )
    except psycopg.Error as error:
        raise storage_error(error) from None
    if is_shared:
        raise StorageError(
            "PostgreSQL: this address is a pooler in transaction mode, which cannot hold a claim. "
            "Connect to the server directly, or through a pooler in session mode"
        )
    return True


def _server_of(connection: Connection, wait: int | None = None) -> int | None:
    """Return the ID of the server process that answers, or `None` if none does in time."""
    connection.pgconn.send_query(b"SELECT pg_backend_pid()")
    answer = select.poll()
    answer.register(connection.fileno(), select.POLLIN)
    if not answer.poll(wait):
        return None
    (result, *_) = iter(connection.pgconn.get_result, None)
    if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
        raise psycopg.errors.error_from_result(result)
    return int(result.get_value(0, 0) or 0)
