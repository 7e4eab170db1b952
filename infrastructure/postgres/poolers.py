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
_GRACE_MILLISECONDS = 200
_ASK = b"SELECT pg_backend_pid()"


def is_behind_pooler(connection: Connection, location: Location) -> bool:
    """Tell whether a new connection goes through a pooler, and refuse one in transaction mode."""
    try:
        first = _server_of(connection)
        # A pooler gives its clients process IDs of its own.
        if first == connection.info.backend_pid:
            return False
        with closing(Connection.to(location)) as second:
            is_shared = _shares_sessions(connection, first, second)
    except psycopg.Error as error:
        raise storage_error(error) from None
    if is_shared:
        raise StorageError(
            "PostgreSQL: this address is a pooler in transaction mode, which cannot hold a claim. "
            "Connect to the server directly, or through a pooler in session mode"
        )
    return True


def _shares_sessions(first: Connection, its_server: int, second: Connection) -> bool:
    second.pgconn.send_query(_ASK)
    if not _has_answer(second, _WAIT_MILLISECONDS):
        # The pooler is full. If it shares its sessions, the first one now waits behind the second.
        if any(_server_of(first) != its_server for _ in range(_ROUNDS)):
            return True
        if not _has_answer(second, _GRACE_MILLISECONDS):
            return False
    other = _answer(second)
    pairs = [(first, its_server), (second, other)]
    return other == its_server or any(
        _server_of(connection) != server for connection, server in pairs for _ in range(_ROUNDS)
    )


def _server_of(connection: Connection) -> int:
    """Return the ID of the server process that answers."""
    connection.pgconn.send_query(_ASK)
    return _answer(connection)


def _has_answer(connection: Connection, milliseconds: int | None) -> bool:
    incoming = select.poll()
    incoming.register(connection.fileno(), select.POLLIN)
    while connection.pgconn.is_busy():  # A pooler may first send a notice about the wait.
        if not incoming.poll(milliseconds):
            return False
        connection.pgconn.consume_input()
    return True


def _answer(connection: Connection) -> int:
    _has_answer(connection, None)
    (result, *_) = iter(connection.pgconn.get_result, None)
    if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
        raise psycopg.errors.error_from_result(result)
    return int(result.get_value(0, 0) or 0)
