"""Every change has one position, for good."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kcode_session_history import (
    CompletionReceipt,
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    SessionHistory,
    StorageError,
)
from kcode_session_history.aio import AsyncSessionHistory
from kcode_session_history.application.services import following
from kcode_session_history.chatend import BoxOwner, Event, Note
from kcode_session_history.copying import backup_store, copy_store
from kcode_session_history.infrastructure.codecs import frames
from kcode_session_history.infrastructure.memory.memory_blobs import MemoryArchive
from kcode_session_history.maintenance import salvage, verify
from kcode_session_history.testing import SimulatedDisk
from tests.lifecycle.support import active, command, say, stop

RELEASED = Path(__file__).parents[1] / "data/releases/0.1.0"


def names(history, id=None):
    return [it.name for it in history.changes() if id in (None, it.session_id)]


def a_life(history, after_each=lambda: None):
    id = active(history)
    head = command(history, id)
    with history.processing(head.id):
        say(history, id)
        after_each()
        stop(history, id)
        say(history, id)
    after_each()
    history.finish(id)
    return id


A_LIFE = [
    *("start", "enqueue_command", "claim_command", "box_created", "request_stop"),
    *("cancel_command", "box_created", "complete_command", "request_ingress", "start_ingress"),
]


def test_a_sessions_changes_come_in_their_order_whenever_they_are_read(history, open_history):
    unread, read = a_life(history), a_life(history, open_history().changes)
    compacted = a_life(history, open_history)  # Each start-up compacts its journal.

    assert names(history, unread)[: len(A_LIFE)] == A_LIFE
    assert names(history, unread)[-2:] == ["end_stop", "complete"]
    assert names(history, unread) == names(history, read) == names(history, compacted)
    events = [it.event for it in history.changes() if it.event and it.session_id == read]
    assert events == list(history.read(read).events)


def test_a_change_keeps_its_position_through_completion_and_in_every_process(history, open_history):
    first, second = active(history), active(history)
    for id in (second, first, second):
        say(history, id)
        before = history.changes()
    history.finish(second)

    assert [it.position for it in before] == [1, 2, 3, 4, 5]
    assert open_history().changes(limit=5) == before


def test_pages_of_any_size_join_up_and_a_position_past_the_end_is_refused(history, session):
    notes = (Event(id, "2027-01-01T00:00:00Z", Note(label="n", value=id)) for id in range(1, 2501))
    session.commit_events(notes)
    whole = history.changes(limit=10**6)

    assert [it.event.kind.value for it in whole[1:]] == list(range(1, 2501))
    for after, limit in ((0, 1), (999, 2), (1000, 1000), (5, 0), (2400, 1000), (2501, 5)):
        assert history.changes(after, limit=limit) == whole[after : after + limit]
    for call in (history.changes, history.subscribe):
        with pytest.raises(NotFoundError, match="ends at position 2501"):
            call(2502)
        with pytest.raises(InvalidInputError):
            call(-1)


def test_what_a_fork_copied_is_marked(history, session):
    session.create_box("Old", BoxOwner.USER, "old")
    fork = history.fork(session.id)
    fork.create_box("New", BoxOwner.USER, "new")

    own = [(it.name, it.inherited) for it in history.changes() if it.session_id == fork.id]
    assert own == [("start", False), ("box_created", True), ("box_created", False)]


def test_an_event_that_was_archived_elsewhere_appears_without_its_content(history, session):
    session.create_box("Said", BoxOwner.USER, "text")
    session.seal()
    history.start_ingress(history.request_ingress(session.id).id)
    history.complete(session.id, CompletionReceipt(session_object_id="theirs"))

    assert [(it.name, it.event) for it in history.changes(1, limit=1)] == [("box_created", None)]
    assert names(history)[-1] == "complete"


def test_a_read_only_history_sees_what_has_been_numbered(history, session, open_history):
    reader = open_history(read_only=True)
    assert reader.changes() == []
    assert history.changes() == reader.changes() != []


def test_readers_beside_writers_all_see_the_same_feed(history, open_history):
    def write(_):
        return [a_life(history) for _ in range(3)]

    def read(reader):
        seen, ends = [], 0
        with reader.subscribe() as changes:
            for change in changes:
                seen.append(change)
                if (ends := ends + (change.name == "complete")) == 9:
                    changes.stop()
        return seen

    with ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(read, it) for it in (history, history, open_history())]
        ids = [id for its in pool.map(write, range(3)) for id in its]
        assert [it.result(30) for it in readers] == [history.changes()] * 3
    assert all(names(history, id)[: len(A_LIFE)] == A_LIFE for id in ids)


def test_a_subscriber_hears_of_another_process_and_is_stopped_from_another_thread(location):
    writer = (
        "import sys; from kcode_session_history import SessionHistory;"
        "SessionHistory.open(sys.argv[1]).open_session(sys.argv[2]).allocate_pending_node()"
    )
    with SessionHistory.open(location) as history, history.subscribe() as changes:
        id = active(history)
        assert (next(changes).name, changes.poll()) == ("start", [])
        subprocess.run([sys.executable, "-c", writer, location, id], check=True)
        assert next(changes).name == "pending_allocated"
        threading.Timer(0.05, changes.stop).start()
        assert list(changes) == []


def test_following_a_session_has_its_drafts_and_ends_with_it(history, session, open_history):
    reader = open_history(read_only=True)
    with reader.follow(session.id) as events:
        with session.streaming_reply(format="anthropic") as draft:
            draft.write("At noon.")
            assert [next(events).kind.value.get("text") for _ in range(2)] == [None, "At noon."]
        history.finish(session.id)
        assert list(events) == list(history.read(session.id).events[2:])
    assert [it.id for it in reader.follow(session.id, after=3)] == [4]
    for id, after in ((session.id, 5), ("unknown", 0)):
        with pytest.raises(NotFoundError):
            reader.follow(id, after)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_same_can_be_awaited(history, session):
    twin = AsyncSessionHistory(history)
    session.create_box("Said", BoxOwner.USER, "text")
    async with twin.subscribe(1) as changes, twin.follow(session.id) as events:
        assert (await anext(changes)).event == await anext(events)
        await twin.finish(session.id)
        assert [it async for it in events] == []
        assert await changes.poll() == await twin.changes(2)


def test_a_closed_history_ends_its_subscriptions_with_an_error(history):
    changes = history.subscribe()
    history.close()
    with pytest.raises(ConflictError, match="closed"):
        next(changes)


def test_an_idle_poll_touches_no_session():
    disk, calls = SimulatedDisk(), []
    history = disk.open_history()
    for _ in range(20):
        active(history)
    for _ in range(3):
        position = history.last_position()
    with disk.watching(calls.append):
        assert history.changes(position) == []
    assert [it.path for it in calls if "in-progress" in it.path] == []
    with disk.open_history() as later, disk.watching(calls.append):
        assert later.changes(position) == []
    assert {it.name for it in calls if "in-progress/" in it.path} == {"status"}


def test_what_another_program_has_appended_enters_with_the_next_reader(tmp_path):
    with SessionHistory.open(tmp_path) as history:
        say(history, id := active(history))
        assert history.last_position() == history.last_position() == 2
        (event,) = history.stored_json(id)
    with (tmp_path / f"sessions/in-progress/{id}.session-log").open("ab") as log:
        log.write(frames.frame(frames.EVENT, event))
    with SessionHistory.open(tmp_path) as history:
        assert [it.event.id for it in history.changes(2)] == [2]


@pytest.mark.parametrize("error", [KeyError, TimeoutError])
def test_an_archive_of_the_users_own_may_lose_an_entry_or_fail(error):
    class Failing(MemoryArchive):
        def read(self, archive_id):
            raise error

    history = SessionHistory.in_memory(archive=Failing())
    a_life(history)
    if error is KeyError:
        assert {it.event for it in history.changes()} == {None}
    else:
        with pytest.raises(StorageError, match="TimeoutError"):
            history.changes()


def test_the_sessions_of_a_released_store_enter_at_the_first_read(tmp_path):
    (root,) = {it.parent for it in RELEASED.rglob("session-history.txt")}
    with SessionHistory.open(shutil.copytree(root, tmp_path / "data")) as history:
        changes, rows = history.changes(limit=10**6), history.summaries()
        assert {row.phase for row in rows} >= {"active", "complete"}
        for row in rows:
            id = row.record.state["sessionId"] if row.phase == "complete" else row.id
            own = [it for it in changes if it.session_id == id]
            assert [it.event for it in own if it.event] == list(history.read(id).events)
            assert (own[-1].name == "complete") == (row.phase == "complete")


def damage(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


def test_a_damaged_session_stops_no_other_and_salvage_renumbers_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_RETRY_DAMAGED_SECONDS", 0)
    with SessionHistory.open(tmp_path) as history:
        hurt, sound = active(history), active(history)
        for name in ("Kept", "Hurt", "Lost"):
            say(history, hurt, name)
        before = history.changes()
        say(history, hurt, "Unnumbered")
    damage(tmp_path / f"sessions/in-progress/{hurt}.session-log", b"Hurt", b"Hart")

    with SessionHistory.open(tmp_path) as history:
        say(history, sound)
        assert [it.session_id for it in history.changes(5)] == [sound]
        assert [it.name for it in history.changes(limit=5)] == [it.name for it in before]
    salvage(tmp_path)
    with SessionHistory.open(tmp_path) as history:
        for name in ("New", "Newer", "Newest"):
            say(history, hurt, name)
        own = [it for it in history.changes() if it.session_id == hurt]
    assert [it.event.kind.name if it.event else it.name for it in own] == [
        *("start", "Kept", "box_created", "box_created", "salvage", "New", "Newer", "Newest")
    ]


@pytest.mark.parametrize("how", ["a flipped byte", "a lost line", "a lost file"])
def test_damage_to_the_feed_is_reported_and_never_skipped(tmp_path, how):
    with SessionHistory.open(tmp_path) as history:
        a_life(history, history.changes)
    feed = tmp_path / "sessions/feed"
    lines = feed.read_bytes().splitlines(keepends=True)
    lines[1] = b"" if how == "a lost line" else lines[1].replace(b"box_created", b"box_cremated")
    feed.unlink() if how == "a lost file" else feed.write_bytes(b"".join(lines))

    assert [it.path for it in verify(tmp_path).problems] == [str(feed)]
    with SessionHistory.open(tmp_path) as history, pytest.raises(CorruptionError):
        history.changes()

    assert [it.session_id for it in salvage(tmp_path)] == ["feed"]
    with SessionHistory.open(tmp_path) as history:
        assert (names(history).count("box_created"), names(history)[-1]) == (2, "complete")
    assert verify(tmp_path).ok


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_damaged_session_id_in_the_feed_repeats_nothing(tmp_path, is_indexed):
    with SessionHistory.open(tmp_path) as history:
        say(history, id := active(history))
        history.changes()
        active(history)
        assert history.last_position() == 3
    feed = tmp_path / "sessions/feed"
    feed.write_bytes(damaged := feed.read_bytes().replace(id.encode(), id.upper().encode(), 1))

    with SessionHistory.open(tmp_path) as history:
        say(history, id)
        with pytest.raises(CorruptionError):
            history.changes(3) if is_indexed else history.last_position()
    assert feed.read_bytes() == damaged


def test_a_copy_goes_on_with_the_same_positions(tmp_path, postgres_url):
    with SessionHistory.open(tmp_path / "data") as history:
        a_life(history)
        history.checkpoint(id := active(history), {"step": 1}, expected_version=None)
    with SessionHistory.open(tmp_path / "data") as history:  # It compacts the journal.
        before = history.changes()
        command(history, id)
        say(history, id)
    copy_store(tmp_path / "data", postgres_url)
    copy_store(postgres_url, tmp_path / "back")

    for location in (postgres_url, tmp_path / "back"):
        with SessionHistory.open(location) as history:
            assert history.changes(limit=len(before)) == before
            assert names(history)[len(before) :] == ["enqueue_command", "box_created"]


def test_a_backup_beside_writers_and_readers_has_each_change_once(location, tmp_path):
    def go_on(items, label):
        for item in items:
            for id in live:
                history.checkpoint(id, {"at": label}, expected_version=None)
                say(history, id)
            SessionHistory.open(location).close()  # It compacts the journals.
            yield item
        history.finish(live.pop())
        history.changes()

    with SessionHistory.open(location) as history:
        live = [active(history) for _ in range(4)]
        ids, before = live.copy(), history.changes()
        assert backup_store(location, tmp_path / "backup", progress=go_on).position == len(before)
        with SessionHistory.open(tmp_path / "backup") as restored:
            changes = restored.changes()
            assert changes[: len(before)] == before
            for id in ids:
                own = names(restored, id)
                assert own == names(history, id)[: len(own)]
                assert own.count("checkpoint") == own.count("box_created") > 0
                events = [it.event for it in changes if it.event and it.session_id == id]
                assert events == list(restored.read(id).events)
