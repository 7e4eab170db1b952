import pytest

from kcode_session_history import SessionHistory


@pytest.fixture
def shared(location):
    with SessionHistory.open(location) as history:
        yield history
