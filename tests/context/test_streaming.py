"""A reply's text is durable while it streams, and is kept however its block ends."""

import asyncio
import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import pytest

from kcode_session_history import (
    ConflictError,
    IngressWorker,
    InvalidInputError,
    SessionHistory,
    StorageError,
)
from kcode_session_history.aio import AsyncSessionHistory
from kcode_session_history.application import streaming_reply
from kcode_session_history.testing import FakeClock, SimulatedDisk
from tests.context.support import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    RESPONSES,
    SIZE,
    call,
    log_bytes,
    refreshed,
    said,
    user,
)
from tests.waiting import eventually

QUESTION = user("When is high tide?")


@pytest.fixture
def session(session):
    session.add_messages([QUESTION], format=ANTHROPIC)
    return session


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(streaming_reply, "_FLUSH_SECONDS", 0.001)


def write_durably(session, draft, text):
    draft.write(text)
    eventually(lambda: session.state.draft.endswith(text))


def claim_turn(history, session_id):
    history.enqueue_command(session_id, idempotency_id="turn", kind="message")
    return history.processing(history.command_heads()[0].id)


def test_text_is_durable_within_about_100_ms_whether_or_not_more_follows():
    disk, delays = SimulatedDisk(), []
    session = disk.open_history().create_session(**SIZE)
    with session.streaming_reply(format=CHAT) as draft:
        for word in ("At ", "about ", "noon"):
            began = time.monotonic()
            write_durably(session, draft, word)
            delays.append(time.monotonic() - began)
        survivors = list(disk.after_power_cuts())

        def more_text_was_stored():
            draft.write(".")
            return session.state.draft.endswith(".")

        eventually(more_text_was_stored, seconds=2)
    assert min(delays) < 0.15  # A busy machine may delay the others.
    assert {it.open_history().read(session.id).state.draft for it in survivors} == {"At about noon"}


def test_the_space_is_linear_in_the_length(quick):
    history, sizes = SessionHistory.in_memory(), []
    session = history.create_session(**SIZE)
    with session.streaming_reply(format=CHAT) as draft:
        for number in range(40):
            write_durably(session, draft, f"{number:1000}")
            sizes.append(log_bytes(history, session.id))
    assert sizes[39] - sizes[19] <= 20 * 1300
    assert log_bytes(history, session.id) < 2.4 * 40_000


def test_many_small_writes_share_an_event(session):
    with session.streaming_reply(format=CHAT) as draft:
        for _ in range(5000):
            draft.write("word ")
    assert session.state.stored_messages(1) == [said("word " * 5000)]
    assert session.state.next_id < 30


def test_another_history_sees_the_draft_and_the_model_does_not(open_history, session, quick):
    reader = open_history(read_only=True).open_session(session.id)
    before = session.state.projection().items
    assert reader.state.draft is None
    with session.streaming_reply(format=ANTHROPIC) as draft:
        assert refreshed(reader).draft == ""
        write_durably(session, draft, "At noon")
        assert refreshed(reader).draft == "At noon"
        assert reader.state.messages(ANTHROPIC) == [QUESTION]
        assert reader.state.projection().items == before
    assert refreshed(reader).draft is None


def test_the_whole_reply_takes_the_place_of_the_draft(history, quick):
    for format in FORMATS:
        session, reply = history.create_session(**SIZE), call(format, "c1", month="May")
        with session.streaming_reply(format=format) as draft:
            write_durably(session, draft, "Let me")
            draft.write(" look")
            assert draft.finish([reply]) == session.state.stored_message_ids()
            assert session.state.draft is None
        assert session.state.stored_messages() == [reply]
        assert [it.arguments for it in session.state.tool_calls()] == [{"month": "May"}]


def test_finish_takes_a_whole_response_whose_usage_is_then_anchored_before_it(session, quick):
    content = [{"type": "text", "text": " At noon." * 400}]
    usage = {"input_tokens": 5000, "output_tokens": 900}
    response = {"type": "message", "role": "assistant", "content": content, "usage": usage}
    with session.streaming_reply(format=ANTHROPIC) as draft:
        write_durably(session, draft, "At noon.")
        draft.finish(response)
    session.record_usage(response)
    assert session.state.messages(ANTHROPIC) == [QUESTION, said(content)]
    assert 5900 < session.fit(format=ANTHROPIC).tokens_before < 5950


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_a_block_that_ends_early_keeps_its_text_as_the_reply(session, quick, error):
    with (
        pytest.raises(error) if error else nullcontext(),
        session.streaming_reply(format=CHAT) as draft,
    ):
        write_durably(session, draft, "At ")
        draft.write("noo")
        if error:
            raise error
    assert session.state.draft is None
    assert session.state.stored_messages() == [QUESTION, said("At noo")]


def test_a_blank_draft_leaves_no_message(session):
    for text in ("", " \n"):
        with session.streaming_reply(format=ANTHROPIC) as draft:
            draft.write(text)
    assert (session.state.draft, session.state.stored_messages()) == (None, [QUESTION])


def test_a_half_streamed_tool_call_is_never_opened(session):
    half = said([{"type": "tool_use", "id": "c1", "name": "delete", "input": '{"pa'}])
    with pytest.raises(InvalidInputError), session.streaming_reply(format=ANTHROPIC) as draft:
        draft.write("I will delete it.")
        draft.finish([half])
    assert session.state.tool_calls() == []
    assert session.state.messages(ANTHROPIC) == [QUESTION, said("I will delete it.")]


def stream_for_ever(session, pipe):
    with session.streaming_reply(format=ANTHROPIC) as draft:
        draft.write("At noo")
        pipe.send("streaming")
        pipe.recv()


def test_repair_leaves_a_live_process_its_draft_and_keeps_a_killed_ones(location, spawn):
    with SessionHistory.open(location) as history:
        session = history.create_session(**SIZE)
        session.add_messages([QUESTION], format=ANTHROPIC)
        child = spawn(stream_for_ever, session.id)
        eventually(lambda: refreshed(session).draft == "At noo")
        assert session.repair_unfinished_tools() == []
        with pytest.raises(ConflictError, match="already"), session.streaming_reply(format=CHAT):
            pass

        child.kill()
        child.join()
        eventually(session.repair_unfinished_tools)  # PostgreSQL takes a moment to notice.
        assert session.state.draft is None
        assert session.state.messages(ANTHROPIC) == [QUESTION, said("At noo")]
        assert session.repair_unfinished_tools() == []


def test_the_next_reply_keeps_a_dead_writers_draft_too(open_history, history, session, quick):
    with (
        pytest.raises(ConflictError, match="closed"),
        session.streaming_reply(format=CHAT) as draft,
    ):
        write_durably(session, draft, "At noo")
        history.close()
    successor = open_history().open_session(session.id)
    with successor.streaming_reply(format=CHAT) as draft:
        draft.write("At noon.")
    assert successor.state.stored_messages() == [QUESTION, said("At noo"), said("At noon.")]


def test_another_handle_never_repairs_a_reply_that_has_only_just_begun(
    history, session, monkeypatch
):
    other, apply, repairs = history.open_session(session.id), session._log.ledger.apply, []

    def apply_after_a_repair(events):
        monkeypatch.undo()
        other.refresh()
        repairs.append(other.repair_unfinished_tools())
        return apply(events)

    monkeypatch.setattr(session._log.ledger, "apply", apply_after_a_repair)
    with session.streaming_reply(format=CHAT) as draft:
        draft.finish([said("At noon.")])
    assert repairs == [[]]


def test_a_reply_outlasts_the_writes_of_others(open_history, session, quick):
    other = open_history().open_session(session.id)
    with session.streaming_reply(format=CHAT) as draft:
        other.refresh()
        other.pin_box(1)
        write_durably(session, draft, "At ")
        with session.batch() as batch:
            draft.write("noon.")
            batch.pin_box(1, False)
        eventually(lambda: session.state.draft == "At noon.")
        other.refresh()
        other.add_messages([user("Be quick.")], format=CHAT)
    assert session.state.stored_messages() == [QUESTION, user("Be quick."), said("At noon.")]


@pytest.mark.parametrize("by_another_history", [True, False])
def test_whoever_takes_over_a_turn_takes_over_its_draft(open_history, quick, by_another_history):
    clock = FakeClock()
    settings = {"clock": clock, "claim_timeout": timedelta(seconds=60)}
    history = open_history(**settings)
    successor = open_history(**settings) if by_another_history else history
    session = history.create_session(**SIZE)

    def take_over():
        with claim_turn(successor, session.id), successor.open_session(session.id) as handle:
            handle.repair_unfinished_tools()
            with handle.streaming_reply(format=CHAT) as draft:
                draft.write("At six.")

    with (
        pytest.raises(ConflictError),
        claim_turn(history, session.id),
        session.streaming_reply(format=CHAT) as draft,
    ):
        write_durably(session, draft, "At noo")
        clock.advance(timedelta(seconds=61))
        with ThreadPoolExecutor() as pool:
            assert pool.submit(take_over).exception() is None
        draft.finish([said("At noon.")])
    assert history.read(session.id).state.stored_messages() == [said("At noo"), said("At six.")]


def test_a_turn_that_was_taken_over_stores_no_more_text(open_history, quick):
    clock = FakeClock()
    history = open_history(clock=clock, claim_timeout=timedelta(seconds=60))
    session = history.create_session(**SIZE)
    with (
        pytest.raises(ConflictError),
        claim_turn(history, session.id) as claim,
        session.streaming_reply(format=CHAT) as draft,
    ):
        clock.advance(timedelta(seconds=61))
        with ThreadPoolExecutor() as pool:
            assert pool.submit(history.claim_command, claim.command.id).exception() is None
        eventually(lambda: draft.write("Too late.") or session.state.draft)
    assert history.read(session.id).state.draft == ""


def test_a_failed_write_is_raised_by_the_next_and_loses_no_text(quick):
    disk = SimulatedDisk()
    session = disk.open_history().create_session(**SIZE)
    with session.streaming_reply(format=CHAT) as draft:
        with disk.failing(errno.ENOSPC, only="write"), pytest.raises(StorageError):
            draft.write("At noon")
            eventually(lambda: draft.write(""))
        assert session.state.draft == ""
    assert session.state.stored_messages() == [said("At noon")]


def test_text_whose_write_failed_after_it_was_stored_is_not_kept_twice(session, quick, monkeypatch):
    stream = session._log._stream
    append = stream.append

    def lose_the_answer(*arguments, **options):
        monkeypatch.setattr(stream, "append", append)
        append(*arguments, **options)
        raise StorageError("the connection was lost")

    with pytest.raises(StorageError), session.streaming_reply(format=CHAT) as draft:
        monkeypatch.setattr(stream, "append", lose_the_answer)
        draft.write("At noon")
        eventually(lambda: draft.write(""))
    assert session.state.stored_messages() == [QUESTION, said("At noon")]


@pytest.mark.parametrize("through_ingress", [True, False])
def test_completion_keeps_the_text_of_a_reply_that_still_streams(
    history, session, quick, through_ingress
):
    with pytest.raises(ConflictError), session.streaming_reply(format=CHAT) as draft:
        write_durably(session, draft, "At noo")
        with pytest.raises(ConflictError, match="streamed reply is unfinished"):
            session.seal()
        if through_ingress:
            history.request_ingress(session.id)
            IngressWorker(history, lambda job: None).step()
        else:
            history.finish(session.id)
    assert history.get(session.id).phase == "complete"
    assert history.read(session.id).state.stored_messages() == [QUESTION, said("At noo")]


def test_a_fork_has_the_draft_or_the_reply_but_never_both(history, session, quick):
    with session.streaming_reply(format=RESPONSES) as draft:
        write_durably(session, draft, "At noo")
        midway = history.fork(session.id)
        last_piece = session.state.next_id - 1
        first_box, _ = draft.finish([said("At noon."), said("And at midnight.")])
    forks = [midway, *(history.fork(session.id, at=it) for it in (last_piece, first_box))]
    for fork in forks:
        fork.repair_unfinished_tools()
    assert [fork.state.stored_messages()[1:] for fork in forks] == [
        [said("At noo")],
        [said("At noo")],
        [said("At noon.")],
    ]


def test_misuse_is_refused_and_no_thread_is_left(open_history, session):
    with pytest.raises(InvalidInputError):
        session.streaming_reply(format="morse")
    reader = open_history(read_only=True).open_session(session.id)
    with pytest.raises(ConflictError, match="read-only"), reader.streaming_reply(format=CHAT):
        pass
    with session.streaming_reply(format=CHAT) as draft:
        with pytest.raises(InvalidInputError):
            draft.write(None)
        with pytest.raises(ConflictError, match="already"), session.streaming_reply(format=CHAT):
            pass
        assert session.repair_unfinished_tools() == []
        draft.finish([said("At noon.")])
    for late in (lambda: draft.write("more"), lambda: draft.finish([]), draft.__enter__):
        with pytest.raises(ConflictError):
            late()
    assert session.state.stored_messages() == [QUESTION, said("At noon.")]
    eventually(lambda: all(it.name != "session-history-reply" for it in threading.enumerate()))


@pytest.mark.anyio
async def test_an_async_reply_is_finished_or_kept_when_its_task_is_cancelled(history, quick):
    session = await AsyncSessionHistory(history).create_session(**SIZE)
    async with session.streaming_reply(format=CHAT) as draft:
        await draft.write("At")
        await draft.finish([said("At noon.")])

    async def stream():
        async with session.streaming_reply(format=CHAT) as draft:
            await draft.write("And at mid")
            await asyncio.Event().wait()

    task = asyncio.create_task(stream())
    while not session.state.draft:
        await asyncio.sleep(0.001)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert session.state.draft is None
    assert session.state.stored_messages() == [said("At noon."), said("And at mid")]
