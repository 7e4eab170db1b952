import json
from hashlib import sha256

import pytest

from kcode_session_history import (
    CompletionReceipt,
    ConflictError,
    CorruptionError,
    IngressWorker,
    InvalidInputError,
    NotFoundError,
    SessionHistory,
)
from kcode_session_history.chatend import BoxOwner, SessionConfigured, SessionKind
from kcode_session_history.infrastructure.codecs.log_mapper import LogMapper
from tests.messages.samples import FORMATS, assistant, call, result, user

EVENTS = 6


def fill(history):
    session = history.create_session(
        effective_context_tokens=9000, kind=SessionKind.TELEGRAM, channel={"chat": 7}
    )
    box = session.create_box("Question", BoxOwner.USER, "When is high tide?")
    session.stage_object(b"chart", media_type="image/png", transport={"message": 3})
    session.summarize_box(box, "Tides.")
    history.stage_object(session.id, b"", media_type="text/plain", file_name="empty.txt")
    session.record(SessionConfigured(effective_context_tokens=500, kind=SessionKind.CONVERSATION))
    session.create_box("Answer", BoxOwner.KENNEDY, "At noon.")
    return session


@pytest.fixture(params=["live", "sealed", "queued", "completed"])
def source(request, history):
    session = fill(history)
    if request.param == "sealed":
        session.seal()
    elif request.param == "queued":
        history.request_ingress(session.id)
    elif request.param == "completed":
        history.finish(session.id)
    return session


def without_identity(state):
    whole = state.to_dict()
    del whole["metadata"]["sessionId"], whole["metadata"]["createdAt"]
    return whole


def test_a_fork_has_exactly_the_past_of_its_source(open_history, history, source):
    other = open_history()
    for at in (0, 1, 2, 5, EVENTS):
        fork = history.fork(source.id, at=at)
        reopened = other.open_session(fork.id)
        assert without_identity(fork.state) == without_identity(source.state.at(at))
        assert reopened.state.to_dict() == fork.state.to_dict()
        assert history.stored_events(fork.id) == history.stored_events(source.id)[:at]
        assert list(reopened.objects) == [name for name in source.objects if name.number <= at]


def test_a_fork_is_active_and_independent(history, source):
    fork = history.fork(source.id)
    assert fork.create_box("More", BoxOwner.USER, "And low tide?") == EVENTS + 1
    assert history.get(fork.id).phase == "active"
    assert len(history.stored_events(source.id)) == EVENTS


def test_a_fork_has_the_objects_with_their_names(history, source):
    fork = history.fork(source.id)
    for name in ("pending:2", "pending:4"):
        assert history.read_object(fork.id, name) == history.read_object(source.id, name)
    assert fork.objects["pending:2"].metadata.transport == {"message": 3}


def test_a_fork_outlives_its_source(history):
    source = fill(history)
    fork = history.fork(source.id)
    history.finish(source.id)
    assert fork.read_object("pending:2") == b"chart"


def test_a_completed_session_forks_by_its_archive_id(history):
    source = fill(history)
    fork = history.fork(history.finish(source.id).session_object_id)
    assert history.get(fork.id).state["forkedFrom"]["sessionId"] == source.id


def test_the_origin_survives_checkpoints_and_completion(open_history, history, source):
    origin = {"sessionId": source.id, "eventId": 3}
    fork = history.fork(source.id, at=3)
    record = history.checkpoint(fork.id, {"forkedFrom": "forged"}, expected_version=None)
    assert record.state["forkedFrom"] == origin
    history.finish(fork.id)
    assert open_history().get(fork.id).state["forkedFrom"] == origin


def test_a_fork_takes_no_commands_stops_checkpoint_or_idempotency_id(history):
    start = {"idempotency_id": "first", "effective_context_tokens": 100}
    source = history.start(**start, session_type="wakeup", state={"step": 2}).value
    history.enqueue_command(source.id, idempotency_id="c", kind="message")
    history.request_stop(source.id, idempotency_id="s")
    fork = history.fork(source.id)
    state = history.get(fork.id).state
    assert history.commands(fork.id) == history.stops(fork.id) == []
    assert state["sessionType"] == "wakeup"
    assert not {"step", "startIdempotencyId"} & state.keys()
    assert history.start(**start).value.id == source.id


@pytest.mark.parametrize("format", FORMATS)
def test_a_fork_at_a_message_has_its_tool_events(session_history_memory, format):
    history = session_history_memory
    source = history.create_session(effective_context_tokens=9000)
    messages = [user("Weather?"), call(format, "a"), result(format, "a"), assistant("Sleet.")]
    forks = [
        history.fork(source.id, at=box) for box in source.add_messages(messages, format=format)
    ]
    assert [it.state.stored_messages() for it in forks] == [messages[:n] for n in (1, 2, 3, 4)]
    assert [len(it.state.unfinished_tools()) for it in forks] == [0, 1, 0, 0]


def test_a_fork_inherits_a_batchs_id_only_with_the_whole_batch(history, session):
    with session.batch("turn") as batch:
        boxes = [batch.create_box("Part", BoxOwner.AGENT, "text") for _ in range(2)]
    forks = [history.fork(session.id, at=at) for at in (*boxes, None)]
    assert [fork.state.has_batch("turn") for fork in forks] == [False, True, True]


def test_a_fork_leaves_out_its_sources_ingress_by_default(history):
    source, forks = fill(history), []

    def handler(job):
        job.session.create_box("Private", BoxOwner.AGENT, "text")
        forks.append(history.fork(source.id))

    history.request_ingress(source.id)
    assert IngressWorker(history, handler).step().receipt
    for fork in (*forks, history.fork(source.id)):
        assert without_identity(fork.state) == without_identity(source.state)
    whole = history.fork(source.id, at=len(history.stored_events(source.id)))
    assert "Private" in whole.state.render()


def test_a_fork_decodes_each_event_that_it_takes_once(open_history, source, monkeypatch):
    cold, decoded, decode = open_history(), [], LogMapper.to_domain_event

    def counting(mapper, stored):
        decoded.append(stored.originator_version)
        return decode(mapper, stored)

    monkeypatch.setattr(LogMapper, "to_domain_event", counting)
    cold.fork(source.id, at=3)
    assert sorted(decoded) == [1, 2, 3, 4]  # The next one may belong to the last.


@pytest.mark.parametrize(
    ("at", "error"),
    [
        (EVENTS + 1, NotFoundError),
        (2**64 - 1, NotFoundError),
        (-1, InvalidInputError),
        (True, InvalidInputError),
        ("2", InvalidInputError),
    ],
)
def test_a_bad_position_makes_no_session(history, at, error):
    source = fill(history)
    with pytest.raises(error):
        history.fork(source.id, at=at)
    assert len(history.summaries()) == 1


def test_what_cannot_be_forked_is_refused(open_history, history, session):
    with pytest.raises(NotFoundError):
        history.fork("2bdfdb10-6de7-4a32-b8d9-50b3650ea02c")
    with pytest.raises(ConflictError, match="read-only"):
        open_history(read_only=True).fork(session.id)
    session.seal()
    history.request_ingress(session.id)
    history.start_ingress(session.id)
    history.complete(session.id, CompletionReceipt(session_object_id="elsewhere"))
    with pytest.raises(ConflictError, match="archived elsewhere"):
        history.fork(session.id)


@pytest.mark.parametrize("completed", [False, True])
def test_a_channel_that_only_rust_would_have_taken_is_forked_too(tmp_path, completed):
    with SessionHistory.open(tmp_path) as history:
        source = history.create_session(effective_context_tokens=9000, channel="shallow")
        source.create_box("Question", BoxOwner.USER, "When is high tide?")
    (journal,) = tmp_path.rglob("*.session-control")
    deep = "[" * 120 + "]" * 120
    record = journal.read_text().split(" ", 1)[1].strip().replace('"shallow"', deep)
    journal.write_text(f"{sha256(record.encode()).hexdigest()} {record}\n")

    with SessionHistory.open(tmp_path) as history:
        if completed:
            history.finish(source.id)
        fork_id = history.fork(source.id).id
    with SessionHistory.open(tmp_path) as history:
        state = history.open_session(fork_id).state
        assert (state.metadata.channel, len(state.boxes)) == (json.loads(deep), 1)
        history.finish(fork_id)


def test_a_damaged_object_leaves_no_file_behind(tmp_path):
    with SessionHistory.open(tmp_path) as history:
        source = fill(history)
        (chart,) = tmp_path.rglob("*-1.pending-object")
        chart.write_bytes(chart.read_bytes().replace(b"chart", b"CHART"))
        before = set(tmp_path.rglob("*"))
        with pytest.raises(CorruptionError):
            history.fork(source.id)
        assert set(tmp_path.rglob("*")) == before
        assert len(history.fork(source.id, at=1).state.events) == 1


def test_a_source_may_complete_while_it_is_forked(open_history, history, monkeypatch):
    source, other, decode = fill(history), open_history(), LogMapper.to_domain_event

    def finish_first(mapper, stored):
        monkeypatch.undo()
        if other.get(source.id).phase == "active":
            other.finish(source.id)
        return decode(mapper, stored)

    monkeypatch.setattr(LogMapper, "to_domain_event", finish_first)
    assert history.fork(source.id).read_object("pending:2") == b"chart"
    assert history.get(source.id).phase == "complete"
