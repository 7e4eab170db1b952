from contextlib import ExitStack

import psycopg
import pytest

from kcode_session_history import SessionHistory
from kcode_session_history.infrastructure.postgres.location import Location
from tests.conftest import needing_postgres
from tests.postgres.cluster import Cluster, with_parameters
from tests.waiting import eventually


@pytest.fixture
def open_history(postgres_url):
    """As in the other tests, but on PostgreSQL only. `name` marks a history's connections."""

    def connect(name="history", **options):
        url = with_parameters(postgres_url, application_name=f"{schema}-{name}")
        return stack.enter_context(SessionHistory.open(url, **options))

    schema = Location.parse(postgres_url).schema
    with ExitStack() as stack:
        yield connect


@pytest.fixture
def sql(postgres_server, postgres_url):
    """Runs a statement among the store's tables, as an administrator would."""
    with psycopg.connect(postgres_server, autocommit=True) as connection:
        connection.execute(f"SET search_path = {Location.parse(postgres_url).schema}")
        yield connection.execute


@pytest.fixture
def disconnect(sql):
    """Has the server end every connection of one history."""

    def disconnect(name):
        def end_all():
            return sql(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE application_name = current_schema() || '-' || %s",
                [name],
            ).fetchall()

        assert end_all()
        eventually(lambda: not end_all())

    return disconnect


@pytest.fixture
def own_cluster():
    """A server that the test may stop."""
    with needing_postgres(), Cluster(fsync=False) as cluster:
        yield cluster
