"""`check_request` passes what the providers accept, and each of its rules catches a request."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history import InvalidInputError
from kcode_session_history.testing import check_request
from tests.messages.wire import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    RESPONSES,
    accepted_requests,
    chat_calls,
    chat_result,
    function_call,
    function_output,
    image,
    image_url,
    input_image,
    reasoning,
    reply,
    server_result,
    server_use,
    system,
    text,
    thinking,
    tool_result,
    tool_use,
    user,
)

GO = user("Go.")
EFFORT = {"role": "system", "output_config": {"effort": "low"}}
SIGNED = {"type": "compaction", "content": "So far.", "signature": "c2ln"}
BY_SERVER = {"type": "code_execution_20260120", "tool_id": "s"}
BY_PROGRAM = {"type": "program", "caller_id": "p"}
PROGRAM = {"type": "program", "id": "prog_1", "call_id": "p", "code": "f()", "fingerprint": "f"}
WORD_FILE = {"type": "file", "file": {"file_data": "data:application/msword;base64,QUJD"}}


def answered(*results, call=None):
    return [GO, reply(call or tool_use("a")), user(*results)]


def prompted(prompt):
    return {"system": prompt, "messages": [GO]}


def chat_call(**call):
    return [GO, {"role": "assistant", "tool_calls": [{"id": "a", **call}]}, chat_result("a")]


ACCEPTED = {
    ANTHROPIC: [
        [GO, reply()],
        [GO, reply("Yes."), EFFORT, GO],
        [GO, system("Be brief."), system("Be kind."), reply("Yes.")],
        [GO, reply(thinking()), reply(tool_use("a")), user(tool_result("a")), GO],
        [*answered(tool_result("a")), *answered(tool_result("a"))],
        [*answered(tool_result("a", status="running")), reply("Hm."), user(tool_result("a"))],
        [GO, reply(server_use("s")), reply(server_result("s")), GO],
        [GO, reply(server_use("s"), tool_use("a", caller=BY_SERVER)), user(tool_result("a"))],
        [GO, reply(server_use("s")), GO, reply(server_result("s"))],
        [reply(SIGNED), GO],
        prompted([text("Be brief.")]),
    ],
    CHAT: [
        [GO, chat_calls("a", "b"), chat_result("b"), chat_result("a")],
        [GO, {"role": "assistant", "content": None, "refusal": "No."}, system("Be brief.")],
        chat_call(type="custom", custom={"name": "sh", "input": "ls"}),
        [GO, {**reply("Yes."), "tool_calls": [], "prefix": False}],
    ],
    RESPONSES: [
        {"input": "Go."},
        {"input": [function_output("a")], "previous_response_id": "resp_1"},
        [GO, function_call("a", **{"async": True}), GO],
        [GO, PROGRAM, function_call("a", caller=BY_PROGRAM), function_output("a")],
        [GO, {"type": "tool_search_call", "call_id": "a", "execution": "server"}],
        [GO, reasoning("rs_1"), reasoning("rs_2"), {"type": "web_search_call", "id": "ws_1"}],
        [
            {"type": "local_shell_call", "call_id": "a"},
            {"type": "local_shell_call_output", "id": "a"},
        ],
    ],
}

REFUSED = {
    ANTHROPIC: [
        ("at least one message", []),
        ("not JSON", [user({"type": "text", "text": "\ud800"})]),
        ("system: it must be a string", prompted(3)),
        ("system: a text block is blank", prompted([text(" ")])),
        ("system: it cannot hold", prompted([image()])),
        ("the role cannot be 'tool'", [GO, chat_result("a")]),
        ("the key 'id'", [{**GO, "id": "msg_1"}]),
        ("content must be", [{"role": "user", "content": None}]),
        ("messages[1]: the message is empty", [GO, reply(), GO]),
        ("the message is empty", [user("")]),
        ("a text block is blank", [user(" \n")]),
        ("a text block is blank", answered(tool_result("a", [text("")]))),
        ("end in whitespace", [GO, reply("The answer is ")]),
        ("assistant cannot hold a block of type 'image'", [GO, reply(image())]),
        ("system cannot hold", [GO, system({"type": "container_upload"})]),
        ("the type 'image_url'", [user(image_url())]),
        ("no signature", [GO, reply(thinking(signature=""), text("Yes."))]),
        ("has no data", [GO, reply({"type": "redacted_thinking"}, text("Yes."))]),
        ("end in thinking", [GO, reply(text("Yes."), thinking()), GO]),
        ("compaction block is empty", [reply({"type": "compaction", "content": ""}), GO]),
        ("must come first", [GO, reply(SIGNED), GO]),
        ("has no source", [user({"type": "image"})]),
        ("cannot be 'image/jpg'", [user(image(media_type="image/jpg"))]),
        ("document cannot be", [user({**image(), "type": "document"})]),
        ("may only use", answered(tool_result("a.b"), call=tool_use("a.b"))),
        ("has no name", answered(tool_result("a"), call=tool_use("a", name=""))),
        ("must be an object", answered(tool_result("a"), call=tool_use("a", input="{}"))),
        ("twice", [GO, reply(tool_use("a")), reply(tool_use("a")), user(tool_result("a"))]),
        ("result's content must be", answered(tool_result("a", 3))),
        ("both status", answered(tool_result("a", status="completed", is_error=False))),
        ("an error result", answered(tool_result("a", "", is_error=True))),
        ("an error result", answered(tool_result("a", [image()], status="failed"))),
        ("results must come first", answered(text("Here."), tool_result("a"))),
        ("has no call", [user(tool_result("a"))]),
        ("has no call", answered(tool_result("a"), tool_result("a"))),
        ("messages[2]: the result of the call 'a' is missing", answered(text("Stop."))),
        ("the end: the result of the call 'a' is missing", [GO, reply(tool_use("a"))]),
        ("server tool result for 's'", [GO, reply(server_result("s"))]),
        ("left without a result", [GO, reply(server_use("s")), GO]),
        ("a caller", answered(tool_result("a"), call=tool_use("a", caller=BY_SERVER))),
        ("follow a user turn", [GO, reply("Yes."), system("Be brief.")]),
        ("follow a user turn", [system("Be brief."), reply("Yes.")]),
        ("before a reply or the end", [GO, system("Be brief."), GO]),
        ("no message is from", [EFFORT]),
    ],
    CHAT: [
        ("at least one message", {}),
        ("the role cannot be", [{"role": "model", "content": "Yes."}]),
        ("has no content", [{"role": "user"}]),
        ("content must be", [{"role": "user", "content": 3}]),
        ("list of parts is empty", [user()]),
        ("the type 'input_text'", [user({"type": "input_text", "text": "Go."})]),
        ("has no text", [user({"type": "text"})]),
        ("only a user message", [GO, chat_calls("a"), chat_result("a", [image_url()])]),
        ("cannot be 'image/bmp'", [user(image_url(media_type="image/bmp"))]),
        ("must be a PDF", [user(WORD_FILE)]),
        ("only a reply", [{**chat_calls("a"), **GO}, chat_result("a")]),
        ("tool_calls is empty", [GO, chat_calls(content="Yes.")]),
        ("list of calls", [GO, {**reply("Yes."), "tool_calls": "a"}]),
        ("must have content", [GO, {"role": "assistant", "content": None}]),
        ("1 to 64 characters", [GO, chat_calls("a" * 65), chat_result("a" * 65)]),
        ("has no name", chat_call(function={"arguments": "{}"})),
        ("must be a string", [GO, chat_calls("a", arguments={}), chat_result("a")]),
        ("has no call", [GO, chat_calls("a"), chat_result("a"), chat_result("a")]),
        ("messages[2]: the result of the call 'a' is missing", [GO, chat_calls("a"), GO]),
        ("the end: the result", [GO, chat_calls("a", "b"), chat_result("a")]),
        ("twice", [GO, chat_calls("a", "a"), chat_result("a"), chat_result("a")]),
        (
            "lacks reasoning_content",
            [{**reply("Yes."), "reasoning_content": "Hm."}, chat_calls("a"), chat_result("a")],
        ),
    ],
    RESPONSES: [
        ("at least one item", []),
        ("a type, a role or an ID", [{"content": "Go."}]),
        ("the role cannot be", [chat_result("a")]),
        ("valid 'content'", [{"role": "user"}]),
        ("valid 'summary'", [{"type": "reasoning", "id": "rs_1"}, reply("Yes.")]),
        ("valid 'encrypted_content'", [{"type": "compaction"}]),
        ("valid 'arguments'", [function_call("a", arguments={}), function_output("a")]),
        ("valid 'output'", [function_call("a"), function_output("a", None)]),
        ("1 to 64 characters", [function_call("a" * 65, **{"async": True})]),
        ("does not suit", [reply({"type": "input_text", "text": "Yes."})]),
        ("does not suit", [function_call("a"), function_output("a", [text("ok")])]),
        ("cannot be 'image/bmp'", [user(input_image(media_type="image/bmp"))]),
        ("used twice", [{**reply("Yes."), "id": "msg_1"}] * 2),
        ("reasoning is not followed", [GO, reasoning("rs_1")]),
        ("reasoning is not followed", [reasoning("rs_1"), GO]),
        ("not followed", [function_call("a"), reasoning("rs_1"), function_output("a")]),
        ("has no call", [GO, function_output("a")]),
        ("already waiting", [function_call("a"), function_call("a"), function_output("a")]),
        ("call 'a' is missing", [GO, function_call("a")]),
        ("call 'p' is missing", [GO, PROGRAM]),
        ("a caller", [function_call("a", caller=BY_PROGRAM), function_output("a")]),
    ],
}


@pytest.mark.parametrize(("format", "body"), [(it, b) for it in FORMATS for b in ACCEPTED[it]])
def test_the_exceptions_to_the_rules_pass(format, body):
    assert check_request(body, format) == []


@pytest.mark.parametrize(
    ("format", "reason", "body"), [(it, *case) for it in FORMATS for case in REFUSED[it]]
)
def test_a_request_that_breaks_one_rule_gets_one_reason(format, reason, body):
    (found,) = check_request(body, format)
    assert reason in found


@pytest.mark.parametrize(("format", "limit"), [(ANTHROPIC, 32), (CHAT, 50), (RESPONSES, 50)])
def test_a_request_has_a_limit_in_bytes(format, limit):
    (found,) = check_request([user("é" * limit * 500_000)], format)
    assert found.endswith(f"the limit is {limit}000000")


def test_nothing_is_wrong_with_the_requests_that_providers_accepted():
    found = {it["source"]: check_request(it["request"], it["format"]) for it in accepted_requests()}
    assert {source: reasons for source, reasons in found.items() if reasons} == {}


@given(st.data(), st.sampled_from(FORMATS))
def test_a_value_of_the_wrong_type_anywhere_is_no_crash(data, format):
    def damaged(value):
        if not value or not isinstance(value, list | dict) or data.draw(st.integers(0, 5)) == 5:
            return data.draw(st.sampled_from([None, 3, "", [], [3], [[]], {}, {"type": []}]))
        key = data.draw(
            st.sampled_from(list(value if isinstance(value, dict) else range(len(value))))
        )
        copy = value.copy()
        copy[key] = damaged(value[key])
        return copy

    body = damaged(data.draw(st.sampled_from(ACCEPTED[format])))
    assert all(isinstance(reason, str) for reason in check_request(body, format))


def test_an_unknown_format_is_refused():
    with pytest.raises(InvalidInputError, match="openai-chat"):
        check_request([GO], "gemini")


def test_it_needs_no_extra_and_none_of_the_code_that_it_judges():
    program = """
import sys
sys.modules.update(hypothesis=None, pytest=None)
from kcode_session_history.testing import check_request
print(check_request([], "anthropic"), [it for it in sys.modules if ".domain.messages" in it])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "['messages must be a list of at least one message'] []\n"
