"""What the archive and the receipt keep of an ingress, also when archiving fails."""

import pytest

from kcode_session_history import (
    CapacityExceededError,
    Commit,
    ConflictError,
    IngressWorker,
    StorageError,
)
from kcode_session_history.chatend import BoxOwner, CapacityError, KwebCommitted
from tests.lifecycle.support import active, claimed, code_of, command, pending, say

COMMIT = Commit("tx-1", {"pending:4": "node-1"})  # The worker writes the first three events.


class FlakyArchive:
    """Fails its first write."""

    def __init__(self):
        self.blobs, self.failed = [], False

    def put(self, chunks):
        if not self.failed:
            self.failed = True
            raise StorageError("the archive is down")
        self.blobs.append(b"".join(chunks))
        return f"blob-{len(self.blobs) - 1}"

    def read(self, archive_id):
        yield self.blobs[int(archive_id.removeprefix("blob-"))]


def commit_of(receipt):
    return Commit(receipt.transaction_id, receipt.node_ids)


def test_the_receipt_keeps_a_commit_however_it_is_given(history, other):
    def record_it(job):
        mappings = {job.session.allocate_pending_node(): "node-1"}
        job.session.record(
            KwebCommitted(transaction_id="tx-1", session_object_id="x", mappings=mappings)
        )

    history.complete(claimed(history), COMMIT)
    history.complete(active(history, session_type="free-time"), COMMIT)
    for handler in (lambda job: COMMIT, record_it):
        pending(history)
        IngressWorker(history, handler).step()
    assert [commit_of(receipt) for receipt in other.receipts()] == [COMMIT] * 4


def test_a_commit_outlasts_a_failed_archive_and_the_handler_runs_once(open_history, clock):
    options, runs = {"clock": clock, "archive": FlakyArchive()}, []
    history = open_history(**options)
    pending(history)

    def handler(job):
        runs.append(job.record.id)
        return COMMIT

    assert isinstance(IngressWorker(history, handler).step().error, StorageError)
    clock.advance(15)
    assert commit_of(IngressWorker(open_history(**options), handler).step().receipt) == COMMIT
    assert len(runs) == 1


def test_an_autonomous_session_whose_archive_failed_takes_commands_only_if_it_takes_writes(
    open_history,
):
    history = open_history(archive=FlakyArchive())
    queued = command(history, id := active(history, session_type="free-time"))
    with pytest.raises(StorageError):
        history.complete(id, COMMIT)
    if history.open_session(id).is_sealed:
        with pytest.raises(ConflictError):
            command(history, id)
        assert history.claimable_commands() == []
    else:  # PostgreSQL rolls the whole call back.
        with history.processing(queued.id):
            say(history, id)
        queued = command(history, id)
    assert commit_of(history.complete(id, COMMIT)) == COMMIT
    assert code_of(history.get_command(queued.id)) == "session_ended"


def test_a_forks_receipt_does_not_name_its_sources_transaction(on_files):
    with on_files.open_session(id := claimed(on_files)) as session:
        last = session.record(KwebCommitted(transaction_id="tx-1", session_object_id="x"))
    assert on_files.complete(id).transaction_id == "tx-1"
    assert on_files.finish(on_files.fork(id, at=last).id).transaction_id is None


def test_the_archive_renders_as_the_handler_saw_it(history, other):
    id, seen = pending(history), []

    def handler(job):
        seen.extend([job.session.state.render(), other.read(id).state.render()])

    IngressWorker(history, handler).step()
    state = other.read(id).state
    assert seen == [state.render()] * 2
    assert state.active_context_limit == state.ingress_context_limit


def overfill(job):
    job.session.create_box("Memory", BoxOwner.AGENT, "word " * 10_000)
    job.check()
    raise AssertionError("the ceiling was not noticed")


def give_up(job):
    raise CapacityExceededError("too large")


@pytest.mark.parametrize("handler", [overfill, give_up])
def test_an_ingress_cut_short_at_the_ceiling_leaves_an_event(history, handler):
    id = pending(history)
    assert IngressWorker(history, handler).step().receipt
    assert isinstance(history.read(id).events[-1].kind, CapacityError)
