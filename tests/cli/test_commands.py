import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path
from uuid import UUID

import pytest

from kcode_session_history import Phase, SessionHistory, integration
from kcode_session_history.chatend import BoxOwner, Note, SessionKind, SessionMetadata
from kcode_session_history.cli import main
from kcode_session_history.cli.read_commands import PHASES
from tests.web.scenes import DATA, HOSTILE, chat, damage, fail, snapshot

RUST_CASES = sorted((DATA / "chatend").iterdir())


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], text=True, **options)


def test_list_shows_sessions_newest_first(history, data, run, monkeypatch):
    done = chat(history, "first")
    history.finish(done.id)
    live = chat(history, "When is\nhigh water?")
    monkeypatch.setenv("SESSION_HISTORY_DATA", str(data))
    _, newest, oldest = run("list").splitlines()
    assert re.fullmatch(rf"{live.id} +active +\S+Z +7 +When is high water\?", newest)
    assert oldest.split()[:2] == [done.id, "complete"]
    assert [it["id"] for it in json.loads(run("list", "--json", "--limit", 1))] == [live.id]
    assert json.loads(run("list", "--json", "--phase", "ingress_failed")) == []
    assert tuple(Phase) == PHASES


def test_list_names_a_damaged_session_and_goes_on(history, data, run):
    broken, _ = chat(history, "lost"), chat(history, "kept")
    damage(next(data.rglob(f"{broken.id}.session-log")))
    assert re.search(r"kept\n.*DAMAGED: .*checksum", run("list", "--data", data))


@pytest.mark.parametrize("completed", [False, True])
def test_show_and_events_give_a_session_as_of_any_event(history, data, run, refused, completed):
    session = chat(history, "When?")
    state, target = session.state.at(7), (session.id[:6], "--data", data)
    if completed:
        history.finish(session.id)
    before = snapshot(data)
    assert run("show", *target) == state.render() + "\n"
    for at in (0, 4):
        assert run("show", *target, "--at", at) == state.at(at).render() + "\n"
    assert json.loads(run("show", *target, "--json"))["context"]["staleBoxes"] == [3]
    assert "event 8 does not exist" in refused("show", *target, "--at", 8)
    assert json.loads(run("events", *target, "--json")) == state.to_dict()["events"]
    assert re.search(r"^4 .* box_summarized +box 3: Tide tables", run("events", *target), re.M)
    assert snapshot(data) == before


def test_show_takes_a_logs_metadata_from_the_control_file_beside_it(history, data, run, refused):
    session = chat(history, "When?")
    log, expected = next(data.rglob("*.session-log")), session.state.at(7).render() + "\n"
    assert run("show", log) == run("show", log, "--context-tokens", 5) == expected

    alone = shutil.copy(log, data.parent / "a copy (2).session-log")
    damage(log.with_suffix(".session-control"))
    for path in (alone, log):
        assert "--context-tokens" in refused("show", path)
        assert run("show", path, "--context-tokens", 4000) == expected
    ingress = run("show", alone, "--context-tokens", 4000, "--session-type", "history_ingress")
    assert ingress.endswith("max context size: 4000]\n")


@pytest.mark.parametrize("case", RUST_CASES, ids=lambda case: case.name)
def test_show_and_events_read_a_rust_log(case, run):
    log = next(case.rglob("*.session-log"))
    header = integration.read_header(log)
    metadata = SessionMetadata(header.session_id, SessionKind.CONVERSATION, header.created_at, 900)
    shown = json.loads(run("show", log, "--context-tokens", 900, "--json"))
    assert shown["chatendText"] == integration.replay(metadata, log).render()
    events = json.loads((case / "state.json").read_text())["chatend"]["events"]
    assert [line.split()[0] for line in run("events", log).splitlines()[1:]] == [
        str(event["id"]) for event in events
    ]


def test_show_does_not_guess_for_a_rust_store(run, refused):
    store = ("--data", DATA / "mixed-1/data")
    assert "--context-tokens" in refused("show", "b019", *store)
    assert "Be brief." in run("show", "b019", *store, "--context-tokens", 1000)
    assert "not kept in this store" in refused("show", "archive-1a", *store)


def test_a_file_that_is_no_log_is_named(history, data, tmp_path, refused):
    chat(history, "When?")
    damage(log := next(data.rglob("*.session-log")))
    (empty := tmp_path / "empty.session-log").touch()
    assert "checksum is wrong at offset" in refused("show", log)
    assert "not a session log" in refused("show", empty)
    assert "No such file" in refused("show", tmp_path / "\x1b[2J.session-log")


def test_stored_control_characters_never_reach_the_terminal(history, data, run):
    text = HOSTILE + "\x9b\x7f\u202e\0"
    session = chat(history, text)
    session.create_box("\x1b]0;title\x07", BoxOwner.SYSTEM, "", recorded_at=text)
    session.record(Note(label=text, value=text))
    for command in (["list"], ["show", session.id], ["events", session.id]):
        plain, as_json = run(*command, "--data", data), run(*command, "--data", data, "--json")
        assert "\\x1b[2J" in plain
        assert (plain + as_json).replace("\n", "").isprintable()
    assert text in json.loads(run("show", session.id, "--data", data, "--json"))["chatendText"]


def test_retry_queues_a_failed_session_and_no_other(history, data, run, refused):
    session = chat(history, "When?")
    assert "active" in refused("retry", session.id, "--data", data)
    fail(history, session.id)
    assert run("retry", session.id[:4], "--data", data) == f"{session.id} is ingress_pending\n"
    assert history.get(session.id).phase is Phase.INGRESS_PENDING


def test_diagram_draws_each_machine_and_lights_a_phase(history, data, run):
    session = chat(history, "When?")
    history.finish(session.id)
    assert "ingress_failed --> ingress_pending" in run("diagram")
    assert "hydrated --> retired" in run("diagram", "--machine", "box")
    assert run("diagram", session.id, "--data", data).endswith("class completed current\n")
    claim = {"source": "pending", "target": "processing", "trigger": "claim"}
    assert claim in json.loads(run("diagram", "--machine", "command", "--json"))["transitions"]


def test_a_prefix_must_name_one_session(data, refused):
    ids = iter([UUID(int=1), UUID(int=2)])
    with SessionHistory.open(data, ids=lambda: next(ids)) as history:
        chat(history, "one"), chat(history, "two")
    assert "2 sessions start with '0000'" in refused("show", "0000", "--data", data)
    assert "no session starts with '../x'" in refused("show", "../x", "--data", data)
    assert "empty" in refused("retry", "", "--data", data)


@pytest.mark.parametrize("command", ["list", "show a", "events a", "retry a", "diagram a"])
def test_a_mistyped_path_is_not_made_into_a_store(data, refused, command):
    assert "there is no session history at" in refused(*command.split(), "--data", data)
    assert not data.exists()
    assert "--data" in refused(*command.split())


@pytest.mark.parametrize("arguments", ["nothing", "--nothing", "show", "show a --at -1"])
def test_a_mistake_in_the_arguments_is_one_line(refused, arguments):
    assert refused(*arguments.split()).startswith("Error: ")


def test_help_loads_neither_the_library_nor_an_extra():
    code = """if True:
        import sys
        from kcode_session_history.cli import main
        main(["--help"], standalone_mode=False)
        assert not {"pydantic", "eventsourcing", "statemachine", "fastapi"} & set(sys.modules)
    """
    assert "serve" in python(code, capture_output=True, check=True).stdout


def test_long_work_shows_progress_on_a_terminal_only():
    code = """if True:
        import time
        from kcode_session_history.cli import _output
        _output._TICK_SECONDS = 0.01
        with _output.working("Reading"):
            time.sleep(0.2)
    """
    assert python(code, capture_output=True, check=True).stderr == ""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        python(code, stderr=terminal, check=True)
        assert re.fullmatch(rb"(\rReading: [0-9.]+ s)+\r\x1b\[K", shown.read(4096))


def test_a_terminal_that_lacks_a_character_gets_its_code(history, data):
    chat(history, "🌊")
    command = [sys.executable, "-m", "kcode_session_history", "list", "--data", data]
    listed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert b"\\U0001f30a" in listed


def test_the_manual_has_every_command_and_option():
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    names = [f"`{name}" for name in main.commands]
    options = [it for command in main.commands.values() for p in command.params for it in p.opts]
    missing = [it for it in (*names, *options) if it[0] in "`-" and it not in manual]
    assert missing == []


@pytest.mark.parametrize("command", ["list", "show", "events", "retry", "verify", "salvage"])
def test_a_url_in_the_wrong_place_is_not_quoted(history, data, refused, command):
    line = refused(command, "postgresql://app:secret@127.0.0.1/agents", "--data", data)
    assert "postgresql://..." in line
    assert "secret" not in line


def test_events_follow_prints_each_event_as_it_comes_until_the_end(history, data):
    session = history.create_session(effective_context_tokens=1000)
    program = [sys.executable, "-m", "kcode_session_history", "events", session.id[:8], "--follow"]
    with subprocess.Popen([*program, "--data", data], stdout=subprocess.PIPE, text=True) as process:
        for text in ("first", "\x1b[2Jsecond"):
            session.create_box("Said", BoxOwner.USER, text)
            assert text.replace("\x1b", "\\x1b") in process.stdout.readline()
        history.finish(session.id)
        assert process.wait(20) == 0
