"""States that the first release could leave, and that today's rules never lead to."""

import pytest

from kcode_session_history import IngressWorker, SessionHistory
from kcode_session_history.chatend import BoxOwner, HistoryIngressStarted, SourceTerminated
from kcode_session_history.copying import copy_store
from kcode_session_history.maintenance import verify
from tests.lifecycle.support import active, append_record, code_of, command, journal, names, say


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture(params=["files", "postgres"])
def reopen(request, data):
    """Opens what the test has left in `data`, there or copied to PostgreSQL."""

    def reopen():
        location = data
        if request.param == "postgres":
            copy_store(data, location := request.getfixturevalue("postgres_url"))
        assert not verify(location).findings
        return SessionHistory.open(location)

    return reopen


def test_an_active_fork_with_its_sources_ingress_takes_turns_and_completes(data, reopen):
    with SessionHistory.open(data) as history, history.open_session(active(history)) as source:
        source.record(SourceTerminated(reason="ingress requested"))
        source.record(HistoryIngressStarted())
        id = history.fork(source.id, at=source.create_box("Private", BoxOwner.AGENT, "text")).id

    with reopen() as history:
        assert history.read(id).state.source_terminated
        with history.processing(command(history, id).id):
            say(history, id)
        history.request_ingress(id)
        assert IngressWorker(history, lambda job: say(history, id, "Memory")).step().receipt
        assert names(history, id) == ["Private", "Said", "Memory"]
        assert names(history, history.fork(id).id) == ["Private", "Said"]


@pytest.mark.parametrize("polled", [False, True])
@pytest.mark.parametrize("phase", ["ingress_pending", "ingress_in_progress", "ingress_failed"])
def test_an_ended_session_with_unfinished_commands_gives_them_outcomes_and_completes(
    data, reopen, phase, polled
):
    with SessionHistory.open(data) as history:
        ids = [command(history, id := active(history)).id, command(history, id).id]
    record, first, _ = journal(data, id)
    append_record(data, id, first["kind"], first["value"] | {"status": "processing"})
    append_record(data, id, record["kind"], record["value"] | {"phase": phase, "version": 2})

    def handler(job):
        assert [it.id for it in job.unanswered_commands] == ids
        say(history, id, "Memory")

    with reopen() as history:
        if polled:
            assert history.claimable_commands() == history.command_heads() == []
        if phase == "ingress_failed":
            history.retry_ingress(id)
        assert IngressWorker(history, handler).step().error is None
        assert [code_of(history.get_command(it)) for it in ids] == ["session_ended"] * 2
        assert names(history, id) == ["Memory"]
