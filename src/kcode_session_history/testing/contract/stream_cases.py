"""The contract of logs, journals, objects and the archive."""

import json
from collections.abc import Iterator

import pytest

from kcode_session_history import ConflictError, CorruptionError, InvalidInputError, NotFoundError
from kcode_session_history.chatend import BoxOwner, Note
from kcode_session_history.stores import (
    Fence,
    FencedError,
    IntegrityError,
    LogHeader,
    Store,
    StoredEvent,
)
from kcode_session_history.testing.contract.setup import Contract, ContractSetup, command, start

ID = "0b0e7f0c-6a1d-4c57-9d0b-5f1f5d0c8a11"
HEADER = LogHeader(ID, "2027-01-01T00:00:00Z")
AWKWARD_TEXT = "\0 \x85 \u2028 \r \n \ufeff 🙂 '\"\\%s"
AWKWARD_JSON = {"z": 2**64, "a": [1, 1.0, True, 1e300, -0.0], AWKWARD_TEXT: None}


def _events(*positions: int, session_id: str = ID) -> list[StoredEvent]:
    states = (b'{"role":"user-message","text":"%d"}' % position for position in positions)
    return [
        StoredEvent(session_id, at, "event", state)
        for at, state in zip(positions, states, strict=True)
    ]


def _positions(store: Store) -> list[int]:
    return [event.originator_version for event in store.logs.select_events(ID)]


class StreamContract(Contract):
    """What is stored comes back exactly, to any connection."""

    def test_a_log_is_made_with_its_first_events(self, stores: ContractSetup) -> None:
        stores.store().logs.create(HEADER, _events(1, 2))
        logs = stores.store().logs
        assert logs.info(ID)[:3] == (HEADER, 2, False)
        assert [it.state for it in logs.select_events(ID)] == [it.state for it in _events(1, 2)]

    def test_a_log_is_made_once(self, stores: ContractSetup) -> None:
        stores.store().logs.create(HEADER, _events(1))
        with pytest.raises(ConflictError):
            stores.store().logs.create(HEADER)
        assert _positions(stores.store()) == [1]

    def test_an_unknown_log_reads_as_empty_and_takes_nothing(self, stores: ContractSetup) -> None:
        store = stores.store()
        assert _positions(store) == []
        with pytest.raises(NotFoundError):
            store.logs.info(ID)
        with pytest.raises(NotFoundError):
            store.logs.insert_events(_events(1))

    @pytest.mark.parametrize("positions", [(1,), (3,), (1, 2), (2, 2), (2, 4)], ids=str)
    def test_a_batch_out_of_place_is_refused_whole(
        self, stores: ContractSetup, positions: tuple[int, ...]
    ) -> None:
        store = stores.store()
        store.logs.create(HEADER, _events(1))
        with pytest.raises(IntegrityError):
            store.logs.insert_events(_events(*positions))
        assert _positions(stores.store()) == [1]

    def test_a_position_that_another_connection_took_is_refused(
        self, stores: ContractSetup
    ) -> None:
        ours, theirs = stores.store(), stores.store()
        ours.logs.create(HEADER, _events(1))
        theirs.logs.insert_events(_events(2))
        with pytest.raises(IntegrityError):
            ours.logs.insert_events(_events(2))
        ours.logs.insert_events(_events(3))
        assert _positions(theirs) == [1, 2, 3]

    def test_a_payload_that_is_empty_or_ends_in_white_space_is_refused(
        self, stores: ContractSetup
    ) -> None:
        store, (first, second) = stores.store(), _events(1, 2)
        store.logs.create(HEADER)
        for state in (b"", second.state + b" ", second.state + b"\n"):
            with pytest.raises(InvalidInputError):
                store.logs.insert_events([first, StoredEvent(ID, 2, "event", state)])
        assert _positions(stores.store()) == []

    def test_a_fence_holds_until_any_connection_changes_the_journal(
        self, stores: ContractSetup
    ) -> None:
        history = stores.history(store := stores.store())
        if not store.logs.checks_fences:
            pytest.skip("the store does not check fences")
        session_id = start(history)
        for position, writer in enumerate((history, stores.history()), 1):
            with store.lock(session_id):
                fence = Fence(store.journals.select_events(session_id)[-1].originator_version)
            store.logs.insert_events(_events(position, session_id=session_id), fence=fence)
            writer.checkpoint(session_id, {}, expected_version=None)
            for positions in ([position + 1], [position + 1, position + 2]):
                events = _events(*positions, session_id=session_id)
                with pytest.raises(FencedError):
                    store.logs.insert_events(events, fence=fence)
            assert store.logs.info(session_id).length == position

    def test_only_a_claimants_write_is_kept_as_activity(self, stores: ContractSetup) -> None:
        store, theirs = stores.store(), stores.store().logs
        if not store.logs.checks_fences:
            pytest.skip("the store does not check fences")
        store.logs.create(HEADER)
        assert theirs.last_activity(ID) is None
        store.logs.insert_events(_events(1), fence=Fence(None, store.claimant(), 10))
        store.logs.insert_events(_events(2), fence=Fence(None, None, 20))
        assert theirs.last_activity(ID) == 10
        store.logs.note_activity(ID, 30)
        assert theirs.last_activity(ID) == 30

    def test_a_log_is_read_by_range(self, stores: ContractSetup) -> None:
        logs = stores.store().logs
        logs.create(HEADER, _events(1, 2, 3, 4))
        assert [it.originator_version for it in logs.select_events(ID, gt=1, lte=3)] == [2, 3]
        assert [it.originator_version for it in logs.select_events(ID, desc=True, limit=1)] == [4]
        assert not logs.select_events(ID, gt=4)

    def test_a_seal_needs_the_length_and_ends_the_log(self, stores: ContractSetup) -> None:
        ours, theirs = stores.store().logs, stores.store().logs
        ours.create(HEADER, _events(1))
        with pytest.raises(IntegrityError):
            theirs.seal(ID, 0)
        theirs.seal(ID, 1)
        ours.seal(ID, 1)
        with pytest.raises(ConflictError):
            ours.insert_events(_events(2))
        assert ours.info(ID)[1:3] == (1, True)

    def test_text_and_json_come_back_exactly(self, stores: ContractSetup) -> None:
        history = stores.history()
        with history.open_session(session_id := start(history, AWKWARD_TEXT)) as session:
            session.create_box("Box", BoxOwner.USER, AWKWARD_TEXT)
            session.record(Note(label=AWKWARD_TEXT, value=AWKWARD_JSON))
            written = json.dumps(session.state.to_dict())
        history.checkpoint(session_id, {"saved": AWKWARD_JSON}, expected_version=1)
        history.enqueue_command(session_id, idempotency_id="\0", kind="a", payload=AWKWARD_JSON)
        other = stores.history()
        assert json.dumps(other.open_session(session_id).state.to_dict()) == written
        assert json.dumps(other.get(session_id).state["saved"]) == json.dumps(AWKWARD_JSON)
        assert json.dumps(other.command_heads()[0].payload) == json.dumps(AWKWARD_JSON)
        assert start(other, AWKWARD_TEXT) == session_id

    def test_a_reader_follows_a_journal_through_compaction(self, stores: ContractSetup) -> None:
        history = stores.history()
        session_id = start(history)
        first = command(history, session_id, "first")
        for step in range(5):
            history.checkpoint(session_id, {"step": step}, expected_version=None)
        other = stores.history()  # opening may compact
        other.checkpoint(session_id, {"step": "last"}, expected_version=6)
        second = command(history, session_id, "second")
        for reader in (history, other, stores.history()):
            assert reader.get(session_id).state["step"] == "last"
            assert [it.id for it in reader.commands(session_id)] == [first, second]

    def test_a_replaced_journal_has_only_the_replacement(self, stores: ContractSetup) -> None:
        history = stores.history(store := stores.store())
        history.checkpoint(session_id := start(history), {"step": 1}, expected_version=1)
        with store.lock(session_id):
            last = store.journals.select_events(session_id)[-1]
            version = last.originator_version + 1
            store.journals.replace([StoredEvent(session_id, version, last.topic, last.state)])
            kept = store.journals.select_events(session_id)
        assert [event.originator_version for event in kept] == [version]
        assert stores.history().get(session_id).state["step"] == 1

    @pytest.mark.parametrize("size", [0, 1, 2**21 + 1])
    def test_an_object_comes_back_before_and_after_completion(
        self, stores: ContractSetup, size: int
    ) -> None:
        history, data = stores.history(), (bytes(range(251)) * (size // 251 + 1))[:size]
        session_id = start(history)
        name = history.stage_object(session_id, data, media_type="image/png", file_name="../é")
        before = stores.history().read_object(session_id, name)
        assert (before.data == data, before.media_type, before.file_name) == (
            True,
            "image/png",
            "../é",
        )
        history.finish(session_id)
        assert stores.history().read_object(session_id, name) == before

    def test_an_object_that_is_not_placed_is_dropped(self, stores: ContractSetup) -> None:
        store = stores.store()
        store.logs.create(HEADER)
        with store.objects.stage(ID, [b"ab", b"c"], "a", "text/plain") as staged:
            assert staged.size == 3
        with pytest.raises(CorruptionError):
            store.objects.describe(ID, 1)

    def test_an_object_takes_the_place_of_a_left_over(self, stores: ContractSetup) -> None:
        store = stores.store()
        store.logs.create(HEADER)
        for data in (b"left over", b"new"):
            with store.objects.stage(ID, [data], "a", "text/plain") as staged, store.lock(ID):
                staged.place(1, "a")
        assert store.objects.describe(ID, 1)[:3] == ("a", "text/plain", 3)
        assert b"".join(store.objects.read(ID, 1)) == b"new"

    def test_a_source_that_fails_leaves_no_object(self, stores: ContractSetup) -> None:
        def chunks() -> Iterator[bytes]:
            yield b"half"
            raise ConflictError("the source failed")

        store = stores.store()
        store.logs.create(HEADER)
        with pytest.raises(ConflictError), store.objects.stage(ID, chunks(), "a", "b/c") as staged:
            staged.place(1, "a")
        with pytest.raises(CorruptionError):
            store.objects.describe(ID, 1)

    def test_the_archive_keeps_each_item_under_its_own_id(self, stores: ContractSetup) -> None:
        archive, other = stores.store().archive, stores.store().archive
        ids = [archive.put(chunks) for chunks in ([b"a", b"b"], [b"c"], [])]
        assert [b"".join(other.read(name)) for name in ids] == [b"ab", b"c", b""]
        with pytest.raises(NotFoundError):
            b"".join(other.read("0" * len(ids[0])))
