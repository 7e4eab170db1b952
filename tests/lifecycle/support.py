"""Sessions in each phase, and ways to look at a store from outside."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier
from uuid import uuid4

import pytest

from kcode_session_history import ConflictError
from kcode_session_history.chatend import BoxOwner

SIZE = {"effective_context_tokens": 10_000}


def active(history, **options):
    return history.start(idempotency_id=str(uuid4()), **SIZE, **options).value.id


def pending(history):
    return history.request_ingress(active(history)).id


def claimed(history):
    return history.start_ingress(pending(history)).id


def failed(history):
    return fail(history, claimed(history), retryable=False).id


def completed(history):
    return history.finish(active(history)).session_id


def fail(history, id, **options):
    return history.fail_ingress(id, **{"stage": "model", "message": "timed out", **options})


def command(history, id, kind="message", **options):
    return history.enqueue_command(id, idempotency_id=str(uuid4()), kind=kind, **options).value


def stop(history, id, scope=None):
    return history.request_stop(id, idempotency_id=str(uuid4()), scope=scope).value


def say(history, id, name="Said"):
    with history.open_session(id) as session:
        return session.create_box(name, BoxOwner.USER, "text")


def names(history, id):
    return [box.name for box in history.read(id).state.boxes.values()]


def code_of(request):
    """Why a command or a stop was given up."""
    return request.outcome["error"]["code"]


def die(history):
    """Let go of the store as a killed process would: with no claim given back."""
    history._work.claims.by_session.clear()
    history.close()


def race(*calls):
    """Make the calls at once, and give the results of those that met no conflict."""
    barrier = Barrier(len(calls))

    def attempt(call):
        barrier.wait()
        try:
            return [call()]
        except ConflictError:
            return []

    with ThreadPoolExecutor(len(calls)) as pool:
        return [result for results in pool.map(attempt, calls) for result in results]


def files_of(data):
    """The bytes of every file but the locks and the feed."""
    paths = [*data.glob("*.txt"), *data.glob("sessions/*/**/*")]
    return {
        path: path.read_bytes() for path in paths if path.is_file() and path.parent.name != "run"
    }


def everything(history):
    rows = history.summaries()
    queues = [(history.commands(row.id), history.stops(row.id)) for row in rows]
    return rows, queues, history.receipts()


@contextmanager
def refused(history, error=ConflictError, match=None):
    """The block raises, and changes nothing that can be read."""
    before = everything(history)
    with pytest.raises(error, match=match):
        yield
    assert everything(history) == before


def path_of(data, id, suffix=".session-control"):
    return data / "sessions" / "in-progress" / f"{id}{suffix}"


def journal(data, id):
    return [json.loads(line[65:]) for line in path_of(data, id).read_bytes().splitlines()]


def append_record(data, id, kind, value):
    line = json.dumps({"kind": kind, "recordedAt": "2027-01-01T00:00:00Z", "value": value})
    with path_of(data, id).open("a") as file:
        file.write(f"{hashlib.sha256(line.encode()).hexdigest()} {line}\n")
