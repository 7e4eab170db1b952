"""Work on a store of many sessions, which must not slow down as the store grows."""

import json
from contextlib import ExitStack
from functools import partial
from itertools import count

from benchmarks.harness import growth, race, suite
from benchmarks.workloads import CONTEXT, fill
from kcode_session_history import SessionHistory


def poll(history):
    return history.command_heads(), history.stop_heads(), history.next_ingress()


def replay_start(history):
    assert not history.start(idempotency_id="start-3", effective_context_tokens=CONTEXT).created


def command(history, session_id, numbers):
    queued = history.enqueue_command(session_id, idempotency_id=str(next(numbers)), kind="message")
    history.claim_command(queued.value.id)
    history.complete_command(queued.value.id)


def whole_life(history):
    history.finish(history.create_session(effective_context_tokens=CONTEXT).id)


def store_rows(label, histories, first_ids):
    """Compare the same calls on open stores of different sizes."""
    operations = {
        "Idle poll": lambda size: partial(poll, histories[size]),
        "Replay a start ID": lambda size: partial(replay_start, histories[size]),
        "`get`": lambda size: partial(histories[size].get, first_ids[size]),
        "A page of 20 summaries": lambda size: partial(histories[size].summaries, limit=20),
        "Queue, claim and complete a command": lambda size: partial(
            command, histories[size], first_ids[size], count()
        ),
        "Create and finish a session": lambda size: partial(whole_life, histories[size]),
    }
    for name, call in operations.items():
        times = race({size: call(size) for size in histories}, calls=10)
        yield growth(f"{name}{label}, sessions", times, linear=False)


@suite
def sessions(directory, scale):
    sizes = (20, 1000 * scale, 10_000 * scale)
    ids = {size: fill(directory / str(size), size)[0] for size in sizes}

    def start_up(size, then):
        with SessionHistory.open(directory / str(size)) as history:
            then(history)

    for name, then in (("Start-up", lambda _: None), ("Start-up and the first poll", poll)):
        times = race({n: partial(start_up, n, then) for n in sizes[1:]}, rounds=3, calls=1)
        yield growth(f"{name}, sessions", times, linear=True)
    with ExitStack() as stack:
        histories = {
            size: stack.enter_context(SessionHistory.open(directory / str(size)))
            for size in sizes[::2]
        }
        yield from store_rows("", histories, ids)


@suite
def receipts(directory, scale):
    with ExitStack() as stack:
        histories = {}
        for size in (100, 100_000 * scale):
            (root := directory / str(size)).mkdir()
            lines = (
                json.dumps({"sessionObjectId": f"a{n}", "startIdempotencyId": f"start-{n}"}) + "\n"
                for n in range(size)
            )
            (root / "session-history.txt").write_text("".join(lines))
            histories[size] = stack.enter_context(SessionHistory.open(root))
        for name, call in (
            ("Create and finish a session", whole_life),
            ("Replay a completed start ID", replay_start),
        ):
            times = race({size: partial(call, history) for size, history in histories.items()})
            yield growth(f"{name}, receipts", times, linear=False)
