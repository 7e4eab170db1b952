"""What `fit` keeps and frees when a real agent's messages are not in their plainest shape."""

import json

import pytest

from kcode_session_history import InvalidInputError, SessionHistory
from kcode_session_history.chatend import BoxOwner
from kcode_session_history.testing import check_request
from tests.context.support import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    RESPONSES,
    base64_of,
    call,
    image,
    result,
    said,
    user,
)

ORDER = {"type": "text", "text": "Never touch production."}


def begin(tokens, *messages, format=ANTHROPIC):
    session = SessionHistory.in_memory().create_session(effective_context_tokens=tokens)
    session.add_messages([user("The task."), *messages], format=format)
    return session


def pdf(size):
    source = {"type": "base64", "media_type": "application/pdf", "data": base64_of(1, size)}
    return {"type": "document", "source": source}


def requests(session, format, turns=60):
    """Go on calling tools, and yield each fitted request's messages."""
    for turn in range(turns):
        exchange = [call(format, f"c{turn}"), result(format, f"c{turn}", "output " * 120)]
        session.add_messages(exchange, format=format)
        session.fit(format=format)
        assert check_request(session.state.request(format), format) == []
        yield session.state.messages(format)


@pytest.mark.parametrize("format", [ANTHROPIC, None])
def test_a_pdf_that_the_provider_counted_high_does_not_fill_the_window_for_ever(format):
    session = begin(200_000, call(ANTHROPIC, "a"), result(ANTHROPIC, "a", [pdf(300_000)]))
    session.add_messages([said("I have read it.")], format=ANTHROPIC)
    session.record_usage({"input_tokens": 150_000, "output_tokens": 5})
    session.add_messages([user("Next.")], format=ANTHROPIC)

    fit = session.fit(format=format)

    assert fit.tokens_after <= fit.limit
    if format:
        assert fit.tokens_before > 150_000
        assert "document" not in json.dumps(session.state.messages(format))


@pytest.mark.parametrize("format", [ANTHROPIC, None])
def test_dense_text_frees_what_it_was_counted_at(format):
    session = begin(200_000, call(ANTHROPIC, "a"), result(ANTHROPIC, "a", "x" * 160_000))
    session.add_messages([said("I have read it.")], format=ANTHROPIC)
    session.record_usage({"input_tokens": 190_000, "output_tokens": 5})

    fit = session.fit(format=format)

    assert fit.tokens_before > 189_000 > fit.limit >= fit.tokens_after


@pytest.mark.parametrize("size", [600, 60_000])
def test_the_users_words_beside_a_result_stay_their_own(size):
    steering = result(ANTHROPIC, "a", "x" * size)
    steering["content"].append(ORDER)
    session = begin(4000, call(ANTHROPIC, "a"), steering)
    session.fit(format=ANTHROPIC)

    for messages in requests(session, ANTHROPIC):
        assert any(ORDER in it["content"] for it in messages if isinstance(it["content"], list))
    assert "xxx" not in json.dumps(messages)


@pytest.mark.parametrize("caption", [[], [{"type": "text", "text": "The screenshot:"}]])
def test_a_tools_picture_in_chat_does_not_displace_the_users_newest_message(caption):
    picture = user([*caption, image(CHAT, base64_of(1, 100))])
    shot = [call(CHAT, "a"), result(CHAT, "a", "It follows."), picture]
    session = begin(8000, said("Yes."), user([ORDER]), *shot, format=CHAT)

    assert all(user([ORDER]) in messages for messages in requests(session, CHAT))


def test_a_tools_pictures_that_cannot_fit_are_hidden():
    pictures = user([image(CHAT, base64_of(seed, 100)) for seed in range(5)])
    session = begin(8000, call(CHAT, "a"), result(CHAT, "a", "They follow."), pictures, format=CHAT)

    assert session.fit(format=CHAT).changed


def fetched(document):
    page = {"type": "web_fetch_result", "url": "https://example.com", "content": document}
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}}
    return said([use, {"type": "web_fetch_tool_result", "tool_use_id": use["id"], "content": page}])


PAGES = {"type": "content", "content": [image(ANTHROPIC, base64_of(1, 600_000))]}


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (ANTHROPIC, fetched(pdf(600_000))),
        (ANTHROPIC, user([{"type": "document", "source": PAGES}])),
        (CHAT, said("Here.") | {"images": [image(CHAT, base64_of(1, 600_000))]}),
    ],
    ids=["fetched", "pages", "generated"],
)
def test_nested_media_is_an_object_and_counts_as_media(format, message):
    session = begin(200_000, message, format=format)

    assert session.fit(format=format).tokens_after < 2000
    assert [it.payload_len for it in session.objects.values()] == [600_000]
    assert session.state.messages(format)[-1] == message


def cut_off(format):
    whole, half = call(format, "whole"), call(format, "half")
    if format == ANTHROPIC:
        reply = said(whole["content"] + half["content"])
        return reply | {"type": "message", "stop_reason": "max_tokens"}
    if format == CHAT:
        reply = whole | {"tool_calls": whole["tool_calls"] + half["tool_calls"]}
        return {"choices": [{"finish_reason": "length", "message": reply}]}
    return {"status": "incomplete", "output": [whole, half | {"status": "incomplete"}]}


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_that_the_token_limit_cut_off_is_not_opened(format):
    session = begin(4000, format=format)
    session.add_messages(cut_off(format), format=format)

    assert [it.id for it in session.state.tool_calls()] == ["whole"]


def test_a_streamed_reply_asks_for_approval_in_the_same_write():
    session = begin(4000, format=RESPONSES)
    with session.streaming_reply(format=RESPONSES) as draft:
        calls = [call(RESPONSES, "a", "read"), call(RESPONSES, "b", "deploy")]
        draft.finish(calls, needs_approval={"deploy"})
    session.repair_unfinished_tools()

    assert [(it.id, it.status) for it in session.state.tool_calls()] == [("b", "awaiting_approval")]


def test_an_approval_does_not_cover_arguments_that_were_edited_afterwards():
    session = begin(4000, call(ANTHROPIC, "a", "deploy", target="staging"))
    session.request_approval("a")
    session.approve("a")
    session.update_box(2, '[call deploy] {"target":"production"}')

    assert [it.status for it in session.state.tool_calls()] == ["awaiting_approval"]


def test_a_denial_is_refused_a_reason_that_could_never_fit():
    session = begin(4000, call(ANTHROPIC, "a"))
    session.request_approval("a")

    with pytest.raises(InvalidInputError, match="2,000 characters"):
        session.deny("a", "no " * 1000)


def test_a_recalled_snippet_has_the_match_after_letters_that_fold_into_two():
    session = begin(32_000)
    session.create_box("Page", BoxOwner.CONTROLLER, "Straße " * 200 + "NEEDLE" + " x" * 3000)

    assert "NEEDLE" in session.state.recall({"query": "needle"})


def test_a_response_in_another_format_is_named_as_such():
    with pytest.raises(InvalidInputError, match="whole response in the format 'anthropic'"):
        begin(4000).add_messages(cut_off(CHAT), format=ANTHROPIC)
