import pytest
from click.testing import CliRunner

from kcode_session_history import SessionHistory
from kcode_session_history.cli import main


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def history(data):
    with SessionHistory.open(data) as history:
        yield history


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    monkeypatch.delenv("SESSION_HISTORY_DATA", raising=False)
    monkeypatch.delenv("SESSION_HISTORY_TOKEN", raising=False)


def invoke(arguments):
    # With colour on, click passes escape sequences through as it would to a terminal.
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, color=True)


@pytest.fixture
def run():
    """Runs a command that must succeed, and gives what it printed."""

    def run(*arguments):
        result = invoke(arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def refused():
    """Runs a command that must fail in one line, and gives that line."""

    def refused(*arguments):
        result = invoke(arguments)
        assert (result.exit_code != 0, result.stdout) == (True, "")
        (line,) = [it for it in result.stderr.splitlines() if not it.startswith("Warning: ")]
        assert line.isprintable()
        return line

    return refused
