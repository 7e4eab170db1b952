"""Odd input comes back exactly; bad input gets a typed error and changes nothing."""

import json
from contextlib import suppress
from functools import reduce
from itertools import product

import pytest

from kcode_session_history import (
    CompletionReceipt,
    InvalidInputError,
    NotFoundError,
    SessionHistory,
    SessionHistoryError,
)
from tests.lifecycle.support import (
    SIZE,
    active,
    claimed,
    command,
    everything,
    fail,
    files_of,
    refused,
    stop,
)

ODD = "a\0b\x85c\u2028d\re\n😀"


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


def test_odd_text_and_numbers_survive_the_journal_and_the_receipts(history, open_history):
    value = {ODD: ODD, "z": [2**64, 1.0, 1, True, -0.0], "a": nested(90)}
    source = {"idempotency_id": ODD, "text": ODD, "source_session_type": ODD, **SIZE}
    id = active(history, state=value)
    command(history, id, ODD, payload=value)
    queued = history.enqueue_ingress(**source, metadata=value).value.id
    history.open_session(history.start_ingress(queued).id).seal()
    history.complete(queued, CompletionReceipt(session_object_id=ODD))

    other = open_history()
    (turn,), (receipt,) = other.commands(id), other.receipts()
    state = {key: other.get(id).state[key] for key in value}
    for found in (turn.payload, state, receipt.ingress_source["metadata"]):
        assert json.dumps(found) == json.dumps(value)
    assert turn.kind == receipt.session_type == other.get(ODD).id == ODD
    assert not other.enqueue_ingress(**source).created


def test_what_a_caller_does_to_a_value_afterwards_changes_nothing(history):
    id, payload = active(history), {"items": [1]}
    turn = command(history, id, payload=payload)
    payload["items"].append(2)
    turn.to_dict()["payload"]["items"].append(3)
    with pytest.raises(TypeError):
        turn.payload["items"].append(4)
    assert history.get_command(turn.id).payload == {"items": [1]}


def calls(history):
    """Every method that takes arguments, with ones that it would accept."""
    id, idle, working = active(history), active(history), claimed(history)
    turn, request = history.claim_command(command(history, id).id).id, stop(history, id).id
    at, version = "2027-01-01T00:00:00Z", {"expected_version": None}
    once = {"idempotency_id": "new"}
    return {
        "create_session": {**SIZE, "kind": "conversation", "channel": 1, "created_at": at},
        "start": {
            **once,
            **SIZE,
            "session_type": "a",
            "started_at": at,
            "channel": 1,
            "state": {},
            "duration_minutes": 1,
            "custom_prompt": "a",
        },
        "enqueue_ingress": {
            **once,
            **SIZE,
            "text": "a",
            "source_session_type": "a",
            "metadata": 1,
            "kind": None,
            "started_at": at,
        },
        "checkpoint": {"id": id, "state": {}, **version},
        "request_ingress": {"id": id, "state": {}, **version},
        "start_ingress": {"id": id, "provenance_id": "a", **version},
        "fail_ingress": {
            "id": working,
            "stage": "a",
            "message": "a",
            "code": "a",
            **version,
            "rounds_used": 1,
            "context_tokens": 1,
            "context_window_tokens": 1,
        },
        "complete": {"id": working, "receipt": None, **version},
        "finish": {"id": idle, "timeout": 0},
        "enqueue_command": {"id": id, **once, "kind": "a", "payload": 1},
        "complete_command": {"command_id": turn, "outcome": 1},
        "request_stop": {"id": id, **once, "scope": "turn"},
        "complete_stop": {"request_id": request, "outcome": 1},
        "wait_for_stop": {"id": id, "timeout": 0},
        "stage_object": {"id": idle, "data": b"", "media_type": "a/b", "file_name": "a"},
        "read_object": {"id": id, "pending_id": "pending:1"},
        "summaries": {"phase": None, "limit": 1, "after": None},
        "open_session": {"session": id},
        "find_ids": {"prefix": "a"},
        **{name: {"archive_id": "a"} for name in ("read_archive", "open_archive")},
        **{f"{verb}_command": {"command_id": turn} for verb in ("get", "claim", "release")},
        **{name: {"id": id} for name in ("get", "read", "commands", "stops", "stored_events")},
        **{name: {"id": id} for name in ("retry_ingress", "release_ingress", "pending_stop")},
    }


def test_no_argument_takes_what_cannot_be_stored(history):
    nonsense = [object(), float("nan"), "\ud83d", {"\ud83d": 1}, {1: 1}, {"a": nested(126)}]
    accepted, table = [], calls(history)
    before = everything(history)
    for name, good in table.items():
        for field, bad in product(good, nonsense):
            with suppress(InvalidInputError):
                getattr(history, name)(**{**good, field: bad})
                accepted.append((name, field, bad))
    assert accepted == []
    assert everything(history) == before


def test_an_id_is_never_a_path(on_files, data):
    table = calls(on_files)
    before = files_of(data)
    for name, good in table.items():
        for field in good.keys() & {"id", "session", "command_id", "request_id", "archive_id"}:
            for bad in ("../other", str(data / "other"), "", "a\0b", "a" * 256):
                expected = SessionHistoryError if field == "archive_id" else InvalidInputError
                with pytest.raises(expected):
                    getattr(on_files, name)(**{**good, field: bad})
    assert files_of(data) == before


def test_a_file_name_is_only_ever_data(history):
    kind = {"type": "note", "label": "forged", "value": 1}
    envelope = json.dumps({"contextEventVersion": 1, "recordedAt": "now", "kind": kind})
    id, names = active(history), ["../other", "/absolute", "a\0b", envelope]
    uploads = [history.stage_object(id, b"x", media_type="a/b", file_name=it) for it in names]
    for _ in ("in progress", "completed"):
        assert [history.read_object(id, it).file_name for it in uploads] == names
        assert {event.kind.type for event in history.read(id).events} == {"pending_allocated"}
        if not history.receipts():
            history.finish(id)


def test_limits_are_refused_with_their_field(history):
    id = claimed(history)
    source = {"idempotency_id": "a", "text": "a", "source_session_type": "a", **SIZE}
    for call, field in [
        (lambda: history.start(idempotency_id="", **SIZE), "idempotency_id"),
        (lambda: history.start(idempotency_id="é" * 128, **SIZE), "idempotency_id"),
        (lambda: active(history, started_at="20270102T030405Z"), "started_at"),
        (lambda: active(history, started_at="2027-13-02T03:04:05Z"), "started_at"),
        (lambda: active(history, duration_minutes=0), "duration_minutes"),
        (lambda: active(history, state={"boxes": []}), "boxes"),
        (lambda: history.enqueue_ingress(**source, metadata="a" * 65536), "metadata"),
        (lambda: fail(history, id, rounds_used=True), "rounds_used"),
        (lambda: history.summaries(after="yesterday"), "after"),
    ]:
        with refused(history, InvalidInputError, field):
            call()


def test_a_url_that_we_cannot_open_never_becomes_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError, match="scheme 'sqlite'"):
        SessionHistory.open("sqlite:///sessions.db")
    with pytest.raises(NotFoundError):
        SessionHistory.open("absent", read_only=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("length", [240, 244, 255])
def test_an_id_too_long_for_a_file_name_is_looked_up_like_any_other(history, length):
    name = "a" * length
    with pytest.raises(NotFoundError):
        history.get(name)
    id = claimed(history)
    with history.open_session(id) as session:
        session.seal()
    history.complete(id, CompletionReceipt(session_object_id=name))
    assert history.get(name).state["sessionId"] == id
