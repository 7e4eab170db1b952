import json
import math
import threading

import pytest

from kcode_session_history import (
    CapacityExceededError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
)
from kcode_session_history.chatend import BoxContent, BoxOwner, CapacityError, estimate_tokens
from tests.messages.samples import FORMATS, IMAGE, SYSTEM, assistant, call, reasoning, result, user

CHAT, RESPONSES, ANTHROPIC = FORMATS
each_measure = pytest.mark.parametrize("format", [None, *FORMATS])


def words(tokens):
    return "word" * tokens


def pages(session, *sizes):
    return [session.create_box("Page", BoxOwner.CONTROLLER, words(size)) for size in sizes]


def seen_pages(session, *sizes):
    """Return pages that a reply follows. One that the model has yet to see is cut, not hidden."""
    box_ids = pages(session, *sizes)
    session.create_box("Reply", BoxOwner.AGENT, "Read.")
    return box_ids


def sent_tokens(session, format):
    if format is None:
        return estimate_tokens(session.state.render())
    messages = session.state.messages(format)
    return estimate_tokens(json.dumps(messages, separators=(",", ":"), ensure_ascii=False))


@each_measure
def test_a_context_that_fits_is_left_alone(session, format):
    pages(session, 1000)
    fit = session.fit(format=format)
    assert (fit.changed, fit.limit, session.state.next_id) == (False, 140_000, 2)
    assert fit.tokens_before == fit.tokens_after == sent_tokens(session, format)


@each_measure
def test_the_oldest_go_first_and_the_result_says_what_was_done(open_history, session, format):
    oldest, older, *_ = pages(session, 500, 2000, 600, 600, 600)
    before = sent_tokens(session, format)
    fit = session.fit(3000, format=format)
    assert (fit.dehydrated, fit.summarized, fit.compacted) == ((oldest, older), (), ())
    reopened = open_history().open_session(session.id)
    assert (fit.tokens_before, fit.tokens_after) == (before, sent_tokens(reopened, format))


@each_measure
def test_a_fit_leaves_room_so_that_the_next_turns_change_nothing(scratch, format):
    pages(scratch, *[200] * 60)
    assert 6700 < scratch.fit(10_000, format=format).tokens_after <= 7050
    for _ in range(8):
        scratch.add_messages([user(words(200))], format=CHAT)
        assert not scratch.fit(10_000, format=format).changed


@each_measure
def test_system_and_pinned_boxes_are_spared(scratch, format):
    scratch.create_box("Prompt", BoxOwner.SYSTEM, words(900))
    marked = BoxContent(text=words(900), metadata={"pinned": True})
    scratch.create_box("Page", BoxOwner.CONTROLLER, marked)
    scratch.add_messages([{**SYSTEM, "content": words(900)}], format=CHAT)
    _, added, _ = scratch.add_messages(
        [user("Go."), user(words(900)), user("On.")], format=CHAT, pinned=True
    )
    noted, free = pages(scratch, 900, 500)
    scratch.add_messages([assistant("Read.")], format=CHAT)
    scratch.pin_box(noted)
    scratch.update_box(added, words(901))
    fit = scratch.fit(4950, format=format)
    assert (fit.dehydrated, fit.summarized, fit.compacted) == ((free,), (), ())
    scratch.pin_box(added, False)
    assert added in scratch.fit(4000, format=format).compacted


def test_only_an_active_box_can_be_pinned(scratch):
    scratch.retire_box(*pages(scratch, 1))
    with pytest.raises(ConflictError):
        scratch.pin_box(1)
    with pytest.raises(NotFoundError):
        scratch.pin_box(9)


@each_measure
def test_the_users_messages_and_the_newest_reply_outlast_the_newest_result(scratch, format):
    messages = [user(words(300)), assistant(words(1500)), user(words(1000)), call(CHAT, "a")]
    box_ids = scratch.add_messages([*messages, result(CHAT, "a", words(2000))], format=CHAT)
    _, older_reply, _, _, answer = box_ids
    fits = [scratch.fit(limit, format=format) for limit in (4000, 2500)]
    taken = [(fit.compacted, fit.summarized, fit.dehydrated) for fit in fits]
    assert taken == [((older_reply,), (), ()), ((), (answer,), ())]
    with pytest.raises(CapacityExceededError):
        scratch.fit(1300, format=format)


@each_measure
def test_if_nothing_fits_only_a_capacity_error_is_written(session, format):
    session.create_box("Prompt", BoxOwner.SYSTEM, words(1000))
    pages(session, 5000)
    boxes = dict(session.state.boxes)
    with pytest.raises(CapacityExceededError, match="the limit is 900"):
        session.fit(900, format=format, summarize=lambda _: pytest.fail("a summary was wasted"))
    (error,) = (event.kind for event in session.state.events[2:])
    assert isinstance(error, CapacityError)
    assert dict(session.state.boxes) == boxes
    assert session.fit(error.projected_tokens, format=format).changed


@each_measure
def test_the_summarizer_is_asked_once_for_each_box_that_must_go(scratch, format):
    small, useful, refused, verbose, _ = seen_pages(scratch, 200, 4000, 3000, 2000, 500)
    answers = {useful: "In brief", refused: None, verbose: words(2001)}
    fit = scratch.fit(1500, format=format, summarize=lambda box: answers.pop(box.id))
    assert (fit.summarized, fit.dehydrated, answers) == ((useful,), (small, refused, verbose), {})
    assert scratch.state.boxes[useful].representation.text == "In brief"
    assert fit.tokens_after == sent_tokens(scratch, format)


@each_measure
def test_summaries_give_way_when_they_do_not_fit_either(scratch, format):
    older, newer = seen_pages(scratch, 2000, 2000)
    fit = scratch.fit(1000, format=format, summarize=lambda _: words(300))
    assert (fit.summarized, fit.dehydrated) == ((newer,), (older,))
    assert scratch.fit(280, format=format, summarize=pytest.fail).dehydrated == (newer,)


@pytest.mark.parametrize(
    ("summarize", "error"),
    [
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: 7, InvalidInputError),
        ("", InvalidInputError),
    ],
)
def test_a_summarizer_that_fails_changes_nothing(scratch, summarize, error):
    seen_pages(scratch, 1000)
    with pytest.raises(error):
        scratch.fit(500, summarize=summarize)
    assert scratch.state.next_id == 3


def test_other_threads_go_on_during_a_summary_and_it_is_not_used_for_newer_text(scratch):
    (page,) = seen_pages(scratch, 1000)

    def summarize(box):
        writer = threading.Thread(target=scratch.update_box, args=(box.id, words(2000)))
        writer.start()
        writer.join(10)
        assert not writer.is_alive()
        return "Of the old text"

    assert scratch.fit(500, summarize=summarize).dehydrated == (page,)


def test_a_handle_that_was_passed_pays_for_no_summary(open_history, session):
    seen_pages(session, 1000)
    pages(open_history().open_session(session.id), 1)
    with pytest.raises(ConflictError):
        session.fit(500, summarize=pytest.fail)


@pytest.mark.parametrize("format", FORMATS)
def test_tool_arguments_count_and_all_can_be_undone(scratch, format):
    messages = [call(format, "a", arguments=json.dumps({"file": words(5000)})), result(format, "a")]
    messages.append(assistant("Written."))
    scratch.add_messages(messages, format=format)
    fit = scratch.fit(200, format=format)
    assert fit.tokens_before > 5000
    assert fit.tokens_after == sent_tokens(scratch, format)
    scratch.undo_compaction()
    assert scratch.state.messages(format) == messages


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_costs_what_is_stated_whatever_its_bytes(scratch, format):
    image = {"type": "image_url", "image_url": {"url": IMAGE + "AAAA" * 100_000}}
    scratch.add_messages([user("See."), user([image, image]), user("Well?")], format=CHAT)
    assert 3200 < scratch.fit(format=format).tokens_before < 3300
    assert 200 < scratch.fit(format=format, image_tokens=100).tokens_before < 300
    assert scratch.fit(1000, format=format, summarize=pytest.fail).tokens_after < 100


@pytest.mark.parametrize("large", ["operation", "output"])
def test_a_patch_and_its_output_go_together(scratch, large):
    patch = {"type": "apply_patch_call", "call_id": "a", "operation": ""}
    done = {"type": "apply_patch_call_output", "call_id": "a", "output": "", "status": "completed"}
    items = [item | {large: words(1000)} if large in item else item for item in (patch, done)]
    scratch.add_messages([*items, assistant("Patched.")], format=RESPONSES)
    scratch.fit(500, format=RESPONSES)
    sent = scratch.state.stored_messages(fitted=True)
    halves = [patch["type"], done["type"]] if large == "output" else []
    assert [item["type"] for item in sent if "type" in item] == halves
    assert sent == scratch.state.messages(RESPONSES)


def test_a_built_in_call_and_its_screenshot_go_together(scratch):
    click = {"type": "computer_call", "id": "cu_1", "call_id": "a", "action": {"type": "wait"}}
    shot = {"type": "computer_screenshot", "image_url": IMAGE}
    seen = {"type": "computer_call_output", "call_id": "a", "output": shot}
    rest = [assistant("Ok"), user("On")]
    box_id = scratch.add_messages([reasoning(), click, seen, *rest], format=RESPONSES)[2]
    assert scratch.fit(500, format=RESPONSES).dehydrated == (box_id,)
    sent = [user(f"[hidden to save room: box {box_id}]"), *rest]
    assert scratch.state.stored_messages(fitted=True) == scratch.state.messages(RESPONSES) == sent


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_no_more_is_sent_than_a_fit_says(scratch, source, target):
    exchange = [
        assistant("One"),
        assistant("Two"),
        user("Weather? " * 40),
        call(source, "weather:0", arguments=json.dumps({"city": "Oslo" * 40})),
        result(source, "weather:0", "Sleet, 2 °C. " * 40),
    ]
    scratch.add_messages([*exchange * 8, user("Thanks")], format=source)
    for limit in (10_000, 2000, 1500):
        fit = scratch.fit(limit, format=target)
        sent = json.dumps(scratch.state.messages(target), ensure_ascii=False, separators=(",", ":"))
        tokens = math.ceil(len(sent.encode()) / 4)
        assert tokens == fit.tokens_after <= limit
