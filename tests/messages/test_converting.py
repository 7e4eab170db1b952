import json
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history import SessionHistory
from kcode_session_history.chatend import BoxContent, BoxOwner, ToolCompleted
from kcode_session_history.testing import check_request
from tests.messages.samples import (
    CONVERSATIONS,
    FORMATS,
    IMAGE,
    OSLO,
    PIXELS,
    ROME,
    SLEET,
    SUN,
    SYSTEM,
    assert_sendable,
    assistant,
    call,
    halves,
    reasoning,
    result,
    user,
    without_thinking,
)

CHAT, RESPONSES, ANTHROPIC = FORMATS
QUESTION = "Where is it warmer?"
CONVERTED = {
    CHAT: [
        SYSTEM,
        user(
            [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": IMAGE}}]
        ),
        assistant("Checking.")
        | {
            "tool_calls": call(CHAT, "a")["tool_calls"]
            + call(CHAT, "b", arguments=ROME)["tool_calls"]
        },
        result(CHAT, "a", SLEET),
        result(CHAT, "b", SUN),
        assistant("In Rome."),
    ],
    RESPONSES: [
        SYSTEM,
        user(
            [
                {"type": "input_text", "text": QUESTION},
                {"type": "input_image", "image_url": IMAGE, "detail": "auto"},
            ]
        ),
        assistant("Checking."),
        call(RESPONSES, "a", arguments=OSLO),
        call(RESPONSES, "b", arguments=ROME),
        result(RESPONSES, "a", SLEET),
        result(RESPONSES, "b", SUN),
        assistant("In Rome."),
    ],
    ANTHROPIC: [
        SYSTEM,
        user(
            [
                {"type": "text", "text": QUESTION},
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": PIXELS},
                },
            ]
        ),
        assistant(
            [
                {"type": "text", "text": "Checking."},
                *call(ANTHROPIC, "a")["content"],
                *call(ANTHROPIC, "b", arguments=ROME)["content"],
            ]
        ),
        user(result(ANTHROPIC, "a", SLEET)["content"] + result(ANTHROPIC, "b", SUN)["content"]),
        assistant("In Rome."),
    ],
}
each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.parametrize(("source", "target"), list(product(FORMATS, FORMATS)))
def test_text_images_and_calls_convert(scratch, source, target):
    scratch.add_messages(CONVERSATIONS[source], format=source)
    messages = scratch.state.messages(target)
    assert messages == (CONVERSATIONS if source == target else CONVERTED)[target]
    assert_sendable(messages, target)


@pytest.mark.parametrize(
    "bad",
    [
        [call(CHAT, "a")],
        [call(CHAT, "a"), user("hi"), result(CHAT, "a")],
        [user([{"type": "input_text", "text": "hi"}])],
        [{**user("hi"), "stray": 1}],
    ],
)
def test_the_check_of_these_tests_refuses_what_the_api_would(bad):
    with pytest.raises((AssertionError, ValueError)):
        assert_sendable(bad, CHAT)


@each_format
def test_plain_boxes_export_by_their_owner(scratch, format):
    scratch.create_box("Prompt", BoxOwner.SYSTEM, "Be terse.")
    scratch.create_box("Ask", BoxOwner.USER, BoxContent(text="See?", objects=["pending:9"]))
    page = scratch.create_box("Page", BoxOwner.CONTROLLER, "Long")
    scratch.create_box("Empty", BoxOwner.KENNEDY, "")
    scratch.create_box("Reply", BoxOwner.KENNEDY, "Yes.")
    scratch.summarize_box(page, "Short")
    assert scratch.state.messages(format) == [
        SYSTEM,
        user("See?\nObject provided: pending:9"),
        user("[Page]\nShort"),
        assistant("Yes."),
    ]


def test_a_request_has_the_keywords_of_each_sdk(scratch):
    scratch.add_messages([{**SYSTEM, "role": "developer"}, user("hi")], format=CHAT)
    both = scratch.state.messages(CHAT)
    assert [scratch.state.request(format) for format in FORMATS] == [
        {"messages": both},
        {"input": both},
        {"system": [{"type": "text", "text": "Be terse."}], "messages": [user("hi")]},
    ]


@each_format
def test_a_shortened_message_keeps_its_place_and_role_and_can_be_brought_back(scratch, format):
    original = CONVERSATIONS[format]
    for index, box_id in enumerate(scratch.add_messages(original, format=format)):
        scratch.summarize_box(box_id, "In brief")
        messages = scratch.state.messages(format)
        assert ["In brief" in str(m) for m in messages] == [m is original[index] for m in original]
        assert messages[index].get("role") == original[index].get(
            "role", messages[index].get("role")
        )
        assert list(map(halves, messages)) == list(map(halves, original))
        for target in FORMATS:
            assert_sendable(scratch.state.messages(target), target)
        scratch.rehydrate_box(box_id)
        # The first change came before Anthropic's thinking, which is then left out for good.
        assert scratch.state.messages(format) == without_thinking(original)


@each_format
def test_a_call_that_waits_is_left_out_and_its_text_stays(scratch, format):
    scratch.add_messages(CONVERSATIONS[CHAT][:4], format=CHAT)
    messages = scratch.state.messages(format)
    assert_sendable(messages, format)
    assert ("Checking." in str(messages), "Oslo" in str(messages)) == (True, True)
    assert "Roma" not in str(messages)


@pytest.mark.parametrize("format", [CHAT, ANTHROPIC])
def test_a_result_moves_up_to_its_call(scratch, format):
    scratch.add_messages([call(format, "a"), user("Hurry"), result(format, "a")], format=format)
    assert scratch.state.messages(format) == [call(format, "a"), result(format, "a"), user("Hurry")]


def test_an_event_that_closes_a_call_stands_for_its_result(scratch):
    scratch.add_messages([call(CHAT, "a")], format=CHAT)
    (open_call,) = scratch.state.unfinished_tools()
    names = {key: getattr(open_call, key) for key in ("tool_instance", "tool_name")}
    scratch.record(ToolCompleted(**names, invocation_id="a", outcome={"degrees": 2}))
    assert scratch.state.messages(CHAT) == [call(CHAT, "a"), result(CHAT, "a", '{"degrees":2}')]


@pytest.mark.parametrize("arguments", ['{"cut', "[1]", '{"n":NaN}', '{"s":"\\ud83d"}'])
def test_arguments_that_are_no_object_reach_anthropic_as_text(scratch, arguments):
    scratch.add_messages([call(CHAT, "a", arguments=arguments), result(CHAT, "a")], format=CHAT)
    assert scratch.state.messages(ANTHROPIC)[0]["content"][0]["input"] == {"input": arguments}


def test_anthropic_gets_ids_that_are_plain_and_distinct(scratch):
    for call_id in ("f.0", "f:0", "f.0", "f_0"):
        scratch.add_messages([call(CHAT, call_id), result(CHAT, call_id)], format=CHAT)
    messages = scratch.state.messages(ANTHROPIC)
    assert_sendable(messages, ANTHROPIC)
    ids = {call_id for message in messages for call_id in halves(message)[0]}
    assert len(ids) == 4
    assert all(re.fullmatch("[A-Za-z0-9_-]+", call_id) for call_id in ids)


@pytest.mark.parametrize(("target", "longest"), [("openai-chat", 9), ("openai-responses", 64)])
def test_openai_gets_ids_that_are_short_enough_and_distinct(scratch, target, longest):
    for call_id in ("a" * longest, "a" * longest, "a" * longest + "1", "a" * longest + "2"):
        pair = [call("anthropic", call_id), result("anthropic", call_id)]
        scratch.add_messages(pair, format="anthropic")
    messages = scratch.state.messages(target)
    assert_sendable(messages, target)
    sent = [call_id for message in messages for call_id in halves(message)[0]]
    assert (sent[0], len(set(sent)), max(map(len, sent))) == ("a" * longest, 4, longest)


@pytest.mark.parametrize("caller", FORMATS)
@pytest.mark.parametrize("answerer", [*FORMATS, "repair"])
def test_both_halves_have_one_id_whichever_formats_they_came_in(scratch, caller, answerer):
    call_id = "functions.weather:0" * 4
    scratch.add_messages([call(caller, call_id)], format=caller)
    if answerer == "repair":
        scratch.repair_unfinished_tools()
    else:
        scratch.add_messages([result(answerer, call_id)], format=answerer)
    for target in FORMATS:
        assert_sendable(messages := scratch.state.messages(target), target)
        assert len(messages) == 2
        assert check_request(messages, target) == []
    assert scratch.state.stored_messages()[0] == call(caller, call_id)


def test_a_result_never_goes_to_a_later_call_of_its_reply_with_the_same_id(scratch):
    format = "openai-responses"
    calls = [call(format, "a", name) for name in ("weather", "time")]
    results = [result(format, "a", text) for text in ("Sleet", "Noon")]
    scratch.add_messages(calls + results, format=format, strict=False)
    assert scratch.state.messages(format) == [calls[0], results[0]]


def test_a_call_may_be_made_again_right_after_its_repair(scratch):
    format = "openai-responses"
    scratch.add_messages([call(format, "a", "weather")], format=format)
    scratch.repair_unfinished_tools()
    again = [call(format, "a", "time"), result(format, "a", "Noon")]
    scratch.add_messages(again, format=format)
    assert all(item in scratch.state.messages(format) for item in again)


def test_a_blank_system_message_is_no_system_prompt(scratch):
    scratch.add_messages([{"role": "system", "content": " "}, user("Hi")], format="anthropic")
    assert scratch.state.request("anthropic") == {"messages": [user("Hi")]}


def test_a_null_type_is_a_message_as_a_missing_one_is(scratch):
    (box_id,) = scratch.add_messages([{**user("Hi"), "type": None}], format="openai-responses")
    assert scratch.state.messages("anthropic") == [user("Hi")]
    scratch.summarize_box(box_id, "Greets.")
    assert scratch.state.messages(RESPONSES) == [{**user("Greets."), "type": None}]


def test_the_older_function_calls_pair_by_name(scratch):
    asked = assistant(None) | {"function_call": {"name": "weather", "arguments": OSLO}}
    answer = {"role": "function", "name": "weather", "content": "Sleet"}
    scratch.add_messages([asked, answer, asked], format=CHAT)
    assert scratch.state.messages(CHAT) == [asked, answer]
    assert_sendable(messages := scratch.state.messages(ANTHROPIC), ANTHROPIC)
    assert len(messages) == 2


def test_a_custom_tools_text_converts_as_one_argument(scratch):
    asked = {"type": "custom_tool_call", "call_id": "a", "name": "weather", "input": "{}"}
    answer = {"type": "custom_tool_call_output", "call_id": "a", "output": "Sleet"}
    scratch.add_messages([asked, answer], format=RESPONSES)
    expected = [call(CHAT, "a", arguments='{"input":"{}"}'), result(CHAT, "a")]
    assert scratch.state.messages(CHAT) == expected


@each_format
def test_a_pdf_converts_and_a_sound_is_named(scratch, format):
    pdf = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}
    sound = {"type": "input_audio", "input_audio": {"data": "UklGRg", "format": "wav"}}
    scratch.add_messages([user([{"type": "file", "file": pdf}, sound])], format=CHAT)
    assert_sendable(messages := scratch.state.messages(format), format)
    assert "JVBERi0x" in str(messages)
    assert ("UklGRg" if format == CHAT else "[audio]") in str(messages)


def test_reasoning_is_left_out_with_the_only_call_that_it_led_to(scratch):
    asked = [user("hi"), reasoning(), call(RESPONSES, "a")]
    box_ids = scratch.add_messages(asked, format=RESPONSES)
    assert scratch.state.messages(RESPONSES) == [user("hi")]
    scratch.add_messages([result(RESPONSES, "a")], format=RESPONSES)
    assert scratch.state.messages(RESPONSES) == [*asked, result(RESPONSES, "a")]
    scratch.retire_box(box_ids[-1])
    assert scratch.state.messages(RESPONSES) == [user("hi")]


@pytest.mark.parametrize("for_a_framework", [False, True])
def test_the_items_of_hidden_reasoning_lose_the_ids_that_point_to_it(scratch, for_a_framework):
    def ids():
        state = scratch.state
        sent = state.stored_messages(fitted=True) if for_a_framework else state.messages(RESPONSES)
        return [item["id"] for item in sent if "id" in item]

    items = CONVERSATIONS[RESPONSES]
    thought = scratch.add_messages(items[:4], format=RESPONSES)[2]
    scratch.dehydrate_boxes([thought])
    assert ids() == []
    later = [reasoning("rs_2"), {**items[3], "id": "msg_2"}]
    scratch.add_messages([*items[4:], *later], format=RESPONSES)
    assert ids() == ["rs_2", "msg_2"]
    scratch.rehydrate_box(thought)
    assert ids() == ["rs_1", "msg_1", "fc_1", "fc_2", "rs_2", "msg_2"]


IDS = st.sampled_from("abc")
STEPS = st.one_of(
    st.tuples(st.just("add"), st.sampled_from(FORMATS), st.sampled_from([call, result]), IDS),
    st.tuples(st.just("turn"), st.sampled_from(FORMATS), st.integers(0, 5), st.integers(1, 9)),
    st.tuples(st.sampled_from(["dehydrate", "rehydrate", "retire", "update"]), st.integers(0, 50)),
    st.sampled_from([("plain",), ("repair",), ("pop",)]),
)


@given(st.lists(STEPS, min_size=4, max_size=16))
def test_any_history_exports_as_its_replay_does_and_can_be_sent(steps):
    session = SessionHistory.in_memory().create_session(effective_context_tokens=10**6)
    state = session.state
    for step in steps:
        active = [box.id for box in state.active_boxes()]
        match step:
            case "add", format, half, call_id:
                session.add_messages([half(format, call_id)], format=format, strict=False)
            case "turn", format, start, count:
                messages = CONVERSATIONS[format][start : start + count]
                session.add_messages(messages, format=format, strict=False)
            case "dehydrate", n if active:
                session.dehydrate_boxes([active[n % len(active)]])
            case "update", n if active:
                session.update_box(active[n % len(active)], "New")
            case verb, n if active:
                getattr(session, f"{verb}_box")(active[n % len(active)])
            case ("plain",):
                session.create_box("Page", BoxOwner.CONTROLLER, "Text")
            case ("repair",):
                session.repair_unfinished_tools()
            case ("pop",):
                session.pop_messages()
        state.messages(CHAT)
    replay = state.at(state.next_id - 1)
    assert state.stored_messages() == replay.stored_messages()
    for format in FORMATS:
        assert json.dumps(state.messages(format)) == json.dumps(replay.messages(format))
        assert_sendable(state.messages(format), format)
