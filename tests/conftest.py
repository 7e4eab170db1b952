"""Fixtures that run a test on every store."""

import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from kcode_session_history import SessionHistory
from kcode_session_history.infrastructure.memory.store import MemoryStore

_RELAXED = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", derandomize=True, max_examples=50, **_RELAXED)
settings.register_profile("soak", derandomize=False, max_examples=2000, **_RELAXED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(params=["files", "memory"])
def open_history(request, tmp_path):
    """Opens one store again and again, as separate processes would. Takes `open`'s keywords."""
    memory = MemoryStore()

    def connect(*, read_only=False, **options):
        if request.param == "memory":
            history = SessionHistory(memory.connect(read_only=read_only), **options)
        else:
            history = SessionHistory.open(tmp_path / "data", read_only=read_only, **options)
        return stack.enter_context(history)

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def history(open_history):
    return open_history()


@pytest.fixture
def session(history):
    return history.create_session(effective_context_tokens=200_000)
