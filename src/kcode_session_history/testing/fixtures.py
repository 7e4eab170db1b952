"""The pytest plugin. It loads nothing else until one of its fixtures is used."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import kcode_session_history as library
from kcode_session_history import testing

if TYPE_CHECKING:
    from kcode_session_history import SessionHistory
    from kcode_session_history.testing import FakeClock, RepeatableIds


@pytest.fixture
def session_history_clock() -> FakeClock:
    """The `FakeClock` of this test's session histories."""
    return testing.FakeClock()


@pytest.fixture
def session_history_ids() -> RepeatableIds:
    """The `RepeatableIds` of this test's session histories."""
    return testing.RepeatableIds()


@pytest.fixture
def session_history_path(tmp_path: Path) -> Path:
    """The data directory of `session_history_files`, to open it a second time."""
    return tmp_path / "session-history"


@pytest.fixture
def session_history_memory(
    session_history_clock: FakeClock, session_history_ids: RepeatableIds
) -> Iterator[SessionHistory]:
    """An empty `SessionHistory` in memory."""
    with library.SessionHistory.in_memory(
        clock=session_history_clock, ids=session_history_ids
    ) as history:
        yield history


@pytest.fixture
def session_history_files(
    session_history_path: Path, session_history_clock: FakeClock, session_history_ids: RepeatableIds
) -> Iterator[SessionHistory]:
    """An empty `SessionHistory` in a temporary directory."""
    with library.SessionHistory.open(
        session_history_path, clock=session_history_clock, ids=session_history_ids
    ) as history:
        yield history


@pytest.fixture(params=["memory", "files"])
def session_history_each(request: pytest.FixtureRequest) -> SessionHistory:
    """An empty `SessionHistory`. The test runs twice: in memory, and on files."""
    history: SessionHistory = request.getfixturevalue(f"session_history_{request.param}")
    return history
