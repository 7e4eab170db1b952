"""The example, the demo, and the manual's diagrams."""

import runpy
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from kcode_session_history.cli import main
from kcode_session_history.machines import MACHINES
from tests.lifecycle.support import active, command, stop

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "orchestrator.py"))


def test_the_example_answers_stops_ends_and_archives(capsys):
    EXAMPLE["main"]()
    assert capsys.readouterr().out.splitlines() == [
        "turn 1: {'reply': 'Low tide is at 12:31.'}",
        "turn 2: {'stopped': True}",
        "archived: ['User message', 'Reply', 'User message', 'Memory', 'Memory']",
    ]


def test_the_example_repeats_no_message_after_a_failed_turn(history):
    id = active(history)
    stop(history, id)
    command(history, id, payload={"text": "Hello"})
    EXAMPLE["Orchestrator"](history, lambda prompt: 1 / 0).step()
    assert history.command_heads()[0].last_error == "ZeroDivisionError: division by zero"
    EXAMPLE["Orchestrator"](history, EXAMPLE["scripted_model"]).step()
    assert [box.name for box in history.read(id).state.boxes.values()] == ["User message", "Reply"]
    assert history.command_heads() == history.stop_heads() == []


def test_the_demo_goes_on_to_completion_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = CliRunner().invoke(main, ["demo"])
    assert result.exit_code == 0, result.output
    for shown in ("summarized | stale]", "Object provided: pending:7", "phase    complete"):
        assert shown in result.output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", MACHINES)
def test_the_manuals_diagrams_are_current(name):
    machine, page = MACHINES[name], "concepts" if name == "box" else "machines"
    block = f"```mermaid\n{format(machine, 'mermaid').rstrip()}\n```"
    assert block in (ROOT / "docs" / f"{page}.md").read_text(), f"replace it with:\n{block}"
