import pytest

from kcode_session_history import SessionHistory
from kcode_session_history.testing.clock import FakeClock


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def history(open_history, clock):
    return open_history(clock=clock)


@pytest.fixture
def other(open_history, clock):
    """A second worker on the store of `history`."""
    return open_history(clock=clock)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def on_files(data, clock):
    """A history for the tests that look at its files."""
    with SessionHistory.open(data, clock=clock) as history:
        yield history
