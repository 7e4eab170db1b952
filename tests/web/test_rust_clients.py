"""The routes give the JSON that the Rust implementation gave for the same directory."""

import json

import pytest
from fastapi.testclient import TestClient

from kcode_session_history import SessionHistory
from kcode_session_history.http import create_app
from tests.web.scenes import DATA, ROUTES

EXPECTED = json.loads((DATA / "mixed-1/expected.json").read_text())


@pytest.fixture(scope="module")
def client():
    with SessionHistory.open(DATA / "mixed-1/data", read_only=True) as history:
        yield TestClient(create_app(history, allow_anonymous=True))


def without(key, record):
    return record | {"state": {name: it for name, it in record["state"].items() if name != key}}


def test_summaries_match(client):
    listed = client.get(f"{ROUTES}/summaries").json()["conversations"]
    # That build gave the number of events as boxCount.
    assert [without("boxCount", it) for it in listed] == [
        without("boxCount", it) for it in EXPECTED["list"]
    ]


@pytest.mark.parametrize("session_id", EXPECTED["get"])
def test_a_record_matches_and_no_context_is_made_up(client, session_id):
    expected = without("chatendText", EXPECTED["get"][session_id])
    assert client.get(f"{ROUTES}/{session_id}").json() == expected


def test_command_heads_match(client):
    heads = client.get("/api/v1/conversation-commands").json()
    assert heads == {"commands": EXPECTED["command_heads"]}
