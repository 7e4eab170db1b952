"""What every user waits for: a turn, an append, a request and a reopening."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, beside_peers, race, suite
from benchmarks.peers import AgentsSQLite, Chat, LangGraphSQLite, PlainAggregate
from benchmarks.workloads import CONTEXT, conversation, endless_texts, texts
from kcode_session_history import SessionHistory
from kcode_session_history.chatend import BoxOwner

SQLITE, PLAIN = AgentsSQLite.name, PlainAggregate.name


def turn(session, text):
    session.create_box("Message", BoxOwner.USER, text)
    return session.state.render()


def request(history, session_id, text):
    with history.open_session(session_id) as session:
        return turn(session, text)


def reopen(location, session_id, **settings):
    with SessionHistory.open(location, **settings) as history:
        session = history.open_session(session_id)
        return session, session.state.render()


def with_text(call):
    """Give each contender the same sequence of messages."""
    text = endless_texts()
    return lambda: call(text())


@suite
def conversations(directory, scale):
    for size, turn_bars, reopen_bar in ((1000, (10, 15), 0.7), (10_000, (30, 50), 0.5)):
        place, messages = Path(tempfile.mkdtemp(dir=directory)), texts(size * scale)
        peers = [kind(place, messages) for kind in (AgentsSQLite, PlainAggregate, LangGraphSQLite)]
        label = f"{len(messages):,} messages"
        with SessionHistory.open(place / "ours") as history:
            session = conversation(history, messages)

            reopenings = {peer.name: peer.reopen for peer in peers}
            ours = partial(reopen, place / "ours", session.id)
            times = race({"ours": ours, **reopenings}, rounds=15, calls=1)
            bars = {SQLITE: (reopen_bar, 2), PLAIN: (3, 5)}
            yield from beside_peers(f"Open the store, reopen and render, {label}", times, bars)

            turns = {peer.name: with_text(peer.turn) for peer in peers}
            times = race({"ours": with_text(partial(turn, session)), **turns}, rounds=5)
            yield from beside_peers(f"Turn, {label}", times, {SQLITE: turn_bars, PLAIN: (1.5, 2)})

            session.close()
            ours = with_text(partial(request, history, session.id))
            times = race({"ours": ours, SQLITE: with_text(peers[0].request)}, rounds=5)
            yield from beside_peers(
                f"Request (open, turn, close), {label}", times, {SQLITE: (5, 10)}
            )


@suite
def appends(directory, scale):
    fd = os.open(directory / "bare", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    sync = getattr(os, "fdatasync", os.fsync)

    def bare(text):
        os.write(fd, text.encode())
        sync(fd)

    with SessionHistory.open(directory / "ours") as history:
        for size in (100, 100_000 * scale):
            session = conversation(history, texts(size))
            ours = with_text(partial(session.create_box, "Message", BoxOwner.USER))
            times = race({"ours": ours, "bare": with_text(bare)}, rounds=40, calls=25)
            name = f"Synced append, from {size:,} events"
            yield Row(name, times["ours"], "write + fdatasync", times["bare"], within=1.5, goal=1.2)
    os.close(fd)


@suite
def threads(directory, scale):
    messages, plain = texts(100 * scale), PlainAggregate(directory, [])
    with SessionHistory.open(directory / "ours") as history, ThreadPoolExecutor(8) as pool:
        sessions = [history.create_session(effective_context_tokens=CONTEXT) for _ in range(8)]
        writers = {
            "ours": [partial(session.create_box, "Message", BoxOwner.USER) for session in sessions],
            PLAIN: [partial(plain.append, Chat()) for _ in range(8)],
        }

        def all_append(appenders):
            return list(pool.map(lambda append: [append(text) for text in messages], appenders))

        times = race({name: partial(all_append, each) for name, each in writers.items()}, calls=1)
    name = f"Eight threads append {len(messages):,} messages each"
    yield from beside_peers(name, times, {PLAIN: (2, 4)})
