"""A session's events as server-sent events."""

import json

import httpx
from fastapi import BackgroundTasks, Depends, FastAPI

from kcode_session_history.chatend import BoxOwner
from kcode_session_history.http import create_app, create_router
from tests.web.scenes import ROUTES, chat, wait_until


def test_a_client_follows_resumes_and_hears_of_the_end(history, session, serve):
    def message():
        lines = iter(stream.__next__, "")
        return dict(line.split(": ", 1) for line in lines if not line.startswith(":")) or message()

    url = f"{serve(create_app(history, token='t' * 32))}/api/v1/conversations/{session.id}/events"
    with httpx.Client(headers={"Authorization": "Bearer " + "t" * 32}, trust_env=False) as client:
        session.create_box("Old", BoxOwner.USER, "old")
        with client.stream("GET", url, headers={"Last-Event-ID": "1"}) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            stream = response.iter_lines()
            session.create_box("New", BoxOwner.USER, "two\n\ndata: lines\r")
            sent = message()
            assert sent["id"] == "2"
            assert json.loads(sent["data"])["kind"]["content"]["text"] == "two\n\ndata: lines\r"
            history.finish(session.id)
            assert message()["event"] == "complete"

        assert client.get(url).text.count("\nid: ") == 1
        codes = [client.get(url, headers={"Last-Event-ID": it}).status_code for it in "23x"]
        assert codes == [204, 404, 400]
        assert httpx.get(url, trust_env=False).status_code == 401


def test_a_hosts_background_tasks_run_after_a_stream(memory, serve):
    session, done = chat(memory, "Hello"), []
    memory.finish(session.id)

    def audit(tasks: BackgroundTasks):
        tasks.add_task(done.append, True)

    app = FastAPI()
    app.include_router(create_router(memory), dependencies=[Depends(audit)])
    assert "event: complete" in httpx.get(f"{serve(app)}{ROUTES}/{session.id}/events").text
    wait_until(lambda: done == [True])
