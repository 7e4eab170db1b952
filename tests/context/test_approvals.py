"""A tool call can wait for a person, across restarts."""

import json
from itertools import product

import pytest
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from kcode_session_history import ConflictError, IngressWorker, InvalidInputError, SessionHistory
from kcode_session_history.aio import AsyncSessionHistory
from kcode_session_history.chatend import ToolCall, ToolCompleted, ToolInvoked
from kcode_session_history.testing import check_request
from tests.context.support import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    RESPONSES,
    SIZE,
    call,
    refreshed,
    result,
    said,
    user,
)

TASK = user("Tidy up.")
STEPS_TO = {
    "running": [],
    "awaiting_approval": ["request_approval"],
    "approved": ["request_approval", "approve"],
}
ACTIONS = {
    "request_approval": lambda session, id: session.request_approval(id),
    "approve": lambda session, id: session.approve(id),
    "deny": lambda session, id: session.deny(id),
    "start": lambda session, id: session.start_tool_call(id),
    "result": lambda session, id: session.add_messages([result(CHAT, id, "Done.")], format=CHAT),
    "record": lambda session, id: session.record(
        ToolCompleted(tool_instance="provider-messages", tool_name="delete", invocation_id=id)
    ),
}
ALLOWED = {
    ("running", "request_approval"): "awaiting_approval",
    ("running", "start"): "running",
    ("running", "result"): None,
    ("running", "record"): None,
    ("awaiting_approval", "request_approval"): "awaiting_approval",
    ("awaiting_approval", "approve"): "approved",
    ("awaiting_approval", "deny"): None,
    ("approved", "approve"): "approved",
    ("approved", "deny"): None,
    ("approved", "start"): "running",
    ("approved", "result"): None,
    ("approved", "record"): None,
}


def open_call(session, id, status, format=CHAT):
    session.add_messages([call(format, id, path="build")], format=format)
    for step in STEPS_TO[status]:
        ACTIONS[step](session, id)


def statuses(state):
    return {it.id: it.status for it in state.tool_calls()}


def outcomes(state):
    kinds = (event.kind for event in state.events)
    return {it.invocation_id: it.outcome for it in kinds if isinstance(it, ToolCompleted)}


def test_each_action_in_each_status_moves_the_call_or_writes_nothing(open_history, session):
    for status, action in product(STEPS_TO, ACTIONS):
        open_call(session, id := f"{status}-{action}", status)
        next_id = session.state.next_id
        if (status, action) in ALLOWED:
            ACTIONS[action](session, id)
        else:
            with pytest.raises(ConflictError, match=f"it is {status}"):
                ACTIONS[action](session, id)
        expected = ALLOWED.get((status, action), status)
        assert statuses(session.state).get(id) == expected
        assert (session.state.next_id == next_id) == (expected == status)
    assert open_history().read(session.id).state.tool_calls() == session.state.tool_calls()


@pytest.mark.parametrize("action", ["request_approval", "approve", "deny", "start"])
def test_a_call_that_is_not_open_is_refused(action):
    session = SessionHistory.in_memory().create_session(**SIZE)
    open_call(session, "closed", "approved")
    session.deny("closed")
    for id in ("closed", "unknown"):
        with pytest.raises(ConflictError, match="not open"):
            ACTIONS[action](session, id)
    with pytest.raises(InvalidInputError):
        ACTIONS[action](session, 5)


def test_repair_closes_only_the_calls_that_may_have_run(open_history, session):
    for status in STEPS_TO:
        open_call(session, status, status)
    open_call(session, "started", "approved")
    session.start_tool_call("started")
    restarted = open_history().open_session(session.id)
    assert len(restarted.repair_unfinished_tools()) == 2
    assert statuses(restarted.state) == {it: it for it in ("awaiting_approval", "approved")}
    assert all(it["recovered"] for it in outcomes(restarted.state).values())
    with pytest.raises(ConflictError, match="unfinished"):
        restarted.seal()


def ask_and_hang(session, pipe):
    session.add_messages([TASK], format=CHAT)
    open_call(session, "first", "awaiting_approval")
    open_call(session, "second", "approved")
    pipe.send("asked")
    pipe.recv()


def start_and_hang(session, pipe):
    session.repair_unfinished_tools()
    session.start_tool_call("first")
    pipe.send("started")
    pipe.recv()


def test_an_approval_outlasts_a_kill_and_a_started_call_is_never_offered_again(location, spawn):
    with SessionHistory.open(location) as history:
        session = history.create_session(**SIZE)
        spawn(ask_and_hang, session.id).kill()
        session.refresh()
        assert session.repair_unfinished_tools() == []
        assert statuses(session.state) == {"first": "awaiting_approval", "second": "approved"}
        session.approve("first")

        spawn(start_and_hang, session.id).kill()
        session.refresh()
        session.repair_unfinished_tools()
        assert session.state.tool_calls() == [
            ToolCall("second", "delete", {"path": "build"}, "approved")
        ]
        assert "cut short" in session.state.messages(CHAT)[2]["content"]


def test_of_two_workers_only_one_starts_an_approved_call(open_history, session):
    open_call(session, "c1", "approved")
    other = open_history().open_session(session.id)
    assert session.start_tool_call("c1") is not None
    with pytest.raises(ConflictError):
        other.start_tool_call("c1")
    assert statuses(refreshed(other)) == {"c1": "running"}
    assert other.start_tool_call("c1") is None


def test_a_denial_is_an_error_result_with_the_reason_in_every_format(history):
    words = "This call was denied: not on a Friday"
    for format in FORMATS:
        session = history.create_session(**SIZE)
        session.add_messages([TASK], format=format)
        open_call(session, "c1", "awaiting_approval", format)
        assert session.state.messages(format) == [TASK]
        session.deny("c1", "not on a Friday")
        for target in (CHAT, RESPONSES):
            assert session.state.messages(target)[2:] == [result(target, "c1", words)]
        assert session.state.messages(ANTHROPIC)[2]["content"] == [
            {"type": "tool_result", "tool_use_id": "c1", "content": words, "is_error": True}
        ]


def test_a_denial_of_a_custom_tool_has_that_tools_kind_of_output(session):
    patch = {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "{}"}
    session.add_messages([TASK, patch], format=RESPONSES)
    session.request_approval("c1")
    assert session.state.tool_calls() == [ToolCall("c1", "patch", "{}", "awaiting_approval")]
    session.deny("c1")
    assert session.state.messages(RESPONSES)[1:] == [
        patch,
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "This call was denied."},
    ]


@pytest.mark.parametrize(
    "item",
    [
        {"type": "shell_call", "action": {"commands": ["make clean"]}},
        {"type": "local_shell_call", "id": "ls_1", "action": {"command": ["make", "clean"]}},
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a.py"}},
    ],
    ids=lambda item: item["type"],
)
def test_a_denial_of_a_built_in_tool_reaches_the_model_too(item):
    session, item = SessionHistory.in_memory().create_session(**SIZE), item | {"call_id": "c1"}
    session.add_messages([TASK, item], format=RESPONSES)
    session.request_approval("c1")
    session.deny("c1", "too risky")
    _, sent, output = session.state.messages(RESPONSES)
    assert (sent, output["type"]) == (item, f"{item['type']}_output")
    assert "denied: too risky" in json.dumps(output)
    TypeAdapter(ResponseInputItemParam).validate_python(output)
    assert [check_request(session.state.request(it), it) for it in FORMATS] == [[], [], []]


@pytest.mark.parametrize("through_ingress", [True, False])
def test_completion_denies_what_still_waits(history, session, through_ingress):
    for status in STEPS_TO:
        open_call(session, status, status)
    if through_ingress:
        history.request_ingress(session.id)
        IngressWorker(history, lambda job: None).step()
    else:
        history.finish(session.id)
    archived = history.read(session.id).state
    assert archived.tool_calls() == []
    denied = {id: it["result"] for id, it in outcomes(archived).items() if it.get("denied")}
    assert denied == dict.fromkeys(
        ("awaiting_approval", "approved"),
        "This call was denied: the session ended before it could run",
    )


def test_tool_calls_have_the_real_arguments(session):
    for format in FORMATS:
        session.add_messages([call(format, format, path="é", lines=[1, 2])], format=format)
    broken = {"type": "function_call", "call_id": "broken", "name": "delete", "arguments": '{"pa'}
    shell = {"type": "local_shell_call", "id": "ls_1", "call_id": "shell", "action": {"env": {}}}
    session.add_messages([broken, {**broken, "call_id": "bare", "arguments": ""}], format=RESPONSES)
    session.add_messages([shell], format=RESPONSES)
    session.record(
        ToolInvoked(
            tool_instance="web", tool_name="get", arguments={"boxId": 1}, invocation_id="own"
        )
    )
    session.dehydrate_boxes(session.state.stored_message_ids())
    session.state.tool_calls()[0].arguments["lines"].clear()
    assert {it.id: it.arguments for it in session.state.tool_calls()} == {
        **{format: {"path": "é", "lines": [1, 2]} for format in FORMATS},
        "broken": '{"pa',
        "bare": {},
        "shell": shell,
        "own": {"boxId": 1},
    }


def test_a_person_can_edit_the_arguments_before_approving(session):
    open_call(session, "c1", "awaiting_approval")
    session.update_box(1, '[call delete] {"path": "build/tmp"}')
    session.approve("c1")
    assert session.state.tool_calls()[0].arguments == {"path": "build/tmp"}


def test_a_call_that_waits_while_it_is_folded_comes_back_with_its_denial(session):
    session.add_messages([TASK], format=CHAT)
    open_call(session, "c1", "awaiting_approval")
    later = [user("Meanwhile?"), said("Nothing."), user("And now?"), said("Nothing.")]
    session.add_messages(later, format=CHAT)
    assert 2 in session.compact(keep_tokens=0, format=CHAT).compacted
    assert session.state.tool_calls()[0].arguments == {"path": "build"}
    session.deny("c1", "too late")
    assert "denied: too late" in json.dumps(session.state.messages(CHAT))


def test_a_fork_keeps_the_status_and_a_reused_id_does_not(history, session):
    open_call(session, "c1", "approved")
    fork = history.fork(session.id)
    session.deny("c1")
    open_call(session, "c1", "running")
    assert (statuses(fork.state), statuses(session.state)) == (
        {"c1": "approved"},
        {"c1": "running"},
    )


def test_a_reply_and_its_request_for_approval_can_be_one_write(session):
    for _ in range(2):
        with session.batch("turn") as batch:
            open_call(batch, "c1", "awaiting_approval")
            assert batch.repair_unfinished_tools() == []
            with pytest.raises(ConflictError):
                batch.start_tool_call("c1")
            assert statuses(batch.state) == {"c1": "awaiting_approval"}
    assert statuses(session.state) == {"c1": "awaiting_approval"}


@pytest.mark.anyio
async def test_the_async_calls_do_the_same(history):
    session = await AsyncSessionHistory(history).create_session(**SIZE)
    async with session.batch() as batch:
        for id in ("yes", "no"):
            await batch.add_messages([call(CHAT, id)], format=CHAT)
            await batch.request_approval(id)
    await session.approve("yes")
    await session.deny("no", "why not")
    assert await session.repair_unfinished_tools() == []
    await session.start_tool_call("yes")
    assert statuses(session.state) == {"yes": "running"}
    assert outcomes(session.state)["no"]["denied"]
