"""The contract of locks, claims and read-only connections."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from threading import Barrier
from typing import TypeVar

import pytest

from kcode_session_history import ConflictError, Phase
from kcode_session_history.chatend import Note
from kcode_session_history.stores import Holder, Store
from kcode_session_history.testing.contract.setup import (
    Contract,
    ContractSetup,
    command,
    pending,
    start,
)

T = TypeVar("T")
R = TypeVar("R")


def _race(act: Callable[[T], R], racers: Sequence[T]) -> list[R]:
    """Act for each at once, and give the answers of those that met no conflict."""
    barrier, answers = Barrier(len(racers)), []

    def run(racer: T) -> None:
        barrier.wait()
        with suppress(ConflictError):
            answers.append(act(racer))

    with ThreadPoolExecutor(len(racers)) as pool:
        list(pool.map(run, racers))
    return answers


class SharingContract(Contract):
    """Threads and connections share a store, and no two hold the same thing."""

    @pytest.mark.parametrize("named", [False, True], ids=["session", "named"])
    def test_a_lock_keeps_out_threads_and_connections(
        self, stores: ContractSetup, named: bool
    ) -> None:
        session_id, inside = start(stores.history()), []

        def hold(store: Store) -> int:
            lock = store.named_lock("lane") if named else store.lock(session_id)
            nested = nullcontext() if named else store.lock(session_id)
            with lock, nested:
                inside.append(store)
                time.sleep(0.02)
                count = len(inside)
                inside.pop()
            return count

        shared = stores.store()
        assert _race(hold, [shared, shared, stores.store()]) == [1, 1, 1]

    def test_a_claimant_lives_until_its_connection_ends(self, stores: ContractSetup) -> None:
        ours, theirs = stores.store(), stores.store()
        name = ours.claimant()
        assert name == ours.claimant() != theirs.claimant()
        assert (ours.holder(name), theirs.holder(name)) == (Holder.US, Holder.ANOTHER)
        stores.kill(ours)
        assert theirs.holder(name) is Holder.DEAD

    def test_opening_leaves_a_live_claim_and_a_dead_one_is_taken_at_once(
        self, stores: ContractSetup
    ) -> None:
        doomed = stores.history(store := stores.store())
        command_id = doomed.claim_command(command(doomed, start(doomed, "active"))).id
        claimed = doomed.start_ingress(pending(doomed))
        heir = stores.history()
        assert (heir.get(claimed.id), heir.next_ingress()) == (claimed, None)
        with pytest.raises(ConflictError):
            heir.claim_command(command_id)
        stores.kill(store)
        assert heir.next_ingress() == claimed
        assert heir.start_ingress(claimed.id).ingress_failure_count == 0
        assert heir.claim_command(command_id).status == "processing"

    def test_of_those_who_claim_the_lane_one_wins(self, stores: ContractSetup) -> None:
        workers = [stores.history() for _ in range(3)]
        work = [(worker, pending(worker, str(at))) for at, worker in enumerate(workers)]
        assert len(_race(lambda it: it[0].start_ingress(it[1]), work)) == 1
        assert len(workers[0].summaries(phase=Phase.INGRESS_IN_PROGRESS)) == 1

    def test_of_those_who_claim_a_command_one_wins(self, stores: ContractSetup) -> None:
        first, second = stores.history(), stores.history()
        command_id = command(first, start(first))
        assert len(_race(lambda it: it.claim_command(command_id), [first, first, second])) == 1

    def test_racing_starts_make_one_session(self, stores: ContractSetup) -> None:
        first, second = stores.history(), stores.history()
        ids = _race(start, [first, first, second])
        assert ids == [row.id for row in first.summaries()] * 3

    def test_of_handles_at_one_position_one_writes(self, stores: ContractSetup) -> None:
        first, second = stores.history(), stores.history()
        session_id = start(first)
        handles = [it.open_session(session_id) for it in (first, first, second)]
        assert _race(lambda handle: handle.record(Note(label="mine")), handles) == [1]
        assert len(stores.history().read(session_id).events) == 1

    def test_a_read_only_connection_follows_and_repairs_nothing(
        self, stores: ContractSetup
    ) -> None:
        writer = stores.history(store := stores.store())
        early = stores.history(stores.store(read_only=True))
        claimed = writer.start_ingress(pending(writer))
        stores.kill(store)
        for reader in (early, stores.history(stores.store(read_only=True))):
            assert [row.record for row in reader.summaries()] == [claimed]
            with pytest.raises(ConflictError):
                reader.start_ingress(claimed.id)
