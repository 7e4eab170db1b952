"""Each HTTP route beside the library call behind it. The application is called with no socket."""

import json
from functools import partial
from itertools import count

import httpx
from pydantic_core import to_json

from benchmarks.harness import Row, race, suite
from benchmarks.peers import run
from benchmarks.workloads import CONTEXT, TIME, conversation, fill, texts
from kcode_session_history import SessionHistory
from kcode_session_history.http import create_app

ALLOWANCE = 0.002
BASE = "/api/v1/conversations"


def sender(app, method, path, **body):
    """Give a function that makes one request. The client's own work is done beforehand."""
    request = httpx.Request(method, f"http://127.0.0.1{path}", **body)
    content = request.read()
    scope = {
        "type": "http",
        "asgi": {"spec_version": "2.4"},
        "scheme": "http",
        "method": method,
        "path": request.url.path,
        "query_string": request.url.query,
        "headers": [(name.lower(), value) for name, value in request.headers.raw],
        "client": ("127.0.0.1", 1),
        "server": ("127.0.0.1", 80),
    }

    async def receive():
        return {"type": "http.request", "body": content}

    async def call():
        parts = []

        async def send(message):
            assert message.get("status", 200) < 300, (path, message)
            parts.append(message.get("body", b""))

        await app(dict(scope), receive, send)
        return parts

    return lambda: run(call())


def new_each_time(make, number=200):
    return partial(lambda calls: next(calls)(), iter([make(str(n)) for n in range(number)]))


def pairs(history, size, other_ids):
    """Give each route's name, a request to it, and the library's way to do the same."""
    ask, keys = (
        partial(sender, create_app(history, allow_anonymous=True)),
        map("library-{}".format, count()),
    )
    with conversation(history, texts(size)) as session:
        id, busy = session.id, other_ids[0]
        pending_id = session.stage_object(b"x" * 10_000, media_type="text/plain")
    archive_id = history.finish(history.fork(id).id).session_object_id
    start = {"started_at": TIME, "session_type": "conversation"}

    def whole():
        view = history.read(id)
        return view.context.render(), dict(view.state.boxes), history.stored_events(id)

    def failed_session():
        failed = history.start(idempotency_id=next(keys), effective_context_tokens=CONTEXT).value.id
        history.start_ingress(history.request_ingress(failed).id)
        return history.fail_ingress(failed, stage="test", message="no", retryable=False)

    def retry_request(_):
        record = failed_session()
        body = {"expected_version": record.version, "state": {}}
        return ask("POST", f"{BASE}/{record.id}/retry-ingress", json=body)

    yield "GET /health", ask("GET", f"{BASE}/health"), history.command_heads
    yield "GET /summaries", ask("GET", f"{BASE}/summaries"), history.summaries
    yield "GET /{id}", ask("GET", f"{BASE}/{id}"), whole
    yield "GET commands", ask("GET", "/api/v1/conversation-commands"), history.command_heads
    yield (
        "GET object",
        ask("GET", f"{BASE}/{id}/objects/{pending_id}"),
        lambda: history.open_object(id, pending_id).read(),
    )
    yield (
        "GET archive",
        ask("GET", f"/api/v1/session-history/{archive_id}"),
        lambda: list(history.open_archive(archive_id).chunks()),
    )
    yield (
        "POST /start",
        new_each_time(
            lambda key: ask("POST", f"{BASE}/start", json={"idempotency_id": key, **start})
        ),
        lambda: history.start(idempotency_id=next(keys), effective_context_tokens=CONTEXT),
    )
    yield (
        "POST objects",
        ask("POST", f"{BASE}/{id}/objects", files={"file": ("a.txt", b"x" * 10_000)}),
        lambda: history.stage_object(id, b"x" * 10_000, media_type="text/plain"),
    )
    yield (
        "POST commands",
        new_each_time(
            lambda key: ask(
                "POST", f"{BASE}/{busy}/commands", json={"idempotency_id": key, "kind": "a"}
            )
        ),
        lambda: history.enqueue_command(busy, idempotency_id=next(keys), kind="a"),
    )
    yield (
        "POST stop",
        ask("POST", f"{BASE}/{id}/stop"),
        lambda: history.request_stop(id, idempotency_id=next(keys)),
    )
    yield (
        "POST retry-ingress",
        new_each_time(retry_request, 20),
        new_each_time(lambda _: partial(history.retry_ingress, failed_session().id), 20),
    )


@suite
def routes(directory, scale):
    for size in (100, 10_000 * scale):
        ids = fill(directory / str(size), size)
        with SessionHistory.open(directory / str(size)) as history:
            for name, route, library in pairs(history, size, ids):
                answer = b"".join(route())
                contenders = {"route": route, "library": library}
                if answer.startswith(b"{") and "archive" not in name:
                    contenders["json"] = partial(to_json, json.loads(answer))
                times = race(contenders, rounds=5, calls=3)
                allowed = times["library"] + times.get("json", 0) + ALLOWANCE
                label = f"`{name}`, {size:,} sessions and events"
                yield Row(label, times["route"], "its call, its JSON and 2 ms", allowed, within=1)
