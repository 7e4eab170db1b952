"""The rules that every store follows."""

from contextlib import contextmanager
from functools import partial

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from kcode_session_history.stores import open_store
from kcode_session_history.testing import SessionHistoryMachine, StoreContract
from tests.postgres.cluster import scratch_schema


class TestPostgresStore(StoreContract):
    @pytest.fixture
    def connect(self, postgres_url):
        return partial(open_store, postgres_url)


def test_the_store_behaves_as_the_model_does(postgres_server):
    class OnPostgres(SessionHistoryMachine):
        @contextmanager
        def new_store(self):
            with scratch_schema(postgres_server) as url:
                yield partial(open_store, url)

    examples = settings(max_examples=settings().max_examples // 8)
    run_state_machine_as_test(OnPostgres, settings=examples)
