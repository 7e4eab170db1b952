from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from kcode_session_history import SessionHistory
from kcode_session_history.http import Listener, create_app


@pytest.fixture
def client(history):
    """A client of the application, on every store."""
    with TestClient(create_app(history, allow_anonymous=True)) as client:
        yield client


@pytest.fixture
def files(tmp_path):
    with SessionHistory.open(tmp_path / "data") as history:
        yield history


@pytest.fixture
def memory():
    with SessionHistory.in_memory() as history:
        yield history


@pytest.fixture
def serve():
    """Runs an application on a real loopback socket, and gives its URL."""

    def start(app, **settings):
        listener = stack.enter_context(Listener("127.0.0.1", 0, **settings))
        stack.enter_context(listener.running(app))
        return listener.url

    with ExitStack() as stack:
        yield start
