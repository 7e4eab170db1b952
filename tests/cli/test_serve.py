import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from kcode_session_history import InvalidInputError
from kcode_session_history.http import Listener
from tests.web.scenes import ROUTES, chat, snapshot

START = {"idempotency_id": "a", "started_at": "2027-01-02T03:04:05Z", "session_type": "telegram"}


@pytest.fixture
def start(data):
    """Runs `serve` in a process of its own, and returns that and the address that it printed."""
    processes = []

    def start(*arguments, **variables):
        command = [sys.executable, "-m", "kcode_session_history", "serve", "--port", "0"]
        process = subprocess.Popen(
            [*command, "--data", data, *arguments],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process, re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_serve_makes_a_store_guards_it_and_stops_cleanly(start):
    process, address = start("--context-tokens", "5000")
    url, code = address.split("/#sign-in=")
    token = process.stdout.readline().split()[-1]
    assert token not in address
    with httpx.Client(base_url=url) as client:
        assert client.get(f"{ROUTES}/summaries").status_code == 401
        signed_in = client.post("/inspector/sign-in", headers={"Authorization": f"Bearer {code}"})
        assert signed_in.json() == {"token": token}
        client.headers["Authorization"] = f"Bearer {token}"
        for foreign in ({"Host": "other.example"}, {"Origin": "https://other.example"}):
            assert client.post(f"{ROUTES}/start", json=START, headers=foreign).status_code == 403
        started = client.post(f"{ROUTES}/start", json=START)
    assert started.status_code == 201
    assert started.json()["state"]["chatendMetadata"]["effectiveContextTokens"] == 5000
    process.terminate()
    assert process.wait(30) == 0
    assert process.stderr.read() == "There was no store at --data, so an empty one was made.\n"


def test_serve_can_be_read_only_and_under_a_token(start, history, data):
    session, before = chat(history, "When?"), snapshot(data)
    process, url = start("--read-only", SESSION_HISTORY_TOKEN="sesame")
    with httpx.Client(base_url=url) as client:
        assert client.get(f"{ROUTES}/{session.id}").status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert client.get(f"{ROUTES}/{session.id}").status_code == 200
        assert client.post(f"{ROUTES}/{session.id}/stop").status_code == 409
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), process.stderr.read()) == (0, "")
    assert ("#" in url, process.stdout.read()) == (False, "")
    assert snapshot(data) == before


def test_serve_can_be_anonymous_but_not_behind_a_proxy(start):
    _, url = start("--allow-anonymous")
    health = f"{url}{ROUTES}/health"
    assert httpx.get(health).status_code == 200
    assert httpx.get(health, headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403


def test_serve_closes_half_sent_requests(start):
    _, url = start("--allow-anonymous", "--idle-seconds", "0.2")
    half_a_body = (
        f"POST {ROUTES}/start HTTP/1.1\r\nHost: localhost\r\n"
        "Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
    )
    for sent, answer in {half_a_body: b"HTTP/1.1 400", "GET / HT": b""}.items():
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 20) as connection:
            connection.sendall(sent.encode())
            assert connection.makefile("rb").read()[:12] == answer


def test_any_address_but_loopback_needs_a_token(data, refused, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)  # so that this test can open nothing
    anonymous = ("serve", "--data", data, "--allow-anonymous")
    assert "needs a bearer token" in refused(*anonymous, "--host", "0.0.0.0")
    with pytest.raises(InvalidInputError, match="needs a bearer token"):
        Listener("::", 0)
    assert not data.exists()


def test_a_server_that_cannot_start_makes_no_store(data, refused):
    with Listener("127.0.0.1", 0) as taken:
        port = taken.url.rpartition(":")[2]
        assert "already in use" in refused("serve", "--data", data, "--port", port)
    serve = ("serve", "--data", data, "--port", 0)
    assert "no session history" in refused(*serve, "--read-only")
    assert "token" in refused(*serve, "--token", "")
    assert "cannot be combined" in refused(*serve, "--token", "sesame", "--allow-anonymous")
    assert "must look like" in refused(*serve, "--allow-origin", "app.example")
    assert not data.exists()


def test_serve_without_its_extra_says_so(data, refused, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("kcode_session_history.http")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "with its 'http' extra" in refused("serve", "--data", data, "--port", 0)
