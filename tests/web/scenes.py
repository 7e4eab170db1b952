"""Stores with something in them to look at."""

import time
from pathlib import Path

from kcode_session_history.chatend import BoxCreated, BoxOwner, Event, ProviderReceipt

DATA = Path(__file__).parents[1] / "data"
ROUTES = "/api/v1/conversations"
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>\x1b[2J\r\x07'


def chat(history, question, *, size=4000):
    """Play a conversation in which a summary goes stale and a provider is paid."""
    session = history.create_session(effective_context_tokens=size)
    session.create_box("System prompt", BoxOwner.SYSTEM, "You are terse.")
    session.create_box("User message", BoxOwner.USER, question)
    page = session.create_box("Fetched page", BoxOwner.CONTROLLER, "High water at noon. " * 100)
    session.summarize_box(page, "Tide tables for May.")
    session.update_box(page, "High water at one. " * 100)
    usage = {"usageIsDelta": True, "nonCachedInputTokens": 1234, "outputTokens": 56}
    price = {"estimatedCostUsdNanos": 12_500_000, "costAccuracy": "exact", "pricingVersion": "1"}
    session.record(ProviderReceipt(manifest_hash="m", provider_data=usage | price))
    session.create_box("Reply", BoxOwner.KENNEDY, "At one.")
    return session


def fail(history, session_id, message="the graph is down", state=None):
    history.request_ingress(session_id, state=state)
    history.start_ingress(session_id)
    return history.fail_ingress(session_id, stage="commit", message=message, retryable=False)


def long_chat(history, length):
    session = history.create_session(effective_context_tokens=2_000_000)
    owners = (BoxOwner.KENNEDY, BoxOwner.USER)
    session.commit_events(
        Event(
            number,
            "2027-01-01T00:00:00Z",
            BoxCreated(name="Message", owner=owners[number % 2], content=f"line {number}. " * 30),
        )
        for number in range(1, length + 1)
    )
    return session


def error_of(response):
    """Check the form of an error, and give its status and its code."""
    assert response.headers["cache-control"] == "no-store"
    assert response.json().keys() == {"error"}
    assert response.json()["error"].keys() == {"code", "message"}
    return response.status_code, response.json()["error"]["code"]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def damage(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)
