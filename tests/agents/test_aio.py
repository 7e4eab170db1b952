import asyncio
import contextvars
import errno
import inspect
import multiprocessing
import threading
from datetime import UTC, datetime

import anyio
import pytest

from kcode_session_history import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    Session,
    SessionHistory,
    StorageError,
)
from kcode_session_history.aio import AsyncSession, AsyncSessionHistory
from kcode_session_history.chatend import BoxOwner

pytestmark = pytest.mark.anyio

SIZE = {"effective_context_tokens": 1000}


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def parameters(method):
    return [(it.name, it.kind, it.default) for it in inspect.signature(method).parameters.values()]


async def cancel_while_held(disk, call, times=1, error=None):
    """Cancel a call whose sync is held, and see that it waits while the loop runs on."""
    disk.hold()
    task = asyncio.create_task(call)
    assert await asyncio.to_thread(disk.reached.wait, 10)
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0.005)
        assert not task.done()
    disk.release(error)
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    ("sync", "twin"), [(SessionHistory, AsyncSessionHistory), (Session, AsyncSession)]
)
def test_every_public_name_has_an_async_twin_with_the_same_parameters(sync, twin):
    assert public(twin) == public(sync)
    for name in public(sync):
        assert getattr(twin, name).__doc__, name
        if callable(getattr(sync, name)):
            assert parameters(getattr(twin, name)) == parameters(getattr(sync, name)), name


async def test_a_session_lives_its_whole_life_through_await(history):
    history = AsyncSessionHistory(history)
    async with history.create_session(**SIZE) as session:
        box = await session.create_box("Page", BoxOwner.USER, "A long page")
        await session.summarize_box(box, "Short")
        assert "Short" in session.state.render()
    with pytest.raises(ConflictError, match="closed"):
        await session.retire_box(box)
    fork = await history.fork(session.id, at=1)
    assert "A long page" in fork.state.render()
    receipt = await history.finish(session.id)
    assert await history.receipts() == [receipt]


async def test_opening_can_be_awaited_entered_or_made_a_task(tmp_path):
    async with AsyncSessionHistory.open(tmp_path) as entered:
        session = await entered.create_session(**SIZE)
    awaited = await AsyncSessionHistory.open(tmp_path, read_only=True)
    async with awaited, await asyncio.create_task(AsyncSessionHistory.in_memory()) as empty:
        assert (await awaited.get(session.id)).phase == "active"
        assert await empty.summaries() == []
    for closed in (entered, awaited, empty):
        with pytest.raises(ConflictError, match="closed"):
            await closed.summaries()
    with pytest.raises(NotFoundError):
        await AsyncSessionHistory.open(tmp_path / "missing", read_only=True)


@pytest.mark.parametrize("times", [1, 3])
async def test_a_cancelled_write_settles_first(held_history, disk, tmp_path, times):
    session = await AsyncSessionHistory(held_history).create_session(**SIZE)
    await cancel_while_held(disk, session.create_box("Held", BoxOwner.USER, "text"), times)
    assert len(session.state.events) == 1
    with SessionHistory.open(tmp_path) as reopened:
        assert reopened.read(session.id).state.to_dict() == session.state.to_dict()
    assert await session.create_box("Next", BoxOwner.USER, "text") == 2


async def test_a_cancelled_write_that_fails_is_still_cancelled(held_history, disk):
    session = await AsyncSessionHistory(held_history).create_session(**SIZE)
    write = session.create_box("Held", BoxOwner.USER, "text")
    await cancel_while_held(disk, write, error=OSError(errno.EIO, "I/O error"))
    assert len(session.state.events) == 0
    with pytest.raises(StorageError):
        await session.create_box("Next", BoxOwner.USER, "text")


@pytest.mark.parametrize("timeout", [asyncio.timeout, anyio.fail_after])
async def test_a_timeout_waits_for_the_write(held_history, disk, timeout):
    session = await AsyncSessionHistory(held_history).create_session(**SIZE)
    disk.hold()
    asyncio.get_running_loop().call_later(0.05, disk.release)
    with pytest.raises(TimeoutError):
        if timeout is asyncio.timeout:
            async with timeout(0.01):
                await session.create_box("Held", BoxOwner.USER, "text")
        else:
            with timeout(0.01):
                await session.create_box("Held", BoxOwner.USER, "text")
    assert len(session.state.events) == 1


async def test_the_state_can_be_read_while_a_write_is_held(held_history, disk):
    session = await AsyncSessionHistory(held_history).create_session(**SIZE)
    disk.hold()
    write = asyncio.create_task(session.create_box("Held", BoxOwner.USER, "unsynced"))
    assert await asyncio.to_thread(disk.reached.wait, 10)
    assert "unsynced" not in session.state.render()
    assert (dict(session.objects), session.is_sealed) == ({}, False)
    disk.release()
    assert await write == 1


async def test_a_store_opened_for_a_cancelled_task_is_closed(tmp_path, monkeypatch):
    opened, real_open = [], SessionHistory.open
    monkeypatch.setattr(
        SessionHistory, "open", lambda *a, **k: opened.append(real_open(*a, **k)) or opened[0]
    )
    task = asyncio.create_task(AsyncSessionHistory.open(tmp_path))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(ConflictError, match="closed"):
        opened[0].summaries()


async def test_processing_completes_a_command_or_gives_it_back(held_history, disk):
    history = AsyncSessionHistory(held_history)
    session = await history.create_session(**SIZE)
    command = (await history.enqueue_command(session.id, idempotency_id="1", kind="message")).value

    async def process(outcome):
        async with history.processing(command.id) as claim:
            claim.outcome = outcome()

    await cancel_while_held(disk, process(dict))
    assert (await history.get_command(command.id)).status == "pending"
    await history.complete_command((await history.claim_command(command.id)).id)
    command = (await history.enqueue_command(session.id, idempotency_id="2", kind="message")).value
    with pytest.raises(ZeroDivisionError):
        await process(lambda: 1 / 0)
    assert (await history.get_command(command.id)).status == "pending"
    await process(lambda: "done")
    assert (await history.get_command(command.id)).outcome == "done"


async def test_waiting_for_a_stop_can_be_cancelled(history, session):
    history = AsyncSessionHistory(history)
    assert await history.wait_for_stop(session.id, 0.01) is None
    with pytest.raises(InvalidInputError):
        await history.wait_for_stop(session.id, -1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(history.wait_for_stop(session.id), 0.01)
    waiting = asyncio.create_task(history.wait_for_stop(session.id))
    stop = await history.request_stop(session.id, idempotency_id="1")
    assert await waiting == stop.value


async def test_objects_stream_without_blocking(history):
    history, data = AsyncSessionHistory(history), bytes(range(256)) * 5000
    session = await history.create_session(**SIZE)
    name = await session.stage_object(data, media_type="image/png", file_name="chart.png")
    async with session.open_object(name) as stream:
        assert (stream.size, stream.file_name) == (len(data), "chart.png")
        assert await stream.read(3) == data[:3]
    stream = await history.open_object(session.id, name)
    assert b"".join([chunk async for chunk in stream.chunks()]) == data
    assert stream.sync.closed


async def test_tasks_share_a_session(history):
    session = await AsyncSessionHistory(history).create_session(**SIZE)
    writes = (session.create_box("Box", BoxOwner.USER, str(number)) for number in range(100))
    assert sorted(await asyncio.gather(*writes)) == list(range(1, 101))


async def test_calls_run_off_the_loop_with_the_callers_context():
    request, seen = contextvars.ContextVar("request"), set()

    def clock():
        seen.add((request.get(), threading.current_thread() is threading.main_thread()))
        return datetime.now(UTC)

    request.set("mine")
    async with AsyncSessionHistory.in_memory(clock=clock) as history:
        await history.create_session(**SIZE)
    assert seen == {("mine", False)}


@pytest.mark.parametrize("is_async", [False, True])
async def test_fit_takes_either_kind_of_summarizer(history, is_async):
    history = AsyncSessionHistory(history)
    session = await history.create_session(**SIZE)
    box = await session.create_box("Page", BoxOwner.CONTROLLER, "tide " * 2000)
    await session.create_box("Reply", BoxOwner.AGENT, "Read.")

    async def summarize(box):
        return f"A page of a session that is {(await history.get(session.id)).phase}."

    fitted = await session.fit(summarize=summarize if is_async else lambda box: "It is active.")
    assert fitted.summarized == (box,)
    assert "is active." in session.state.render()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_threads_of_its_own():
    async def count():
        async with AsyncSessionHistory.in_memory() as history:
            return len(await history.summaries())

    assert asyncio.run(count()) == 0
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(count()))
    child.start()
    child.join(10)
    child.kill()
    assert child.exitcode == 0
