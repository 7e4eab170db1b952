import pytest

from kcode_session_history import SessionHistory


@pytest.fixture
def scratch():
    """A session in memory, for rules that no store takes part in."""
    with SessionHistory.in_memory() as history:
        yield history.create_session(effective_context_tokens=200_000)
