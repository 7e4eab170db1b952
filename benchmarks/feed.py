"""The feed: what it costs a writer, how soon a subscriber hears, and how fast one catches up."""

import multiprocessing
import statistics
import time
from contextlib import contextmanager
from functools import partial

from eventsourcing.application import Application

from benchmarks.harness import Row, race, suite
from benchmarks.headline import with_text
from benchmarks.peers import Chat
from benchmarks.workloads import conversation, fill, texts
from kcode_session_history import SessionHistory
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.infrastructure.files.file_store import FileStore


def subscriber(location, delays):
    with SessionHistory.open(location) as history:
        changes = history.subscribe(history.last_position())
        delays.put(None)
        for change in changes:
            if change.event and change.event.kind.name == "Timed":
                delays.put(time.time() - float(change.event.kind.content.text))


@contextmanager
def subscribed(location):
    """Run a subscriber in another process. It reports how late each timed box reaches it."""
    processes = multiprocessing.get_context("fork")
    delays = processes.SimpleQueue()
    process = processes.Process(target=subscriber, args=(location, delays))
    process.start()
    try:
        delays.get()
        yield process, delays
    finally:
        process.kill()
        process.join()


def delay_row(name, location):
    with SessionHistory.open(location) as history, subscribed(location) as (_, delays):
        session, found = conversation(history, texts(1)), []
        for number in range(100):
            time.sleep(number % 20 / 1000)
            session.create_box("Timed", BoxOwner.USER, str(time.time()))
            found.append(delays.get())
    return Row(f"{name}, the slowest of 100", max(found), "the bound", 0.05, within=1)


def append_rows(directory):
    def appends(history):
        session = conversation(history, texts(100))
        return with_text(partial(session.create_box, "Message", BoxOwner.USER))

    unmarked = FileStore.open(directory / "unmarked")
    unmarked.logs._mark = lambda session_id: None  # noqa: SLF001
    with SessionHistory(unmarked) as without, SessionHistory.open(directory / "marked") as history:
        contenders = {"ours": appends(history), "without": appends(without)}
        timed = partial(race, rounds=20, calls=200, average=statistics.fmean)
        times = timed(contenders)
        yield Row("An append", times["ours"], "without the feed", times["without"], within=1.1)
        with subscribed(directory / "marked"):
            times = timed(contenders)
        name = "An append, with a subscriber"
        yield Row(name, times["ours"], "without the feed", times["without"], within=1.1)


def idle_row(directory, sizes):
    polls = {}
    for size in sizes:
        fill(directory / str(size), size)
        history = SessionHistory.open(directory / str(size))
        polls[size] = history.subscribe(history.last_position()).poll
    times = race(polls, calls=200)
    name = f"An idle subscriber's poll, {sizes[1]:,} sessions"
    return Row(name, times[sizes[1]], f"at {sizes[0]}", times[sizes[0]], within=1.2)


def catch_up_row(directory, sessions, size):
    def ours():
        with SessionHistory.open(place / "ours") as history:
            position = 0
            while changes := history.changes(position):
                position = changes[-1].position

    def theirs():
        application, position = Application(env), 0
        while page := application.recorder.select_notifications(position + 1, 1000):
            position = page[-1].id
            list(map(application.mapper.to_domain_event, page))
        application.close()

    (place := directory / f"catching-up-{sessions}").mkdir()
    env = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(place / "peer.db")}
    application, messages = Application(env), texts(size)
    with SessionHistory.open(place / "ours") as history:
        for _ in range(sessions):
            conversation(history, messages).close()
            chat = Chat()
            for text in messages:
                chat.say(text)
            application.save(chat)
    application.close()
    times = race({"ours": ours, "theirs": theirs}, rounds=3, calls=1)
    name = f"Catch up on {sessions * size:,} events of {sessions:,} sessions"
    return Row(name, times["ours"], "eventsourcing on SQLite", times["theirs"], at_least=1, goal=2)


@suite
def feed(directory, scale):
    yield from append_rows(directory)
    yield delay_row("From a write to another process", directory / "delays")
    yield idle_row(directory, (20, 10_000 * scale))
    for sessions in (10, 1000):
        yield catch_up_row(directory, sessions, 100_000 * scale // sessions)
