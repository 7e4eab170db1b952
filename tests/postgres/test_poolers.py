"""Behind real PgBouncer, and under an administrator's settings."""

import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Barrier, Event
from urllib.parse import urlsplit

import psycopg
import pytest

from kcode_session_history import SessionHistory, StorageError
from kcode_session_history.application import own_claims
from kcode_session_history.infrastructure.postgres import poolers
from tests.conftest import needing_postgres
from tests.lifecycle.support import active, command
from tests.postgres.cluster import NoPostgresError, with_parameters
from tests.waiting import eventually


@contextmanager
def pgbouncer(url, **settings):
    """Start PgBouncer before a server, and yield the same URL with its port."""
    with needing_postgres():
        if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
            raise NoPostgresError("PgBouncer is not installed")
    server = urlsplit(url)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    lines = [
        "[databases]",
        f"* = host={server.hostname} port={server.port}",
        "[pgbouncer]\nauth_type = md5\nauth_file = users",
        *(f"{name} = {value}" for name, value in settings.items()),
    ]

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "users").write_text(f'"{server.username}" "{server.password}"\n')
        Path(directory, "settings").write_text("\n".join(lines))
        user = {"user": "postgres"} if os.geteuid() == 0 else {}  # It refuses to run as root.
        if user:
            shutil.chown(directory, "postgres")
        with subprocess.Popen([program, "--quiet", "settings"], cwd=directory, **user) as process:
            try:
                eventually(is_listening)
                yield url.replace(f"{server.hostname}:{server.port}/", f"127.0.0.1:{port}/")
            finally:
                process.kill()


def changed_settings(url):
    with psycopg.connect(url.partition("?")[0], autocommit=True) as connection:
        return connection.execute(
            "SELECT name FROM pg_settings WHERE source = 'session'"
        ).fetchall()


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize("in_turn", [0, 1])
def test_a_pooler_that_shares_sessions_is_refused_and_left_as_it_was(
    postgres_url, mode, in_turn, read_only
):
    SessionHistory.open(postgres_url).close()
    with pgbouncer(postgres_url, pool_mode=mode, server_round_robin=in_turn) as url:
        before = changed_settings(url)
        with ThreadPoolExecutor(2) as pool:  # Two server connections come of this.
            list(pool.map(sleep_on, [url, url]))
        with pytest.raises(StorageError, match="pooler in transaction mode"):
            SessionHistory.open(url, read_only=read_only)
        assert [changed_settings(url) for _ in range(2)] == [before] * 2


def sleep_on(url):
    with psycopg.connect(url.partition("?")[0], autocommit=True) as connection:
        connection.execute("SELECT pg_sleep(0.1)")


def test_in_session_mode_idle_connections_go_back_to_the_pooler(postgres_url):
    def hold_a_connection(history):
        with history._backend.store.transaction():
            together.wait(20)

    together = Barrier(20)
    with pgbouncer(postgres_url, query_wait_timeout=15) as url, ExitStack() as stack:
        first, second, third = (stack.enter_context(SessionHistory.open(url)) for _ in range(3))
        head = command(third, active(third))
        with ThreadPoolExecutor(20) as pool:  # That is all that the pooler has.
            list(pool.map(hold_a_connection, [first, second] * 10))
        with third.processing(head.id) as claim:
            # The claim's own connection is not idle, however long the block takes.
            eventually(lambda: not third._backend.store.database.connections._idle)
            assert first.claimable_commands() == []
            claim.outcome = "done"
        eventually(lambda: third._backend.store._presence._connection is None)
        with third.processing(command(third, head.conversation_id).id):
            assert first.get_command(head.id).outcome == "done"


def test_an_administrators_read_only_setting_holds(postgres_url):
    SessionHistory.open(postgres_url).close()
    url = with_parameters(postgres_url, options="-cdefault_transaction_read_only%3Don")
    with SessionHistory.open(url) as history, pytest.raises(StorageError, match="read-only"):
        active(history)


def test_a_claim_is_freed_after_its_release_timed_out(postgres_url, sql, monkeypatch):
    def fail_while_the_table_is_locked():
        with history.processing(head.id):
            sql("BEGIN; LOCK control_events")

    monkeypatch.setattr(own_claims, "RETRY_SECONDS", 0.05)
    url = with_parameters(postgres_url, options="-cstatement_timeout%3D300")
    with SessionHistory.open(postgres_url) as other, SessionHistory.open(url) as history:
        head = command(other, active(other))
        with pytest.raises(StorageError, match="timeout"):
            fail_while_the_table_is_locked()
        sql("ROLLBACK")
        assert eventually(other.claimable_commands)[0].id == head.id


def test_a_pooler_that_shares_sessions_is_refused_while_it_is_full(postgres_url, monkeypatch):
    def keep_busy():
        with psycopg.connect(url.partition("?")[0], autocommit=True) as connection:
            while not done.is_set():
                connection.execute("SELECT pg_sleep(0.3)", prepare=False)
                busy.set()

    monkeypatch.setattr(poolers, "_WAIT_MILLISECONDS", 50)
    busy, done = Event(), Event()
    with (
        pgbouncer(postgres_url, pool_mode="transaction", default_pool_size=1) as url,
        ThreadPoolExecutor(1) as pool,
    ):
        before = changed_settings(url)
        pool.submit(keep_busy)
        busy.wait(10)
        try:
            with pytest.raises(StorageError, match="pooler in transaction mode"):
                SessionHistory.open(url)
        finally:
            done.set()
        assert changed_settings(url) == before


def test_many_threads_make_their_first_claims_behind_a_full_pooler(postgres_url):
    def take_a_turn(history):
        head = command(history, active(history))
        together.wait(20)
        with history.processing(head.id):
            return head.id

    together = Barrier(8)
    with (
        pgbouncer(postgres_url, default_pool_size=4, query_wait_timeout=15) as url,
        SessionHistory.open(url) as first,
        SessionHistory.open(url) as second,
        ThreadPoolExecutor(8) as pool,
    ):
        done = list(pool.map(take_a_turn, [first, second] * 4))
        assert {first.get_command(it).status for it in done} == {"complete"}
