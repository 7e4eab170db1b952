"""Sessions of unusual shapes, and the less common operations, each at two sizes."""

import random
from functools import partial

from benchmarks.harness import growth, race, suite
from benchmarks.headline import reopen, turn, with_text
from benchmarks.workloads import CONTEXT, NOT_ASCII, commit, conversation, texts
from kcode_session_history import SessionHistory
from kcode_session_history.chatend import (
    BoxContent,
    BoxCreated,
    BoxDehydrated,
    BoxOwner,
    BoxRehydrated,
    BoxRepresentation,
    CanonicalUpdated,
    ToolLayoutChanged,
)


def updates(history, size):
    session, chance = conversation(history, texts(20)), random.Random(3)
    changes = [CanonicalUpdated(box_id=chance.randint(1, 20), content=it) for it in texts(size)]
    commit(session, changes)
    return session


def dehydrations(history, size):
    boxes = size // 4
    session = conversation(history, texts(boxes))
    for kind in (BoxDehydrated, BoxRehydrated, BoxDehydrated):
        commit(session, [kind(box_id=box_id) for box_id in range(1, boxes + 1)])
    return session


def tool_slots(history, size):
    session, chance = history.create_session(effective_context_tokens=CONTEXT), random.Random(4)
    slots = list(range(1, 21))
    kinds = [
        BoxCreated(name="File", owner=BoxOwner.tool("editor", str(n)), content="") for n in slots
    ]
    for text in texts(size // 2):
        kinds.append(CanonicalUpdated(box_id=chance.choice(slots), content=text))
        kinds.append(ToolLayoutChanged(tool_instance="editor", box_ids=chance.sample(slots, 10)))
    commit(session, kinds)
    return session


def not_ascii(history, size):
    return conversation(history, texts(size, words=NOT_ASCII))


def deep_metadata(history, size):
    nested = {"score": 0.5, "tags": ["a", "b"]}
    for level in range(8):
        nested = {"level": level, "inner": [nested]}
    return conversation(history, [BoxContent(text, metadata=nested) for text in texts(size)])


def small_objects(history, size):
    session = history.create_session(effective_context_tokens=CONTEXT)
    for text in texts(size // 10):
        session.stage_object(text.encode(), media_type="text/plain")
    return session


SHAPES = {
    "mostly updates": updates,
    "mostly dehydrations": dehydrations,
    "tool slots": tool_slots,
    "non-ASCII text": not_ascii,
    "deep metadata": deep_metadata,
    "one small object to ten": small_objects,
}


@suite
def shapes(directory, scale):
    for name, build in SHAPES.items():
        location = directory / build.__name__
        with SessionHistory.open(location) as history:
            sessions = {size: build(history, size) for size in (1000 * scale, 10_000 * scale)}
            reopenings = {size: partial(reopen, location, it.id) for size, it in sessions.items()}
            yield growth(f"Reopen, {name}", race(reopenings, rounds=5, calls=1), linear=True)
            turns = {size: with_text(partial(turn, it)) for size, it in sessions.items()}
            yield growth(f"Turn, {name}", race(turns), linear=True)


def change_early_box(session):
    session.update_box(3, f"revision {session.state.next_id}")
    return session.state.render()


@suite
def operations(directory, scale):
    with SessionHistory.open(directory) as history:
        sessions = {n: conversation(history, texts(n)) for n in (1000 * scale, 10_000 * scale)}
        new_box, hide = [("New", BoxOwner.USER, "Hello")], {2: BoxRepresentation.DEHYDRATED}
        calls = {
            "`projection`": lambda session: session.state.projection(),
            "Preview a new box": lambda session: session.state.projection_with_new_boxes(new_box),
            "Preview a dehydration": lambda it: it.state.projection_with_box_representations(hide),
            "Change an early box and render": change_early_box,
            "`at` the middle, and render": lambda it: it.state.at(it.state.next_id // 2).render(),
            "`read`": lambda session: history.read(session.id),
            "`archive_bytes`": lambda session: session.archive_bytes(),
            "`fork`": lambda session: history.fork(session.id),
            "`fork`, then `finish`": lambda session: history.finish(history.fork(session.id).id),
        }
        for name, call in calls.items():
            contenders = {size: partial(call, session) for size, session in sessions.items()}
            yield growth(f"{name}, messages", race(contenders, rounds=5, calls=1), linear=True)
        statuses = {size: session.state.status for size, session in sessions.items()}
        yield growth("`status`, messages", race(statuses), linear=False)
