"""Completion loses nothing, on every store."""

import json
from threading import Event, Timer

import pytest

from kcode_session_history import CompletionReceipt, ConflictError, InvalidInputError, StorageError
from kcode_session_history.chatend import BoxOwner, ToolInvoked
from tests.lifecycle.support import active, claimed, command, pending, race, refused, stop


class Shelf:
    """An archive of the user's own."""

    def __init__(self):
        self.items, self.fault = [], None

    def put(self, chunks):
        self.items.append(b"".join(chunks))
        return self.fault() if self.fault else f"shelf/{len(self.items) - 1}"

    def read(self, archive_id):
        yield self.items[int(archive_id.removeprefix("shelf/"))]


def sealed(history):
    id = claimed(history)
    history.open_session(id).seal()
    return id


def test_a_completed_session_is_read_back_whole(history, session, open_history):
    session.create_box("Message", BoxOwner.USER, "Hello")
    picture = session.stage_object(b"\x89PNG", media_type="image/png", file_name="a.png")
    session.record(ToolInvoked(tool_instance="web", tool_name="fetch", invocation_id="1"))
    with history.processing(command(history, session.id).id) as claim:
        claim.outcome = "ok"
    request = stop(history, session.id)
    receipt = history.finish(session.id)

    other = open_history()
    assert other.receipts() == [receipt]
    assert other.command_heads() == other.stop_heads() == []
    assert other.read_archive(receipt.object_ids[picture]) == b"\x89PNG"
    with other.open_archive(receipt.session_object_id) as stream:
        archive = json.load(stream)
    for id in (session.id, receipt.session_object_id):
        view = other.read(id)
        assert (view.record.id, view.record.phase) == (receipt.session_object_id, "complete")
        assert view.state.render() == archive["chatendText"]
        assert view.events[-1].kind.outcome["recovered"] is True
        assert other.stored_events(id) == archive["events"]
        assert other.read_object(id, picture).file_name == "a.png"
        assert [it.outcome for it in other.commands(id)] == ["ok"]
    ended = [(it.id, it.outcome["error"]["code"]) for it in other.stops(id)]
    assert ended == [(request.id, "session_ended")]


def test_a_completed_session_takes_no_write(history, session):
    history.finish(session.id)
    for write in (
        lambda: session.create_box("Late", BoxOwner.USER, "x"),
        lambda: history.open_session(session.id),
        lambda: history.open_session(session.state.metadata),
        lambda: history.checkpoint(session.id, {}, expected_version=None),
        lambda: history.stage_object(session.id, b"", media_type="a/b"),
        lambda: command(history, session.id),
        lambda: stop(history, session.id),
    ):
        with refused(history):
            write()


@pytest.mark.parametrize("session_type", ["free-time", "wakeup"])
def test_an_autonomous_session_completes_without_the_lane(history, session_type):
    claimed(history)
    id = active(history, session_type=session_type)
    stop(history, id)
    assert history.complete(id).session_type == session_type
    assert history.stop_heads() == []


def test_a_callers_receipt_needs_a_sealed_log_and_every_object(history, session):
    picture = session.stage_object(b"x", media_type="a/b")
    history.start_ingress(history.request_ingress(session.id).id)
    whole = CompletionReceipt(session_object_id="k/1", object_ids={picture: "k/2"})
    with refused(history, match="seal"):
        history.complete(session.id, whole)
    session.seal()
    with refused(history, match=picture):
        history.complete(session.id, CompletionReceipt(session_object_id="k/1"))
    receipt = history.complete(session.id, whole)
    assert history.complete(session.id, whole) == receipt
    assert history.receipts() == [receipt]
    assert history.get("k/1") == history.get(session.id)
    assert history.read(session.id).context is None


def test_an_archive_id_belongs_to_one_session(history):
    receipt = CompletionReceipt(session_object_id="taken")
    history.complete(sealed(history), receipt)
    second = sealed(history)
    with refused(history, match="another session"):
        history.complete(second, receipt)
    assert history.complete(second).session_id == second


def test_finish_writes_nothing_until_the_running_command_ends(history):
    turn = history.claim_command(command(history, active(history)).id)
    with refused(history, match="pending or processing"):
        history.finish(turn.conversation_id, timeout=0.02)
    timer = Timer(0.03, history.complete_command, [turn.id])
    timer.start()
    assert history.finish(turn.conversation_id).session_id == turn.conversation_id
    timer.join()


def test_finish_leaves_no_client_waiting(history):
    id = command(history, active(history)).conversation_id
    with refused(history, match="pending or processing"):
        history.finish(id)


def test_racing_completions_list_each_session_once(history, open_history):
    both, ids = [history, open_history()], [active(history), pending(history), active(history)]
    done = race(*(lambda on=on, id=id: on.finish(id) for on in both for id in ids))
    assert sorted(it.session_id for it in done) == sorted(ids)
    id = claimed(history)
    assert len(race(*[lambda: history.complete(id)] * 4)) == 1
    assert len(history.receipts()) == 4


def full():
    raise StorageError("the shelf is full")


@pytest.mark.parametrize("fault, error", [(full, StorageError), (str, InvalidInputError)])
def test_a_failing_archive_costs_nothing_but_a_retry(open_history, fault, error):
    shelf = Shelf()
    history = open_history(archive=shelf)
    id = active(history)
    upload = history.stage_object(id, b"x", media_type="a/b")
    shelf.fault = fault
    with pytest.raises(error):
        history.finish(id)
    assert (history.get(id).phase, history.receipts()) == ("ingress_pending", [])
    shelf.fault = None
    assert history.finish(id).session_object_id.startswith("shelf/")
    assert history.read_object(id, upload).data == b"x"


def test_a_claim_given_back_while_archiving_completes_nothing(open_history):
    shelf = Shelf()
    history = open_history(archive=shelf)
    id = claimed(history)
    shelf.fault = lambda: history.release_ingress(id).id
    with pytest.raises(ConflictError, match="ingress_pending"):
        history.complete(id)
    assert history.receipts() == []


def test_readers_see_a_session_exactly_once_while_it_completes(history, open_history):
    other, ids, finished = open_history(), [active(history) for _ in range(6)], Event()

    def read():
        while not finished.is_set():
            assert len(other.summaries()) == len(ids)
            assert all(other.read(id).state for id in ids)
            assert other.health().ok

    def finish():
        try:
            return [history.finish(id) for id in ids]
        finally:
            finished.set()

    assert len(race(read, finish)) == 2
