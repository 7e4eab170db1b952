"""Replay is tolerant: it opens what Rust opens, and names what it cannot know."""

import json

import pytest

from kcode_session_history import (
    CorruptionError,
    SessionHistory,
    UnsupportedFormatError,
    integration,
)
from kcode_session_history.chatend import BoxOwner, BoxRepresentation, Note
from tests.chatend.support import (
    METADATA,
    SESSION_ID,
    USER,
    created,
    nested,
    raises,
    snapshot,
    stored,
    write_log,
    write_object,
)

DEEP = nested(123)
EXTRA = {"future": {"key": [1]}}
OBJECT = {"type": "pending_allocated", "resource": "object"}


def tool(kind, name, **more):
    key = "arguments" if kind == "tool_invoked" else "outcome"
    return stored({"type": kind, "tool_instance": "t", "tool_name": name, key: DEEP, **more})


ODD_LOGS = {
    "deep JSON": [
        created(metadata=DEEP),
        stored({"type": "note", "label": "", "value": DEEP}),
        stored({"type": "provider_receipt", "manifest_hash": "", "provider_data": DEEP}),
        stored({"type": "canonical_updated", "box_id": 1, "content": {"metadata": DEEP}}),
        stored({"type": "note", "label": "", "value": 10**305}),
        stored(OBJECT, "pending-object", transport=DEEP),
    ],
    "mismatched calls": [
        created(),
        tool("tool_completed", "never called"),
        tool("tool_completed", "never called", invocation_id="0"),
        tool("tool_invoked", "first", invocation_id="1"),
        tool("tool_invoked", "second", invocation_id="1"),
        tool("tool_completed", "wrong name", invocation_id="1"),
        tool("tool_invoked", "", invocation_id=None),
    ],
    "unknown keys": [
        created(owner={"kind": "user", "slot": "none of its business", **EXTRA}, **EXTRA),
        created(owner={"kind": "tool", "tool_instance": "", "slot": "", **EXTRA}),
        stored({"type": "box_dehydrated", "box_id": 2, **EXTRA}, **EXTRA) | EXTRA,
    ],
    "odd names": [
        created(""),
        created("two\nlines"),
        stored({"type": "box_renamed", "box_id": 1, "name": " "}),
        stored({"type": "box_summarized", "box_id": 2, "text": ""}),
    ],
    "odd order": [
        created(),
        stored({"type": "history_ingress_started"}),
        stored({"type": "session_configured", "effective_context_tokens": 0, "kind": "telegram"}),
    ],
    "stored IDs and other roles": [
        stored(json.loads(created()["text"])["kind"] | {"box_id": 1}, "tool-error"),
        stored({"type": "pending_allocated", "resource": "node", "pending_id": "pending:2"}),
        stored({"type": "note", "label": "", "value": None}, "object"),
    ],
}


@pytest.mark.parametrize("events", ODD_LOGS.values(), ids=ODD_LOGS)
def test_a_log_that_we_would_not_write_replays_previews_forks_and_archives(tmp_path, events):
    directory = write_log(tmp_path / "sessions" / "in-progress", events).parent
    if events[-1]["role"] == "pending-object":
        write_object(directory, len(events), b"data")
    with SessionHistory.open(tmp_path) as history:
        session = history.open_session(METADATA)
        state = session.state
        replayed = state.to_dict()["events"]
        assert len(replayed) == len(events)
        assert state.at(len(events)).events == state.events
        hidden = state.projection_with_box_representations({1: BoxRepresentation.DEHYDRATED})
        assert "rehydrate box 1" in hidden.render()
        assert "added" in state.projection_with_new_boxes([("a", USER, "added")]).render()
        assert json.loads(session.archive_bytes())["events"] == events

        fork = history.fork(SESSION_ID)
        assert history.stored_events(fork.id) == events
        fork.update_box(1, "new")
        history.finish(SESSION_ID)
        assert history.read(SESSION_ID).state.to_dict()["events"][: len(events)] == replayed
        assert history.stored_events(history.fork(SESSION_ID, at=len(events)).id) == events


def test_replay_ignores_the_tool_events_that_do_not_match(tmp_path):
    state = integration.replay(METADATA, write_log(tmp_path, ODD_LOGS["mismatched calls"]))
    assert [call.tool_name for call in state.unfinished_tools()] == ["first", ""]


def test_only_a_tool_owner_has_fields(tmp_path):
    state = integration.replay(METADATA, write_log(tmp_path, ODD_LOGS["unknown keys"]))
    assert [box.owner for box in state.active_boxes()] == [USER, BoxOwner.tool("", "")]


@pytest.mark.parametrize(
    "name", ["photo.png", "{", "[]", stored({"type": "source_terminated", "reason": ""})["text"]]
)
def test_an_upload_of_rusts_is_an_object_whatever_its_name(tmp_path, name):
    path = write_log(tmp_path, [{"role": "pending-object", "text": name}])
    write_object(tmp_path, 1, b"data", name.encode())
    session = integration.open_session(path, METADATA)
    assert session.read_object("pending:1") == b"data"
    assert (session.state.event(1).recorded_at, session.state.source_terminated) == ("", False)


@pytest.mark.parametrize(
    ("event", "unknown"),
    [
        (stored({"type": "canonical_advanced", "box_id": 1}), "type 'canonical_advanced'"),
        (stored({"type": "note", "label": ""}, contextEventVersion=2), "version 2"),
        (stored({"type": "note", "label": ""}, "narrator"), "role 'narrator'"),
        (created(owner={"kind": "robot"}), "owner 'robot'"),
        (stored({"type": "pending_allocated", "resource": "edge"}), "resource 'edge'"),
    ],
)
def test_an_event_from_the_future_is_named_and_never_cut_as_a_tail(tmp_path, event, unknown):
    path = write_log(tmp_path, [created()])
    early = integration.open_session(path, METADATA)
    write_log(tmp_path, [created(), event])
    before = snapshot(tmp_path)
    for call in (
        lambda: integration.open_session(path, METADATA),
        lambda: early.record(Note(label="a")),
        early.refresh,
    ):
        with raises(UnsupportedFormatError, f"event 2 of {SESSION_ID} has the unknown {unknown}"):
            call()
    assert snapshot(tmp_path) == before


def test_a_log_from_the_future_is_named(tmp_path):
    with pytest.raises(UnsupportedFormatError, match=r"0\.3\.0"):
        integration.open_session(write_log(tmp_path, [], formatVersion="0.3.0"), METADATA)


@pytest.mark.parametrize(
    ("event", "problem"),
    [
        (stored({"type": "box_retired", "box_id": 7}), "event 3 cannot be replayed: box 7 does"),
        (stored({"type": "box_retired", "box_id": 1}), "cannot retire box 1: it is retired"),
        (
            stored({"type": "tool_layout_changed", "tool_instance": "t", "box_ids": [1]}),
            "is not owned by",
        ),
        (stored(json.loads(created()["text"])["kind"] | {"box_id": 9}), "has the box ID 9"),
        (stored(OBJECT | {"resource": "node", "pending_id": "pending:9"}), "has the ID pending:9"),
        (stored({"type": "box_retired"}), "box_id: Field required"),
        ({"role": "user-message", "text": "not an envelope"}, "cannot be read"),
        (stored({"type": "note", "label": "", "value": nested(400)}), "cannot be read"),
        ([], "cannot be read"),
    ],
)
def test_an_event_that_has_no_meaning_is_damage(tmp_path, event, problem):
    path = write_log(tmp_path, [created(), stored({"type": "box_retired", "box_id": 1}), event])
    with pytest.raises(CorruptionError, match=problem):
        integration.open_session(path, METADATA)
