"""What a service does with a store, written so that it can be run again after a crash.

Each workflow yields whenever a call has been acknowledged. Run again, it carries on from wherever
it was, as a restarted service would, and yields as often.
"""

import os
import time
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import count
from unittest.mock import patch
from uuid import UUID

from kcode_session_history import (
    Commit,
    CompletionReceipt,
    IngressWorker,
    NotFoundError,
    Phase,
    RetryPolicy,
)
from kcode_session_history.application import streaming_reply
from kcode_session_history.application.repositories.session_snapshot import SessionSnapshot
from kcode_session_history.chatend import BoxOwner, SessionKind, SessionMetadata, ToolInvoked
from kcode_session_history.domain.messages import media
from kcode_session_history.infrastructure.codecs import frames
from kcode_session_history.testing.clock import FakeClock
from kcode_session_history.testing.simulated_disk import SimulatedDisk
from tests.context.support import ANTHROPIC, call, image, result, said, user

ROOT = "/srv/data"
SESSION = str(UUID(int=1))
STEM = f"{ROOT}/sessions/in-progress/{SESSION}"
PICTURE = bytes(range(256)) * 2
_AT_ONCE = RetryPolicy(delay=timedelta(0))


def connect(disk, process=1, **options):
    """Open the store as one process. No two processes give out the same ID."""
    numbers = count(process * 1000 + 1)
    ids = lambda: UUID(int=next(numbers))  # noqa: E731
    return disk.open_history(ROOT, clock=FakeClock(), ids=ids, retry_policy=_AT_ONCE, **options)


@dataclass(frozen=True)
class Workflow:
    run: Callable
    given: Callable | None
    atomic: bool
    """Whether each call is all or nothing. Completion has stages, each of which is."""

    torn_tails: dict = field(default_factory=dict, compare=False)
    """What an earlier crash left at the end of files, by their paths."""

    polled: bool = False
    """Whether a call is only whole once a worker has polled for commands."""

    outcome: Callable | None = None
    """What to compare of a session's state, where a restart reaches it through other events."""

    reads_feed: bool = False
    """Whether the positions that the feed has given are a part of the state."""

    @cache  # noqa: B019
    def _prepared(self):
        disk = SimulatedDisk()
        if self.given:
            with connect(disk, process=0) as history:
                self.given(history)
        for path, tail in self.torn_tails.items():
            fd = disk.open(path, os.O_RDWR)
            disk.append(fd, tail)
            disk.sync(fd)
        return disk

    def disk(self):
        return self._prepared().after_kill()


WORKFLOWS = {}


def workflow(given, atomic=True, torn_tails=(), **options):
    def register(run):
        WORKFLOWS[run.__name__] = Workflow(run, given, atomic, dict(torn_tails), **options)

    return register


def an_empty_store(history):
    pass


def a_session(history):
    with history.create_session(effective_context_tokens=1000) as session:
        session.create_box("Prompt", BoxOwner.SYSTEM, "Be terse.")


def a_session_with_an_object(history):
    a_session(history)
    history.stage_object(SESSION, PICTURE, media_type="image/png")


def a_session_with_a_command(history):
    a_session(history)
    history.enqueue_command(SESSION, idempotency_id="first", kind="message")


def a_command_with_two_attempts_left(history):
    a_session_with_a_command(history)
    for _ in range(_AT_ONCE.max_attempts - 2):
        history.fail_command(history.claim_command(history.command_heads()[0].id).id, "No.")


def a_session_with_two_commands(history):
    a_session_with_a_command(history)
    history.enqueue_command(SESSION, idempotency_id="second", kind="message")


def an_ended_session(history):
    a_session(history)
    history.request_ingress(SESSION)


def a_pending_session(history):
    a_session_with_an_object(history)
    with history.open_session(SESSION) as session:
        session.record(ToolInvoked(tool_instance="web", tool_name="fetch", arguments={}))
    history.request_ingress(SESSION)


def a_pending_session_after_a_completed_one(history):
    a_session_with_an_object(history)
    history.request_ingress(SESSION)
    history.finish(history.create_session(effective_context_tokens=1000).id)


def a_journal_to_compact(history):
    a_session_with_a_command(history)
    history.checkpoint(SESSION, {"step": 1}, expected_version=None)


def a_conversation(history):
    with history.create_session(effective_context_tokens=1000) as session:
        turns = [user("Task."), said("Long. " * 20), user("More."), said("No."), user("Why?")]
        session.add_messages(turns, format=ANTHROPIC)


def a_conversation_with_a_snapshot(history):
    with patch.object(SessionSnapshot, "is_due", return_value=True):
        a_conversation(history)


def two_calls_to_approve(history):
    with history.create_session(effective_context_tokens=1000) as session:
        session.add_messages([call(ANTHROPIC, "yes"), call(ANTHROPIC, "no")], format=ANTHROPIC)
        session.request_approval("no")


def add_pictures(writer, *pictures):
    """Add a message with media. Small pictures count as large, which keeps the proof quick."""
    images = [image(ANTHROPIC, b64encode(it).decode()) for it in pictures]
    with patch.object(media, "LARGE", 1):
        writer.add_messages([user(images)], format=ANTHROPIC)


def is_complete(history):
    return history.get(SESSION).phase is Phase.COMPLETE


@workflow(given=None)
def first_use(history):
    if not history.summaries():
        history.create_session(effective_context_tokens=1000)
    yield


@workflow(given=an_empty_store)
def start(history):
    record = history.start(idempotency_id="start", effective_context_tokens=1000).value
    yield
    with history.open_session(record.id) as session:
        if not session.state.boxes:
            session.create_box("Hello", BoxOwner.USER, "Hello")
        yield


@workflow(given=an_empty_store)
def adoption(history):
    first_try = str(UUID(int=1001))
    try:
        history.open_session(SessionMetadata(first_try, SessionKind.CONVERSATION, "today", 1000))
    except NotFoundError:
        if not history.summaries():
            history.create_session(effective_context_tokens=1000, created_at="today")
    yield


@workflow(given=an_empty_store)
def enqueue_ingress(history):
    history.enqueue_ingress(
        idempotency_id="source",
        text="A transcript.",
        source_session_type="audio",
        effective_context_tokens=1000,
    )
    yield


@workflow(given=a_session)
def append_and_seal(history):
    with history.open_session(SESSION) as session:
        if not session.is_sealed:
            session.update_box(1, "Be brief. " * 20)
        yield
        if len(session.state.boxes) == 1:
            session.create_box("Short", BoxOwner.USER, "")
        yield
        if len(session.state.events) == 3:
            session.dehydrate_boxes([1, 3])
        yield
        session.seal()
        yield


@workflow(
    given=a_session,
    torn_tails={
        f"{STEM}.session-log": frames.frame(frames.EVENT, b'{"role":"%b"}' % (b"x" * 900))[:-5],
        f"{STEM}.session-control": b"0" * 64 + b' {"kind":"' + b"x" * 900,
    },
)
def writes_after_torn_tails(history):
    with history.open_session(SESSION) as session:
        session.update_box(1, "Be brief.")
    yield
    if "step" not in history.get(SESSION).state:
        history.checkpoint(SESSION, {"step": 1}, expected_version=None)
    yield


@workflow(given=a_session)
def batch_with_an_id(history):
    with history.open_session(SESSION) as session, session.batch("turn") as batch:
        batch.summarize_box(batch.create_box("Page", BoxOwner.CONTROLLER, "Long."), "Short.")
    yield


@workflow(given=a_session)
def stage_object(history):
    with history.open_session(SESSION) as session:
        if not session.objects:
            session.stage_object(PICTURE, media_type="image/png")
        yield


@workflow(given=a_session)
def upload(history):
    with history.open_session(SESSION) as session:
        if not session.objects:
            history.stage_object(SESSION, PICTURE, media_type="image/png", file_name="a.png")
    yield


@workflow(given=a_session)
def message_with_media(history):
    with history.open_session(SESSION) as session:
        if not session.objects:
            add_pictures(session, PICTURE)
    yield


@workflow(given=a_session)
def media_in_a_batch(history):
    with history.open_session(SESSION) as session, session.batch("turn") as batch:
        add_pictures(batch, PICTURE, PICTURE[::-1])
        batch.add_messages([said("Two pictures.")], format=ANTHROPIC)
    yield


@workflow(given=a_session, atomic=False, outcome=lambda it: (it.draft, it.stored_messages()))
def streamed_reply(history):
    with history.open_session(SESSION) as session:
        if session.state.draft or session.state.stored_messages():
            yield
            session.repair_unfinished_tools()
        else:
            with (
                patch.object(streaming_reply, "_FLUSH_SECONDS", 0),
                session.streaming_reply(format=ANTHROPIC) as draft,
            ):
                draft.write("At noon.")
                while not session.state.draft:
                    time.sleep(0.0001)
                    draft.write("")  # It raises if the text could not be stored.
                yield
                draft.finish([said("At noon.")])
    yield


@workflow(given=a_conversation)
def folding(history):
    with history.open_session(SESSION) as session:
        if session.state.next_id == 6:
            session.compact(lambda _: "Short.", keep_tokens=0, format=ANTHROPIC)
        yield
        session.undo_compaction()
        yield


@workflow(given=a_conversation_with_a_snapshot)
def snapshot(history):
    with (
        patch.object(SessionSnapshot, "is_due", return_value=True),
        history.open_session(SESSION) as session,
    ):
        if session.state.next_id == 6:
            session.add_messages([said("Because.")], format=ANTHROPIC)
        assert session.state.messages(ANTHROPIC) == session.state.stored_messages()
    yield


@workflow(given=a_session, reads_feed=True)
def reading_the_feed(history):
    history.changes(limit=2)
    yield
    with history.open_session(SESSION) as session:
        session.update_box(1, "Be brief.")
    yield
    history.changes()
    yield


@workflow(given=two_calls_to_approve)
def approvals(history):
    with history.open_session(SESSION) as session:
        steps = [
            lambda: session.request_approval("yes"),
            lambda: session.approve("yes"),
            lambda: session.deny("no", "Not now."),
            lambda: session.start_tool_call("yes"),
            lambda: session.add_messages([result(ANTHROPIC, "yes", "Done.")], format=ANTHROPIC),
        ]
        for first_event, step in enumerate(steps, 6):
            if session.state.next_id == first_event:
                step()
            yield


@workflow(given=a_session_with_an_object)
def fork(history):
    if len(history.summaries()) == 1:
        history.fork(SESSION).close()
    yield


@workflow(given=a_session)
def commands(history):
    command = history.enqueue_command(SESSION, idempotency_id="c", kind="message").value
    yield
    if command.status != "complete":
        history.claim_command(command.id)
    history.complete_command(command.id, "done")
    yield


@workflow(given=a_session_with_a_command)
def writes_under_a_claim(history):
    heads = [history.claim_command(head.id) for head in history.claimable_commands()]
    with history.open_session(SESSION) as session:
        session.update_box(1, "Be brief.")
    yield
    for head in heads:
        history.complete_command(head.id, "done")
    yield


@workflow(given=a_command_with_two_attempts_left)
def giving_up_a_command(history):
    while heads := history.claimable_commands():
        history.fail_command(history.claim_command(heads[0].id).id, "No.")
    yield


@workflow(given=a_session_with_two_commands, polled=True)
def ending_with_queued_commands(history):
    if history.get(SESSION).phase is Phase.ACTIVE:
        history.request_ingress(SESSION)
    yield


@workflow(given=a_session_with_a_command)
def stops(history):
    stop = history.request_stop(SESSION, idempotency_id="s").value
    yield
    history.complete_stop(stop.id, "stopped")
    yield


@workflow(given=a_session)
def transitions(history):
    if history.get(SESSION).phase is Phase.ACTIVE:
        history.request_ingress(SESSION, state={"step": 1})
    yield
    if not history.get(SESSION).ingress_failures:
        history.start_ingress(SESSION)
        history.fail_ingress(SESSION, stage="review", message="No.", retryable=False)
    yield
    if history.get(SESSION).phase is Phase.INGRESS_FAILED:
        history.retry_ingress(SESSION, state={"step": 2})
    yield


@workflow(given=a_journal_to_compact)
def compaction(history):
    if history.get(SESSION).state["step"] == 1:
        history.checkpoint(SESSION, {"step": 2}, expected_version=None)
    yield


@workflow(given=a_session_with_an_object, atomic=False)
def finish(history):
    if not is_complete(history):
        history.finish(SESSION)
    yield


@workflow(
    given=a_pending_session_after_a_completed_one,
    torn_tails={f"{ROOT}/session-history.txt": b'{"sessionObjectId":"' + b"x" * 900},
)
def complete_with_a_receipt(history):
    if not is_complete(history):
        history.start_ingress(SESSION)
        with history.open_session(SESSION) as session:
            session.seal()
    yield
    receipt = CompletionReceipt(session_object_id="theirs", object_ids={"pending:2": "picture"})
    history.complete(SESSION, receipt)
    yield


@workflow(given=an_ended_session, atomic=False)
def complete_with_a_commit(history):
    if not is_complete(history):
        # Once completion has begun, the work is not done again, so the commit is not given again.
        begun = history.start_ingress(SESSION).completing
        history.complete(SESSION, None if begun else Commit("tx", {"pending:1": "node"}))
    yield


@workflow(given=a_pending_session, atomic=False)
def worker(history):
    def handler(job):
        if "step" not in job.record.state:
            job.checkpoint({"step": 1})

    result = IngressWorker(history, handler).step()
    if result and result.error:
        raise result.error
    yield
