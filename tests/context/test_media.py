"""Large media is stored as objects, and comes back identical."""

import json
import textwrap

import pytest
from click.testing import CliRunner

from kcode_session_history import (
    CompletionReceipt,
    ConflictError,
    NotFoundError,
    SessionHistory,
    integration,
)
from kcode_session_history.aio import AsyncSessionHistory
from kcode_session_history.application import media_cache
from kcode_session_history.chatend import BoxContent, BoxOwner
from kcode_session_history.cli import main
from kcode_session_history.copying import copy_store
from kcode_session_history.testing import SimulatedDisk
from tests.context.support import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    RESPONSES,
    SIZE,
    base64_of,
    call,
    data_of,
    image,
    log_bytes,
    result,
    said,
    screenshot,
    user,
)

DATA = base64_of(0)
PDF = f"data:application/pdf;base64,{DATA}"
PDF_SOURCE = {"type": "base64", "media_type": "application/pdf", "data": DATA}
KINDS = [
    *((it, [user([image(it, DATA)])]) for it in FORMATS),
    (ANTHROPIC, [user([{"type": "document", "source": PDF_SOURCE}])]),
    (CHAT, [user([{"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}])]),
    (CHAT, [user([{"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}}])]),
    (RESPONSES, [user([{"type": "input_file", "filename": "a.pdf", "file_data": PDF}])]),
    *(
        (it, [user("Look."), call(it, "c1"), result(it, "c1", [image(it, DATA)])])
        for it in (ANTHROPIC, RESPONSES)
    ),
    (
        RESPONSES,
        [
            user("Look."),
            {"type": "computer_call", "id": "cu_1", "call_id": "c1", "action": {"type": "wait"}},
            {
                "type": "computer_call_output",
                "call_id": "c1",
                "output": {
                    "type": "computer_screenshot",
                    "image_url": f"data:image/png;base64,{DATA}",
                },
            },
        ],
    ),
    (
        RESPONSES,
        [
            user("Draw."),
            {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": DATA},
        ],
    ),
]
SHOTS = [screenshot(1), said("I see."), screenshot(2)]


def test_each_kind_of_media_is_an_object_and_comes_back_identical(open_history):
    history, reader = open_history(), open_history(read_only=True)
    for format, messages in KINDS:
        session = history.create_session(**SIZE)
        session.add_messages(messages, format=format)
        assert [session.read_object(it) for it in session.objects] == [data_of(0)], messages[-1]
        assert log_bytes(history, session.id) < 4000
        for state in (session.state, reader.read(session.id).state):
            assert json.dumps(state.messages(format)) == json.dumps(messages)
            assert state.stored_messages() == messages


@pytest.mark.parametrize(
    "data", [textwrap.fill(DATA, 76), DATA + "A", DATA[:-4] + "QR==", "é" + DATA], ids=range(4)
)
def test_base64_that_would_not_survive_decoding_comes_back_identical_too(data):
    session = SessionHistory.in_memory().create_session(**SIZE)
    session.add_messages(messages := [user([image(ANTHROPIC, data)])], format=ANTHROPIC)
    assert len(session.objects) == 1
    assert session.state.stored_messages() == messages


def test_media_becomes_an_object_from_64_kib_of_base64(session):
    session.add_messages([screenshot(1, 48 * 1024 - 3)], format=ANTHROPIC)
    assert not session.objects
    session.add_messages([screenshot(1, 48 * 1024)], format=ANTHROPIC)
    assert len(session.objects) == 1


def test_an_object_is_converted_to_each_format(session):
    session.add_messages([screenshot(0)], format=ANTHROPIC)
    for format in FORMATS:
        assert session.state.messages(format) == [user([image(format, DATA)])]


def test_allocations_follow_the_boxes_of_their_call(session):
    assert session.add_messages(SHOTS, format=ANTHROPIC) == [1, 2, 3]
    assert list(session.objects) == ["pending:4", "pending:5"]
    assert session.add_messages([said("Two.")], format=ANTHROPIC) == [6]


def test_a_fork_has_its_own_media_even_if_it_begins_between_a_box_and_its_object(history, session):
    session.add_messages(SHOTS, format=ANTHROPIC)
    session.add_messages([said("Later.")], format=ANTHROPIC)
    early, whole = history.fork(session.id, at=1), history.fork(session.id)
    history.finish(session.id)
    late = history.fork(session.id)
    assert early.state.messages(ANTHROPIC) == SHOTS
    assert whole.state.messages(ANTHROPIC) == [*SHOTS, said("Later.")]
    assert late.state.messages(ANTHROPIC) == [*SHOTS, said("Later.")]


def test_an_archive_has_the_media_for_new_readers_and_for_older_states(open_history):
    history = open_history()
    session = history.create_session(**SIZE)
    session.add_messages(SHOTS, format=ANTHROPIC)
    before = open_history().read(session.id).state
    archive_id = history.finish(session.id).session_object_id
    for state in (before, session.state, open_history().read(archive_id).state):
        assert state.messages(ANTHROPIC) == SHOTS
    assert len(history.read_archive(archive_id)) < 10_000


def test_a_copy_of_a_store_has_the_media_of_live_and_completed_sessions(tmp_path, postgres_url):
    with SessionHistory.open(tmp_path / "first") as history:
        live, done = history.create_session(**SIZE), history.create_session(**SIZE)
        for session in (live, done):
            session.add_messages(SHOTS, format=ANTHROPIC)
        history.finish(done.id)
    for source, target in ((tmp_path / "first", postgres_url), (postgres_url, tmp_path / "last")):
        copy_store(source, target)
        with SessionHistory.open(target) as history:
            for session in (live, done):
                assert history.read(session.id).state.messages(ANTHROPIC) == SHOTS


def test_import_and_export_carry_media(tmp_path):
    store = ["--data", str(tmp_path)]
    session_id = CliRunner().invoke(main, ["import", "-", *store], json.dumps(SHOTS)).stdout.strip()
    for options in ([], ["--as-stored"]):
        exported = CliRunner().invoke(main, ["export", session_id, *store, *options])
        assert json.loads(exported.stdout) == SHOTS
    assert len(list(tmp_path.rglob("*.pending-object"))) == 2


def test_a_batch_reads_its_own_media_and_stores_it_once(open_history):
    session = open_history().create_session(**SIZE)
    session.add_messages(SHOTS[:2], format=ANTHROPIC)
    for _ in range(2):
        with session.batch("turn") as batch:
            assert batch.add_messages(SHOTS[2:], format=ANTHROPIC) == [4]
            with pytest.raises(ConflictError):
                batch.add_messages([screenshot(3), result(ANTHROPIC, "no", "")], format=ANTHROPIC)
            batch.add_messages([said("Two.")], format=ANTHROPIC)
            assert batch.state.messages(ANTHROPIC) == [*SHOTS, said("Two.")]
    assert list(session.objects) == ["pending:3", "pending:5"]
    assert open_history().read(session.id).state.messages(ANTHROPIC) == [*SHOTS, said("Two.")]


def test_a_batch_that_raises_leaves_no_object(session):
    with pytest.raises(KeyError), session.batch() as batch:
        batch.add_messages([screenshot(1)], format=ANTHROPIC)
        assert batch.state.messages(ANTHROPIC) == [screenshot(1)]
        raise KeyError
    assert not session.objects
    session.add_messages([screenshot(2)], format=ANTHROPIC)
    assert session.state.messages(ANTHROPIC) == [screenshot(2)]


def test_each_object_of_a_batch_costs_two_more_syncs():
    disk, syncs = SimulatedDisk(), []
    session = disk.open_history().create_session(**SIZE)
    for messages in ([user("Hello")], SHOTS):
        operations = []
        with disk.watching(operations.append), session.batch() as batch:
            batch.add_messages(messages, format=ANTHROPIC)
        syncs.append(sum(it.name.startswith("sync") for it in operations))
    assert syncs == [1, 5]


def test_a_stale_handle_cannot_replace_the_media_of_the_one_that_won(open_history):
    winner = open_history().create_session(**SIZE)
    loser = open_history().open_session(winner.id)
    winner.add_messages([screenshot(1)], format=ANTHROPIC)
    with pytest.raises(ConflictError):
        loser.add_messages([screenshot(2)], format=ANTHROPIC)
    assert open_history().read(winner.id).state.messages(ANTHROPIC) == [screenshot(1)]


def test_media_outlasts_hiding_folding_and_popping(session):
    first, *_ = session.add_messages([user("Task"), said("Go on."), *SHOTS], format=ANTHROPIC)
    whole = session.state.messages(ANTHROPIC)
    session.dehydrate_boxes([3])
    assert base64_of(1) not in json.dumps(session.state.messages(ANTHROPIC))
    assert session.state.added_message(3) == screenshot(1)
    session.rehydrate_box(3)
    session.add_messages([said("Two.")], format=ANTHROPIC)
    asked = []
    session.compact(asked.extend, keep_tokens=0, format=ANTHROPIC)
    assert screenshot(1) in asked
    session.undo_compaction()
    assert session.pop_messages(2) == [screenshot(2), said("Two.")]
    assert session.state.messages(ANTHROPIC) == whole[:-1]
    assert session.state.at(first + 6).messages(ANTHROPIC) == whole


def test_a_state_that_cannot_reach_an_object_raises_not_found(open_history):
    history = open_history()
    session = history.create_session(**SIZE)
    session.add_messages(SHOTS, format=ANTHROPIC)
    detached = integration.replay(session.state.metadata, session.archive_bytes())
    with open_history() as other:
        closed = other.read(session.id).state
        assert closed.messages(ANTHROPIC) == SHOTS

    history.request_ingress(session.id)
    history.start_ingress(session.id)
    session.seal()
    elsewhere = dict.fromkeys(session.objects, "theirs")
    history.complete(session.id, CompletionReceipt(session_object_id="s", object_ids=elsewhere))

    for state in (detached, closed, session.state):
        assert "I see." in state.render()
        with pytest.raises(NotFoundError):
            state.messages(ANTHROPIC)
        with pytest.raises(NotFoundError):
            state.stored_messages()


def test_a_staged_image_that_a_box_names_reaches_the_model_as_an_image(history, session):
    photo = session.stage_object(data_of(0), media_type="image/png")
    upload = history.stage_object(session.id, data_of(1, 30), media_type="image/png")
    sheet = session.stage_object(b"a,b", media_type="text/csv")
    session.create_box("Question", BoxOwner.USER, BoxContent("Where?", [photo, upload, sheet]))
    history.finish(session.id)
    for format in FORMATS:
        (message,) = history.read(session.id).state.messages(format)
        text, *images = message["content"]
        assert text["text"].startswith("Where?") and sheet in text["text"]
        assert images == [image(format, DATA), image(format, base64_of(1, 30))]


@pytest.fixture
def encodings(monkeypatch):
    """The size of each object that is read for a request."""
    sizes, encode = [], media_cache.encoded
    monkeypatch.setattr(
        media_cache, "encoded", lambda data, **how: sizes.append(len(data)) or encode(data, **how)
    )
    return sizes


def test_a_later_request_reads_no_object_again(history, session, encodings):
    session.add_messages(SHOTS, format=ANTHROPIC)
    session.close()
    for format in FORMATS:
        with history.open_session(session.id) as reopened:
            reopened.state.request(format)
    assert len(encodings) == 2


def test_screenshots_that_overflow_the_cache_evict_neither_the_log_nor_each_other_in_turn(
    encodings,
):
    history = SessionHistory.in_memory(cache_bytes=33 * len(DATA))
    with history.create_session(**SIZE) as session:
        session.add_messages(shots := [*map(screenshot, range(40))], format=ANTHROPIC)
        first_event = session.state.events[0]
    for _ in range(4):
        encodings.clear()
        with history.open_session(session.id) as session:
            assert session.state.events[0] is first_event, "the log was replayed"
            assert session.state.messages(ANTHROPIC) == shots
    assert 7 <= len(encodings) <= 20


@pytest.mark.anyio
async def test_async_calls_and_batches_store_media(history):
    session = await AsyncSessionHistory(history).create_session(**SIZE)
    await session.add_messages(SHOTS[:2], format=ANTHROPIC)
    async with session.batch() as batch:
        await batch.add_messages(SHOTS[2:], format=ANTHROPIC)
    assert len(session.objects) == 2
    assert session.state.messages(ANTHROPIC) == SHOTS
