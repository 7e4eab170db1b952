"""The contract of the catalog, the receipts and completion."""

import pytest

from kcode_session_history import CompletionReceipt, ConflictError, NotFoundError, Phase
from kcode_session_history.chatend import Note
from kcode_session_history.stores import MAX_CLOCK_SKEW, instant, keys_of
from kcode_session_history.testing.contract.setup import (
    Contract,
    ContractSetup,
    command,
    pending,
    start,
)


class IndexContract(Contract):
    """Every query gives the right answer, whichever connection wrote."""

    def test_an_empty_store_lists_nothing(self, stores: ContractSetup) -> None:
        history = stores.history()
        assert history.summaries() == []
        assert history.receipts() == []
        assert history.command_heads() == []
        assert history.stop_heads() == []
        assert history.next_ingress() is None

    def test_a_receipt_is_listed_once_and_found_by_each_key(self, stores: ContractSetup) -> None:
        ours, theirs = stores.store().receipts, stores.store().receipts
        first = CompletionReceipt(
            session_object_id="z\0\u2028",
            session_id="one",
            start_idempotency_id="started\0",
            ingress_source={"idempotencyId": "source"},
        )
        second = CompletionReceipt(session_object_id="a")
        assert ours.append(first) == first
        assert theirs.append(second) == second
        assert theirs.append(first.changed(session_id="two")) == first
        assert ours.all() == [first, second]
        assert [theirs.find(key) for key in keys_of(first)] == [first] * 4

    def test_the_listing_goes_newest_first_then_by_id(self, stores: ContractSetup) -> None:
        history, other = stores.history(), stores.history()
        old = sorted(start(history, key) for key in "abc")
        stores.clock.advance(1)
        new = [start(history, "d")]
        new += [history.finish(start(history, key)).session_object_id for key in "ef"]
        paged: list[str] = []
        after = None
        for _ in range(3):
            rows = other.summaries(limit=2, after=after)
            paged, after = [*paged, *(row.id for row in rows)], rows[-1].cursor
        assert paged == [row.id for row in other.summaries()] == sorted(new) + old
        assert [row.id for row in other.summaries(phase=Phase.ACTIVE)] == [new[0], *old]

    def test_the_heads_follow_each_change(self, stores: ContractSetup) -> None:
        history, other = stores.history(), stores.history()
        session_id = start(history)
        first, second = (command(history, session_id, key) for key in "ab")
        stop = history.request_stop(session_id, idempotency_id="stop").value
        assert [(it.id, it.cancel_requested) for it in other.command_heads()] == [(first, True)]
        assert other.stop_heads() == [stop]
        other.complete_command(other.claim_command(first).id)
        other.complete_stop(stop.id)
        assert [it.id for it in history.command_heads()] == [second]
        assert history.stop_heads() == []

    def test_the_oldest_due_session_goes_first(self, stores: ContractSetup) -> None:
        history, other = stores.history(), stores.history()
        failed = history.start_ingress(pending(history, "failed")).id
        record = history.fail_ingress(failed, stage="commit", message="timed out")
        stores.clock.advance(1)
        later = min(pending(history, key) for key in "abc")
        assert other.next_ingress() == other.get(later)
        stores.clock.advance(13.999)
        assert other.next_ingress() == other.get(later)
        stores.clock.advance(0.001)
        assert other.next_ingress() == record

    def test_the_first_due_session_is_found_past_a_position(self, stores: ContractSetup) -> None:
        history, ids = stores.history(store := stores.store()), []
        for key in "abc":
            ids.append(pending(history, key))
            stores.clock.advance(1)
        now, after = instant(stores.clock()), None
        for record in map(history.get, ids):
            assert store.catalog.first_due(now, after) == record
            after = instant(record.updated_at), record.id
        assert store.catalog.first_due(now, after) is None

    def test_a_failure_that_is_dated_far_ahead_is_due(self, stores: ContractSetup) -> None:
        history = stores.history(store := stores.store())
        failed = history.start_ingress(pending(history)).id
        record = history.fail_ingress(failed, stage="commit", message="timed out")
        earliest = instant(record.updated_at) - MAX_CLOCK_SKEW
        assert store.catalog.first_due(earliest) is None
        assert store.catalog.first_due(earliest - 1) == record
        assert store.catalog.first_due(earliest - 1, (instant(record.updated_at), failed)) is None

    def test_a_replay_finds_its_session_before_and_after_completion(
        self, stores: ContractSetup
    ) -> None:
        history, other = stores.history(), stores.history()
        session_id = start(history)
        assert start(other) == session_id
        archive_id = history.finish(session_id).session_object_id
        assert start(other) == start(stores.history()) == archive_id

    def test_completion_leaves_only_the_receipt_and_the_archive(
        self, stores: ContractSetup
    ) -> None:
        history, other = stores.history(), stores.history(store := stores.store())
        session = other.open_session(start(history))
        session.record(Note(label="kept"))
        command_id = command(history, session.id)
        history.request_stop(session.id, idempotency_id="stop")
        history.start_ingress(history.request_ingress(session.id).id)
        receipt = history.complete(session.id)
        assert other.receipts() == [receipt]
        assert [row.id for row in other.summaries()] == [receipt.session_object_id]
        assert list(other.read(session.id).events) == list(session.state.events)
        assert not other.command_heads() and not other.stop_heads()
        assert not store.logs.select_events(session.id)
        with store.lock(session.id):
            assert not store.journals.select_events(session.id)
        with pytest.raises((ConflictError, NotFoundError)):
            other.claim_command(command_id)
        with pytest.raises((ConflictError, NotFoundError)):
            session.record(Note(label="too late"))

    def test_a_commit_under_another_sessions_archive_id_deletes_nothing(
        self, stores: ContractSetup
    ) -> None:
        history = stores.history(store := stores.store())
        taken, session_id = history.finish(start(history, "first")), start(history, "second")
        with store.lock(session_id):
            assert store.commit(taken.changed(session_id=session_id), []) == taken
        assert stores.history().read(session_id).record.phase is Phase.ACTIVE
