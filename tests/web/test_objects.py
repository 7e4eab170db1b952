import http.client
import random
import tempfile
import tracemalloc
from hashlib import sha256
from urllib.parse import unquote

import httpx
import pytest
from fastapi.testclient import TestClient

from kcode_session_history.http import create_app
from tests.web.scenes import ROUTES, damage, error_of, snapshot, wait_until

MIB = 1024 * 1024
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
END = b"--edge--\r\n"


def head(disposition=b'name="file"; filename="a.txt"'):
    return b"--edge\r\nContent-Disposition: form-data; " + disposition + b"\r\n\r\n"


def part(data=b"data", *disposition):
    return head(*disposition) + data + b"\r\n"


@pytest.fixture
def objects(files):
    """The path that uploads go to."""
    return f"{ROUTES}/{files.create_session(effective_context_tokens=1000).id}/objects"


def test_an_upload_comes_back_exactly_even_after_completion(history, session, client):
    data, path = random.Random(1).randbytes(2 * MIB + 1), f"{ROUTES}/{session.id}/objects"
    staged = client.post(path, files={"file": ("marée.png", data, "image/png")}, data={"a": "b"})
    assert staged.status_code == 201
    assert staged.json() == {"pendingId": "pending:1", "bytes": len(data)}
    live = client.get(f"{path}/pending:1")
    receipt = history.finish(session.id)
    for response in (live, client.get(f"{path}/pending:1")):
        assert response.content == data
        assert dict(response.headers) == {
            "content-type": "image/png",
            "content-length": str(len(data)),
            "content-disposition": (
                "attachment; filename=\"mar_e.png\"; filename*=UTF-8''mar%C3%A9e.png"
            ),
            "content-security-policy": "sandbox; default-src 'none'",
            "x-content-type-options": "nosniff",
            "cache-control": "no-store",
        }
    archived = client.get(f"/api/v1/session-history/{receipt.object_ids['pending:1']}")
    assert archived.content == data
    assert archived.headers["content-type"] == "application/octet-stream"
    assert error_of(client.post(path, files={"file": b""})) == (409, "state_conflict")


def test_an_empty_upload_without_a_name_or_a_type_gets_the_defaults(files, objects):
    client = TestClient(create_app(files, allow_anonymous=True))
    staged = client.post(objects, content=part(b"", b'name="file"') + END, headers=FORM)
    assert staged.json() == {"pendingId": "pending:1", "bytes": 0}
    headers = client.get(f"{objects}/pending:1").headers
    assert headers["content-disposition"] == 'attachment; filename="uploaded-object"'
    assert headers["content-type"] == "application/octet-stream"


def test_a_refused_upload_leaves_nothing_staged(files, objects, serve, tmp_path):
    large = part(bytes(2 * MIB))
    refused = {
        "a second file": (400, large + part() + END),
        "a file by another name": (400, large + part(b"x", b'name="more"; filename="b"') + END),
        "no closing boundary": (400, large),
        "a broken later part": (400, large + b"--edge\r\nbad header\r\n\r\n\r\n" + END),
        "no file": (400, part(b"x", b'name="field"') + END),
        "no part": (400, END),
        "no body": (400, b""),
        "not a form": (400, b"hello"),
        "a name that is not UTF-8": (400, part(b"x", b'name="file"; filename="\xe9"') + END),
        "too large a file": (413, part(bytes(3 * MIB + 1)) + END),
        "too large a field": (413, part() + part(bytes(2 * MIB), b'name="field"') + END),
        "too large a body": (413, part(bytes(5 * MIB)) + END),
    }
    before = snapshot(tmp_path)
    with httpx.Client(
        base_url=serve(create_app(files, allow_anonymous=True, max_upload_bytes=3 * MIB))
    ) as client:
        for case, (status, body) in refused.items():
            assert error_of(client.post(objects, content=body, headers=FORM))[0] == status, case
            assert snapshot(tmp_path) == before, case
        for media_type in ("multipart/form-data", "text/plain"):
            response = client.post(objects, content=large, headers={"Content-Type": media_type})
            assert error_of(response) == (400, "invalid_request")
        assert client.post(objects, content=large + END, headers=FORM).status_code == 201


@pytest.mark.parametrize("client_", ["hangs up", "stalls"])
def test_an_upload_that_stops_leaves_nothing_staged(files, objects, serve, tmp_path, client_):
    app = create_app(files, allow_anonymous=True, idle_seconds=1 if client_ == "stalls" else 40)
    url, before = serve(app), set(tmp_path.rglob("*"))
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", objects, head() + bytes(2 * MIB), FORM | {"Content-Length": 9 * MIB})
    # It reaches the store while the client is still sending.
    wait_until(lambda: set(tmp_path.rglob("*")) != before)
    if client_ == "stalls":
        assert connection.getresponse().status == 400
    connection.close()
    wait_until(lambda: set(tmp_path.rglob("*")) == before)
    assert files.summaries()[0].event_count == 0


def test_a_large_object_streams_both_ways_with_no_spool(files, objects, serve, monkeypatch):
    block, blocks = random.Random(2).randbytes(MIB // 4), 256
    sent, received = sha256(), sha256()

    def body():
        yield head()
        for _ in range(blocks):
            sent.update(block)
            yield block
        yield b"\r\n" + END

    with httpx.Client(
        base_url=serve(create_app(files, allow_anonymous=True)), timeout=60
    ) as client:
        client.get(f"{ROUTES}/health")
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/directory")
        tracemalloc.start()
        try:
            assert client.post(objects, content=body(), headers=FORM).json()["bytes"] == 64 * MIB
            with client.stream("GET", f"{objects}/pending:1") as response:
                for chunk in response.iter_bytes():
                    received.update(chunk)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert received.digest() == sent.digest()
    assert peak < 20 * MIB


def test_a_name_or_a_type_cannot_break_out_of_its_header(memory, serve):
    session = memory.create_session(effective_context_tokens=1000)
    cases = {
        'a"; filename="b.html': 'a"; filename="b.html',
        "a\r\nSet-Cookie: b=c": "a__Set-Cookie: b=c",
        "../../x\\y\0\u202e.exe": ".._.._x_y__.exe",
        "🌊" * 10_000 + ".png": "🌊" * 251 + ".png",
    }
    with httpx.Client(base_url=serve(create_app(memory, allow_anonymous=True))) as client:

        def headers_of(**about):
            pending_id = session.stage_object(b"x", **about)
            return client.get(f"{ROUTES}/{session.id}/objects/{pending_id}").headers

        for name, safe in cases.items():
            headers = headers_of(media_type=f"text/html; {name}", file_name=name)
            kind, plain, *exact = headers["content-disposition"].split("; ")
            assert (kind, plain.count('"')) == ("attachment", 2)
            assert (unquote(exact[0].partition("''")[2]) if exact else plain[10:-1]) == safe
            assert headers["content-type"] == "application/octet-stream"
            assert "set-cookie" not in headers
        for media_type in ("text/plain", 'audio/webm;codecs="opus, pcm"'):
            assert headers_of(media_type=media_type)["content-type"] == media_type


def test_no_byte_of_a_damaged_object_is_served(files, objects, tmp_path):
    client = TestClient(create_app(files, allow_anonymous=True))
    client.post(objects, files={"file": bytes(2 * MIB)})
    damage(next(tmp_path.rglob("*.pending-object")))
    assert error_of(client.get(f"{objects}/pending:1")) == (500, "internal_error")
    assert error_of(client.get(f"{objects}/pending:2")) == (404, "not_found")
