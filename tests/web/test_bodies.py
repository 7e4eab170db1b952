"""The memory that a JSON body may take."""

import json
import tracemalloc
from contextlib import contextmanager

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history.http import _json_budget, create_app
from kcode_session_history.http._answers import RequestRefusedError
from tests.web.scenes import ROUTES, chat, error_of, fail

SIZE = 256 * 1024
JSON = {"Content-Type": "application/json"}
TRICKY_TEXT = st.text('"\\[]{},: aé🌊')
VALUES = st.recursive(
    st.none() | st.integers() | TRICKY_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT | st.just("events"), inner),
    max_leaves=8,
)


@pytest.fixture
def client(files, serve, monkeypatch):
    monkeypatch.setattr(_json_budget, "_MIN_BUDGET", SIZE)
    with httpx.Client(base_url=serve(create_app(files, allow_anonymous=True))) as client:
        yield client


@contextmanager
def within_ten_times(body):
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(body)


def retry_of(history):
    """Return the path of a failed session's retry, and a body with a gap for its state."""
    record = fail(history, chat(history, "When?").id)
    body = b'{"expected_version": %d, "state": %%b}' % record.version
    return f"{ROUTES}/{record.id}/retry-ingress", body


def many(value, size=SIZE):
    return b"[%b]" % b",".join([value] * (size // (len(value) + 1)))


def test_every_route_refuses_too_many_values(files, client):
    retry, state = retry_of(files)
    commands = f"{ROUTES}/{chat(files, 'When?').id}/commands"
    bodies = {
        retry: state % b'{"plan": %b}',
        commands: b'{"idempotency_id": "a", "kind": "k", "payload": {"events": %b}}',
        f"{ROUTES}/start": b'{"state": {"events": %b}}',
    }
    for path, body in bodies.items():
        for value in (b"0", b"{}", b"[[]]", b'"ab"', b'{"a":{"a":0}}'):
            response = client.post(path, content=body % many(value), headers=JSON)
            assert error_of(response) == (413, "request_too_large"), (path, value)
    assert client.post(retry, content=state % b"{}", headers=JSON).status_code == 200


@pytest.mark.parametrize("value", [b"0", b"[[]]", b'{"a":{"b":{"c":[]}}}'])
def test_the_densest_body_that_is_accepted_stays_within_ten_times_its_size(files, client, value):
    def body_with(dense_bytes):
        return template % b'{"a": %b, "b": "%b"}' % (many(value, dense_bytes), b"x" * 4 * SIZE)

    path, template = retry_of(files)
    dense_bytes = SIZE
    while True:
        try:
            _json_budget.fit_to_budget(bytearray(body := body_with(dense_bytes)))
            break
        except RequestRefusedError:
            dense_bytes = dense_bytes * 3 // 4
    client.post(path, content=b"{}", headers=JSON)  # The first request loads modules.
    with within_ten_times(body), client.stream("POST", path, content=body, headers=JSON) as reply:
        assert reply.status_code == 200
        assert sum(map(len, reply.iter_raw())) > 4 * SIZE


def test_a_session_that_is_sent_back_may_hold_any_number_of_values(files, client):
    path, template = retry_of(files)
    body = template % b'{"events": %b, "plan": [1]}' % many(b"0", 4 * SIZE)
    client.post(path, content=b"{}", headers=JSON)  # The first request loads modules.
    with within_ten_times(body):
        state = client.post(path, content=body, headers=JSON).json()["state"]
    assert (state["plan"], "events" in state) == ([1], False)


def test_a_large_malformed_body_is_refused(files, client):
    path, template = retry_of(files)
    for state in (b'{"events": [[[[', b'{"events": ["', b'{"a": "\\', b"]]]]", b'{"a" "b"}'):
        response = client.post(path, content=template % state + b" " * SIZE, headers=JSON)
        assert error_of(response) == (400, "invalid_request"), state


@given(VALUES, VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_only_the_unused_members_of_the_state_are_blanked(kept, unused, ensure_ascii, indent):
    def body(events):
        return {"a": {"events": kept}, "state": {"b": kept, "events": events, "c": kept}, "d": kept}

    text = json.dumps(body([unused]), ensure_ascii=ensure_ascii, indent=indent)
    data = bytearray(text.encode().ljust(SIZE))
    _json_budget.fit_to_budget(data, ["events"])
    assert json.loads(data) == body(0)
