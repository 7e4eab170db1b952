"""What many, slow or vanishing clients cost a real server."""

import socket
import tempfile
import threading
from contextlib import ExitStack
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI

from kcode_session_history import SessionHistory
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.http import _turns, create_app, create_router
from tests.web.scenes import ROUTES, chat, wait_until

MIB = 1024 * 1024
HEALTH = f"{ROUTES}/health"


def anonymous(history, **settings):
    return create_app(history, allow_anonymous=True, **settings)


def request(method, path, *headers):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def response_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


@pytest.fixture
def send(serve):
    """Opens a connection that buffers little, and sends bytes on it."""

    def send(url, data):
        connection = stack.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", urlsplit(url).port))
        connection.sendall(data)
        return connection

    with ExitStack() as stack:
        yield send


@pytest.fixture
def streams(monkeypatch):
    """The streams that downloads have opened. Holding them keeps the collector from helping."""
    opened = []

    def recording(open_stream):
        def call(*arguments):
            opened.append(open_stream(*arguments))
            return opened[-1]

        return call

    for name in ("open_object", "open_archive"):
        monkeypatch.setattr(SessionHistory, name, recording(getattr(SessionHistory, name)))
    return opened


@pytest.fixture
def temporary_files(monkeypatch):
    opened = []

    def record():
        opened.append(tempfile.TemporaryFile())  # noqa: SIM115 (the server must close it)
        return opened[-1]

    monkeypatch.setattr(_turns, "TemporaryFile", record)
    return opened


def test_a_cancelled_download_closes_its_stream(history, session, serve, send, streams):
    pending_id = session.stage_object(bytes(8 * MIB), media_type="a/b")
    url, path = serve(anonymous(history)), f"{ROUTES}/{session.id}/objects/{pending_id}"

    def cancel(path):
        with send(url, request("GET", path)) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"

    cancel(path)
    cancel(f"/api/v1/session-history/{history.finish(session.id).object_ids[pending_id]}")
    assert httpx.head(url + path).headers["content-length"] == str(8 * MIB)
    wait_until(lambda: [stream.closed for stream in streams] == [True] * 3)


@pytest.mark.parametrize("route", [f"{ROUTES}/", "/inspector/log?id=", "/inspector/input?at=1&id="])
def test_heavy_reads_take_turns_and_leave_room_for_others(memory, serve, send, monkeypatch, route):
    crowded, quiet, *others = (chat(memory, "When?").id for _ in range(6))
    reading, go_on, read = [], threading.Event(), memory.read

    def slow_read(session_id):
        if session_id != quiet:
            reading.append(session_id)
            go_on.wait(20)
        return read(session_id)

    monkeypatch.setattr(memory, "read", slow_read)
    url = serve(anonymous(memory))
    waiting = [send(url, request("GET", route + crowded)) for _ in range(45)]
    wait_until(lambda: reading)
    assert httpx.get(url + route + quiet).status_code == 200
    assert reading == [crowded]
    waiting += [send(url, request("GET", route + other)) for other in others]
    wait_until(lambda: len(reading) > 1)
    send(url, request("GET", f"{route}abandoned")).close()
    assert httpx.get(url + HEALTH).status_code == 200
    assert len(reading) <= 3
    go_on.set()
    assert {response_on(connection)[0] for connection in waiting} == {200}
    assert "abandoned" not in reading


def test_answers_wait_for_slow_clients_on_disk_once_memory_is_spent(
    memory, serve, send, temporary_files, monkeypatch
):
    monkeypatch.setattr(_turns, "MAX_UNSENT_BYTES", 8 * MIB)
    session = memory.create_session(effective_context_tokens=MIB)
    session.create_box("Long", BoxOwner.USER, "x" * MIB)
    memory.finish(session.id)
    url, path = serve(anonymous(memory)), f"{ROUTES}/{session.id}"
    whole = httpx.get(url + path).content
    slow = [send(url, request("GET", path)) for _ in range(3)]
    wait_until(lambda: len(temporary_files) == 2)
    slow.pop().close()
    assert [*map(response_on, slow)] == [(200, whole)] * 2
    wait_until(lambda: all(file.closed for file in temporary_files))
    assert (httpx.get(url + path).content, len(temporary_files)) == (whole, 2)

    monkeypatch.setattr(_turns, "MAX_UNSENT_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/directory")
    assert httpx.get(url + path).content == whole


def test_a_hosts_background_tasks_run_after_a_large_answer(memory, serve):
    session, done = chat(memory, "x" * MIB), []
    pending_id = session.stage_object(bytes(MIB), media_type="a/b")

    def audit(tasks: BackgroundTasks):
        tasks.add_task(done.append, True)

    app = FastAPI()
    app.include_router(create_router(memory), dependencies=[Depends(audit)])
    url = f"{serve(app)}{ROUTES}/{session.id}"
    assert httpx.get(url).json()["id"] == session.id
    assert httpx.get(f"{url}/objects/{pending_id}").content == bytes(MIB)
    wait_until(lambda: len(done) == 2)
