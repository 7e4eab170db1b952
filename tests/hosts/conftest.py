import pytest

from kcode_session_history import SessionHistory


@pytest.fixture(params=["files", "postgres"])
def location(request, tmp_path):
    """A store that several processes can share."""
    if request.param == "files":
        return str(tmp_path / "data")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def shared(location):
    with SessionHistory.open(location) as history:
        yield history
