import copy
import json
import re
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history import (
    CapacityExceededError,
    ConflictError,
    InvalidInputError,
    SessionHistory,
)
from kcode_session_history.chatend import BoxContent, BoxOwner
from tests.messages.samples import (
    CONVERSATIONS,
    FORMATS,
    PIXELS,
    SLEET,
    assert_sendable,
    assistant,
    call,
    result,
    user,
    without_thinking,
)

each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
def test_a_message_comes_back_identical_after_reopening(open_history, session, format):
    session.add_messages(CONVERSATIONS[format], format=format)
    state = open_history().open_session(session.id).state
    assert json.dumps(state.messages(format)) == json.dumps(CONVERSATIONS[format])
    assert json.dumps(state.stored_messages()) == json.dumps(CONVERSATIONS[format])


@each_format
def test_unknown_types_and_keys_come_back_identical(scratch, format):
    messages = [
        {**user([{"type": "hologram", "depth": [1, 1.0, True, 2**70]}]), "x-trace": None},
        {"type": "future_call", "call_id": "a"} if format == "openai-responses" else user(""),
    ]
    scratch.add_messages(messages, format=format)
    assert json.dumps(scratch.state.stored_messages()) == json.dumps(messages)
    # Anthropic refuses an empty message, and any key beside the role and the content.
    sent = [user(messages[0]["content"])] if format == "anthropic" else messages
    assert json.dumps(scratch.state.messages(format)) == json.dumps(sent)


@each_format
def test_text_is_stored_once_and_images_are_not_rendered(history, session, format):
    session.add_messages(CONVERSATIONS[format], format=format)
    log = "".join(event["text"] for event in history.stored_events(session.id))
    assert [log.count(text) for text in ("warmer", "Roma", SLEET, PIXELS)] == [1, 1, 1, 1]
    text = session.state.render()
    assert "Where is it warmer?\n[image]" in text
    assert '[call weather] {"city":"Oslo"}' in text
    assert SLEET in text
    assert PIXELS[:22] not in text


def test_roles_become_owners(scratch):
    box_ids = scratch.add_messages(CONVERSATIONS["anthropic"], format="anthropic")
    owners = [scratch.state.boxes[box_id].owner.kind for box_id in box_ids]
    assert owners == ["system", "user", "kennedy", "tool", "kennedy"]


@each_format
def test_no_change_to_what_went_in_or_came_out_reaches_the_state(scratch, format):
    def wreck(value):
        for inner in list(value.values() if isinstance(value, dict) else value):
            if isinstance(inner, dict | list):
                wreck(inner)
        assert type(value) in (dict, list)
        value.clear()

    messages = copy.deepcopy(CONVERSATIONS[format])
    scratch.add_messages(messages, format=format)
    state = scratch.state
    for value in (messages, state.stored_messages(), *map(state.messages, FORMATS)):
        wreck(value)
    assert state.messages(format) == state.stored_messages() == CONVERSATIONS[format]


def test_the_sdks_own_objects_are_taken(scratch):
    from anthropic.types import Message
    from openai.types.chat import ChatCompletionMessage

    reply = Message.model_validate(
        {
            **call("anthropic", "a"),
            "id": "msg_1",
            "model": "m",
            "type": "message",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }
    )
    answer = result("anthropic", "a")
    scratch.add_messages([reply, answer, assistant(reply.content), answer], format="anthropic")
    scratch.add_messages([ChatCompletionMessage(**call("openai-chat", "b"))], format="openai-chat")
    expected = [call("anthropic", "a"), answer] * 2 + [call("openai-chat", "b")]
    assert scratch.state.stored_messages() == expected


@pytest.mark.parametrize(
    ("format", "bad", "cause"),
    [
        ("openai-chat", "hello", "must be an object"),
        ("openai-chat", {"content": "hi"}, "role must be"),
        ("openai-chat", {"role": ["user"], "content": "hi"}, "role must be"),
        ("openai-chat", {"role": "user"}, "no content"),
        ("openai-chat", user(7), "content must be"),
        ("openai-chat", user(["hi"]), "content must be"),
        ("openai-chat", {"role": "tool", "content": "hi"}, "tool_call_id"),
        ("openai-chat", {"role": "assistant", "tool_calls": [{}]}, "tool_calls"),
        ("openai-chat", call("anthropic", "a"), "belongs to the format anthropic"),
        ("openai-chat", call("openai-responses", "a"), "belongs to the format openai-responses"),
        ("anthropic", call("openai-chat", "a"), "belongs to the format openai-chat"),
        ("anthropic", assistant([{"type": "tool_use", "id": "a"}]), "tool_use needs"),
        ("anthropic", user([{"type": "tool_result"}]), "tool_use_id"),
        ("openai-responses", {}, "role must be"),
        ("openai-responses", {"type": "function_call", "name": "f"}, "call_id"),
        ("openai-responses", user("half \ud83d"), "surrogate"),
        ("openai-responses", {**user("hi"), "score": float("nan")}, "score"),
    ],
)
def test_a_bad_message_is_named_and_none_of_its_batch_is_written(scratch, format, bad, cause):
    with pytest.raises(InvalidInputError, match=rf"messages\[1\].*{cause}"):
        scratch.add_messages([user("fine"), bad], format=format)
    assert scratch.state.next_id == 1


@pytest.mark.parametrize(
    "slip",
    [
        lambda session: session.add_messages(user("hi"), format="anthropic"),
        lambda session: session.add_messages([], format="openai"),
        lambda session: session.state.messages(["anthropic"]),
        lambda session: session.state.stored_messages(-1),
        lambda session: session.pop_messages(True),
    ],
)
def test_a_bad_argument_is_refused(scratch, slip):
    with pytest.raises(InvalidInputError):
        slip(scratch)


@each_format
def test_seal_sees_a_call_until_its_result_is_added(scratch, format):
    scratch.add_messages([call(format, "a")], format=format)
    assert [(c.tool_name, c.invocation_id) for c in scratch.state.unfinished_tools()] == [
        ("weather", "a")
    ]
    with pytest.raises(ConflictError, match="unfinished"):
        scratch.seal()
    with pytest.raises(ConflictError, match="already open"):
        scratch.add_messages([call(format, "a")], format=format)
    scratch.add_messages([result(format, "a")], format=format)
    scratch.seal()


def test_a_lenient_add_writes_tool_events_only_where_they_match(scratch):
    format = "openai-responses"
    items = [result(format, "a"), call(format, "a"), call(format, "a"), *[result(format, "a")] * 2]
    scratch.add_messages(items, format=format, strict=False)
    types = [event.kind.type for event in scratch.state.events]
    assert [kind for kind in types if kind != "box_created"] == ["tool_invoked", "tool_completed"]
    assert scratch.state.stored_messages() == items
    assert scratch.state.messages(format) == items[2:4]


MESSAGES = [message for messages in CONVERSATIONS.values() for message in messages]
WORDS = st.sampled_from(sorted(set(re.findall(r'"([a-z_]+)"', json.dumps(MESSAGES)))))
JUNK = st.recursive(
    WORDS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=6,
)


@st.composite
def mangled(draw):
    """A real message with junk in one place, which may be the whole."""

    def mangle(value):
        if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 5)):
            return draw(JUNK)
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = mangle(value[key])
        return value

    return mangle(copy.deepcopy(draw(st.sampled_from(MESSAGES))))


@given(st.lists(mangled(), min_size=1, max_size=6), st.sampled_from([*FORMATS, "other"]))
def test_a_lenient_add_keeps_any_json_and_nothing_breaks_on_it(items, format):
    session = SessionHistory.in_memory().create_session(effective_context_tokens=10**6)
    box_ids = session.add_messages(items, format=format, strict=False)

    def fit(limit, target):
        with suppress(CapacityExceededError):
            assert session.fit(limit, format=target, compact=str).tokens_after <= limit

    for change in (
        lambda: session.dehydrate_boxes(box_ids),
        lambda: [session.rehydrate_box(box_id) for box_id in box_ids],
        lambda: [fit(limit, target) for limit in (2000, 300, 60) for target in (None, *FORMATS)],
    ):
        change()
        for target in FORMATS:
            json.dumps(session.state.request(target))
    assert json.dumps(session.state.stored_messages()) == json.dumps(items)


def test_stored_messages_follow_every_change_to_an_early_box(history, session):
    first, second, third = session.add_messages(map(user, "abc"), format="anthropic")
    session.create_box("Page", BoxOwner.CONTROLLER, "not a message")
    assert session.state.stored_messages() == [user("a"), user("b"), user("c")]
    session.close()
    session = history.open_session(session.id)
    session.summarize_box(first, "short")
    session.retire_box(second)
    assert session.state.stored_messages() == [user("a"), user("c")]
    assert session.state.stored_messages(fitted=True) == [user("short"), user("c")]
    session.update_box(first, "new")
    session.rehydrate_box(first)
    assert session.state.stored_messages() == [user("new"), user("c")]
    assert session.state.stored_message_ids() == [first, third]
    assert [session.state.stored_messages(n) for n in (0, 1)] == [[], [user("c")]]
    assert session.state.at(third).stored_messages() == [user("a"), user("b"), user("c")]


def test_popping_retires_the_newest_messages_and_no_plain_box(scratch):
    scratch.add_messages(map(user, "abc"), format="anthropic")
    scratch.create_box("Note", BoxOwner.USER, "plain")
    assert scratch.pop_messages() == [user("c")]
    assert scratch.pop_messages(None) == [user("a"), user("b")]
    next_id = scratch.state.next_id
    assert scratch.pop_messages() == []
    assert (scratch.state.next_id, scratch.state.messages("anthropic")) == (
        next_id,
        [user("plain")],
    )


@each_format
def test_popping_a_result_opens_its_call_and_popping_the_call_closes_it(scratch, format):
    scratch.add_messages([call(format, "a"), result(format, "a")], format=format)
    scratch.pop_messages()
    scratch.add_messages([result(format, "a", "Snow")], format=format)
    assert scratch.state.messages(format) == [call(format, "a"), result(format, "a", "Snow")]
    scratch.pop_messages()
    assert len(scratch.state.unfinished_tools()) == 1
    scratch.pop_messages()
    assert scratch.state.unfinished_tools() == []


@each_format
@pytest.mark.parametrize("keep_metadata", [False, True])
def test_an_edit_of_a_boxs_text_reaches_the_same_place_in_its_message(
    scratch, format, keep_metadata
):
    def edit(text):
        return text.replace("Roma", "Napoli").replace("Sun", "Fog").replace("warmer", "wetter")

    for box_id in scratch.add_messages(CONVERSATIONS[format], format=format):
        content = scratch.state.boxes[box_id].canonical.content
        text = edit(content.text)
        scratch.update_box(box_id, replace(content, text=text) if keep_metadata else text)
    assert json.dumps(scratch.state.stored_messages()) == edit(json.dumps(CONVERSATIONS[format]))
    sent = without_thinking(CONVERSATIONS[format])
    assert json.dumps(scratch.state.messages(format)) == edit(json.dumps(sent))


@each_format
def test_wholly_new_text_replaces_all_that_a_message_said_and_keeps_its_calls(scratch, format):
    for box_id in scratch.add_messages(CONVERSATIONS[format], format=format):
        scratch.update_box(box_id, "Redacted")
    messages = scratch.state.messages(format)
    assert_sendable(messages, format)
    assert [m.get("role") for m in messages if "Redacted" in str(m)] == [
        m.get("role", "assistant" if m.get("type") == "reasoning" else None)
        for m in CONVERSATIONS[format]
    ]
    assert not any(word in str(messages) for word in ("Oslo", "Sleet", "Sun", PIXELS))


@pytest.mark.parametrize(
    "record",
    [7, "", "7", "[7,{}]", '["anthropic"]', '["anthropic",NaN]', '["anthropic",{},[0,1,"x"]]'],
)
def test_metadata_that_only_looks_like_a_message_makes_a_plain_box(scratch, record):
    scratch.create_box(
        "B", BoxOwner.USER, BoxContent(text="hi", metadata={"providerMessage": record})
    )
    assert scratch.state.messages("anthropic") == [user("hi")]
