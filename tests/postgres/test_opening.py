"""URLs, first opens, and servers that cannot be had."""

import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import psycopg
import pytest

from kcode_session_history import (
    InvalidInputError,
    NotFoundError,
    SessionHistory,
    StorageError,
    UnsupportedFormatError,
)
from kcode_session_history.infrastructure.postgres.postgres_store import PostgresStore
from tests.postgres.cluster import scratch_schema, with_parameters


def refusal(kind, location):
    """Give all that a traceback of the refusal would show."""
    with pytest.raises(kind) as raised:
        SessionHistory.open(location)
    return "".join(traceback.format_exception(raised.value))


def test_workers_that_start_at_once_share_one_new_store(open_history):
    barrier = Barrier(6)

    def start(_):
        barrier.wait()
        return open_history().start(idempotency_id="once", effective_context_tokens=100)

    with ThreadPoolExecutor(6) as threads:
        started = list(threads.map(start, range(6)))
    assert len({it.value.id for it in started}) == 1
    assert sum(it.created for it in started) == 1


def test_two_schemas_share_neither_sessions_nor_the_lane(history, session, postgres_server):
    history.request_ingress(session.id)
    history.start_ingress(session.id)
    with scratch_schema(postgres_server) as url, SessionHistory.open(url) as other:
        assert other.summaries() == []
        other.finish(other.create_session(effective_context_tokens=100).id, timeout=0)
    assert history.receipts() == []


def test_reading_creates_nothing(open_history, sql):
    with pytest.raises(NotFoundError, match="no session history in the schema"):
        open_history(read_only=True)
    assert sql("SELECT current_schema()").fetchone() == (None,)


def test_a_store_of_a_later_format_is_refused(history, open_history, sql):
    sql("UPDATE session_history_format SET version = 99")
    with pytest.raises(UnsupportedFormatError, match="format 99"):
        open_history()


def test_a_table_in_the_way_is_left_alone(open_history, sql):
    (schema,) = sql("SHOW search_path").fetchone()
    sql(f"CREATE SCHEMA {schema}; CREATE TABLE receipts (total integer)")
    with pytest.raises(StorageError, match='"receipts" already exists'):
        open_history()
    tables = sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    assert tables.fetchall() == [("receipts",)]


def test_every_parameter_of_the_url_reaches_the_driver(postgres_url):
    url = with_parameters(postgres_url, options="-c%20lock_timeout%3D7s", keepalives_idle=77)
    store = PostgresStore(url)
    with store.database.get_connection() as connection:
        assert connection.info.get_parameters()["keepalives_idle"] == "77"
    assert store.database.value("SHOW lock_timeout") == "7s"
    store.close()


def test_a_commit_waits_for_the_disk_even_where_that_is_turned_off(postgres_url):
    store = PostgresStore(with_parameters(postgres_url, options="-c%20synchronous_commit%3Doff"))
    assert store.database.value("SHOW synchronous_commit") == "on"
    store.close()


def test_the_server_is_told_to_give_up_on_a_silent_host_after_25_seconds(postgres_url):
    store = PostgresStore(postgres_url)
    idle, interval, count = (
        int(store.database.value(f"SHOW tcp_keepalives_{name}"))
        for name in ("idle", "interval", "count")
    )
    store.close()
    assert idle + interval * count == 25


def test_access_follows_the_servers_rules(own_cluster):
    url = own_cluster.url
    assert "SSL" in refusal(StorageError, with_parameters(url, sslmode="require"))

    wrong = url.replace(own_cluster.password, "hunter2")
    shown = refusal(StorageError, wrong)
    assert "password authentication failed" in shown
    assert "hunter2" not in shown

    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE ROLE app LOGIN PASSWORD 'p@ss/1'; CREATE SCHEMA AUTHORIZATION app")
    as_app = url.replace(f"tester:{own_cluster.password}", "app:p%40ss%2F1")
    assert "permission denied" in refusal(StorageError, as_app)
    with SessionHistory.open(with_parameters(as_app, schema="app")) as history:
        assert history.finish(history.create_session(effective_context_tokens=100).id)


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_server_is_a_storage_error(listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        url = f"postgres://me:hunter2@127.0.0.1:{server.getsockname()[1]}/db?connect_timeout=2"
        shown = refusal(StorageError, url)
    assert ("timeout" if listening else "refused") in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    "location",
    [
        "postgresql://me:x@hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/x@127.0.0.1/db",
        "postgresql://me:hunter2%zz@127.0.0.1/db",
        "postgresql://me:hunter2%ff@127.0.0.1/db",
        "postgresql://me:hunter2\0@127.0.0.1/db",
        "postgresql://me:hunter2@[::1/db",
        "postgresql://127.0.0.1?password=x@hunter2",
        "postgresql://127.0.0.1/db?password=x&hunter2",
        "postgresql://me:hunter2@127.0.0.1/db?schema=a%22b",
        "postgresql://me:hunter2@127.0.0.1/db?schema=",
        "postgresql://me:hunter2@127.0.0.1/db?pool_size=0",
        "postgresql+asyncpg://me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        Path("postgresql://me:hunter2@127.0.0.1/db"),
    ],
    ids=ascii,
)
def test_a_bad_url_is_refused_unquoted_and_makes_no_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "hunter2" not in refusal(InvalidInputError, location)
    assert list(tmp_path.iterdir()) == []


def test_a_url_without_the_extra_names_the_extra(tmp_path):
    code = """
import sys
sys.modules["psycopg"] = None
from kcode_session_history import InvalidInputError, SessionHistory
try:
    SessionHistory.open("postgresql://127.0.0.1/db")
except InvalidInputError as error:
    print(error)
"""
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "pip install 'kcode-session-history[postgres]'" in shown
    assert list(tmp_path.iterdir()) == []
