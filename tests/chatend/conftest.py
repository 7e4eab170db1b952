"""The rules of the domain do not depend on the store, so most tests use `chat`, in memory."""

from contextlib import contextmanager

import pytest

from kcode_session_history import SessionHistory
from tests.chatend.support import clock, raises


@pytest.fixture
def memory():
    with SessionHistory.in_memory(clock=clock) as history:
        yield history


@pytest.fixture
def chat(memory):
    return memory.create_session(effective_context_tokens=200_000)


@pytest.fixture
def refused(memory, chat):
    """Expects an error with this whole message, and that neither `chat` nor its log changes."""

    def everything():
        return chat.state.to_dict(), chat.state.unfinished_tools(), memory.stored_events(chat.id)

    @contextmanager
    def expect(error, message):
        before = everything()
        with raises(error, message):
            yield
        assert everything() == before

    return expect
