"""Whatever a caller passes, a method either takes it or raises one of our own errors."""

import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import pytest

from kcode_session_history import SessionHistoryError, integration
from kcode_session_history.chatend import BoxOwner, PendingId, SessionKind, estimate_tokens
from tests.chatend.support import HALF_AN_EMOJI, METADATA, USER, log_in, nested, write_log

LOOP = []
LOOP.append(LOOP)
JUNK = [None, True, -1, 0, 2**64, 10**5000, 1.5, math.nan, "", " ", "\0", HALF_AN_EMOJI, b"\xff"]
JUNK += [[], [[]], (None,), {}, {1: 2}, {10**5000: 1}, {HALF_AN_EMOJI: 1}, {"type": []}, {1}]
JUNK += [object(), int, datetime(2027, 1, 1), LOOP, nested(3000), USER]

CONTENT = {"text": "a", "objects": ["a"], "metadata": {"a": 1}}
TIME = {"recorded_at": "now"}
SLOT = {"slot": "a", "name": "a", "content": CONTENT, "retired": False}
TOOL = {"kind": "tool", "tool_instance": "a", "slot": "a"}
CONFIGURED = {"type": "session_configured", "effective_context_tokens": 1, "kind": {"other": "a"}}
SESSION_CALLS = {
    "create_box": {"name": "a", "owner": TOOL, "content": CONTENT, **TIME},
    "update_box": {"box_id": 1, "content": "a", **TIME},
    "rename_box": {"box_id": 1, "name": "a"},
    "dehydrate_boxes": {"box_ids": [1]},
    "summarize_box": {"box_id": 1, "text": "a"},
    "rehydrate_box": {"box_id": 1},
    "retire_box": {"box_id": 1},
    "apply_box_representations": {"desired": {1: {"kind": "summarized", "text": "a"}}},
    "apply_tool_slots": {"tool_instance": "a", "slots": [SLOT], "layout_slots": ["a"]},
    "record": {"kind": CONFIGURED},
    "commit_events": {
        "events": [{"id": 3, "recordedAt": "", "kind": {"type": "box_retired", "box_id": 1}}]
    },
    "repair_unfinished_tools": TIME,
    "allocate_pending_node": TIME,
    "stage_object": {"data": b"", "media_type": "a", "file_name": "a", "transport": 1, **TIME},
    "read_object": {"pending_id": "pending:2"},
    "open_object": {"pending_id": "pending:2"},
    "mark_completed": {"session_object_id": "a"},
    "configure_context": {"kind": "telegram", "effective_context_tokens": 1},
}
STATE_CALLS = {
    "event": {"event_id": 1},
    "box_state": {"box_id": 1},
    "at": {"event_id": 1},
    "projection_with_new_boxes": {"boxes": [["a", USER, "a"]], "updates": {1: "a"}, **TIME},
    "projection_with_box_representations": {"desired": {1: {"kind": "dehydrated"}}},
}


def spoilt(good, top=True):
    """Give copies of some arguments, each with junk in one place at any depth."""
    if not top:
        yield from JUNK
    if isinstance(good, Mapping):
        for key, item in good.items():
            yield from ({**good, key: bad} for bad in spoilt(item, top=False))
    elif isinstance(good, list):
        for index, item in enumerate(good):
            yield from ([*good[:index], bad, *good[index + 1 :]] for bad in spoilt(item, top=False))


def try_all(function, good):
    function(**good)
    for arguments in spoilt(good):
        with suppress(SessionHistoryError):
            function(**arguments)


@pytest.mark.parametrize("method", SESSION_CALLS)
def test_a_session_refuses_junk_or_stores_something_that_replays(memory, monkeypatch, method):
    # Pydantic tells this hook about a `type` that cannot be printed, and then refuses it as usual.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)

    def start():
        session = memory.create_session(effective_context_tokens=100)
        session.create_box("a", USER, "")
        session.stage_object(b"", media_type="a/b")
        return session

    getattr(start(), method)(**SESSION_CALLS[method])
    session = start()
    for arguments in spoilt(SESSION_CALLS[method]):
        try:
            getattr(session, method)(**arguments)
        except SessionHistoryError:
            assert session.state.next_id == 3
        else:
            assert memory.open_session(session.id).state.events == session.state.events
            assert session.archive_bytes()
            session = start()


@pytest.mark.parametrize("method", STATE_CALLS)
def test_a_state_refuses_junk_and_stays_as_it_is(chat, method):
    chat.create_box("a", BoxOwner.SYSTEM, "")
    before = chat.state.to_dict(), chat.state.render()
    try_all(getattr(chat.state, method), STATE_CALLS[method])
    assert (chat.state.to_dict(), chat.state.render()) == before


def test_the_plain_functions_refuse_junk():
    try_all(estimate_tokens, {"text": "a"})
    try_all(PendingId.parse, {"text": "pending:1"})
    try_all(PendingId.from_event, {"event_id": 1})
    try_all(SessionKind.other, {"name": "a"})


def test_the_integration_functions_refuse_junk(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_log(tmp_path, [])
    metadata = {name: getattr(METADATA, name) for name in METADATA.__slots__}
    pricing = {"default_provider_model": "a", "estimator": lambda *_: None}
    header = integration.read_header(path).to_dict()
    archive = {"header": header, "events": [{"role": "pending-object", "text": "a"}]}

    def create(**arguments):
        log_in(tmp_path / "new").unlink(missing_ok=True)
        integration.create_session(**arguments).allocate_pending_node()

    def open_and_read(**arguments):
        integration.open_session(**arguments).archive_bytes()

    try_all(create, {"path": log_in(tmp_path / "new"), "metadata": metadata, "clock": None})
    try_all(open_and_read, {"path": path, "metadata": metadata, **pricing, "read_only": True})
    try_all(integration.read_header, {"path": path})
    try_all(integration.replay, {"metadata": METADATA, "log": archive, **pricing})
    try_all(integration.legacy_provider_cost_summary_for_archive, {"archive": archive, **pricing})
