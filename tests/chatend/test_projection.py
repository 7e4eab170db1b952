"""The exact model input, its limits, and its previews."""

import pytest

from kcode_session_history import ConflictError, InvalidInputError, NotFoundError
from kcode_session_history.chatend import (
    BoxContent,
    BoxOwner,
    BoxRepresentation,
    Note,
    ProjectionItem,
    SessionKind,
    ToolSlotInput,
)
from tests.chatend.support import KENNEDY, NOW, SYSTEM, USER

EXAMPLE = """\
[box 1 | System prompt | hydrated]
You are terse.

[box updated]

[box 3 | User message | 2027-01-02T14:00:05Z | hydrated]
What is in this picture?
Object provided: pending:4

[box updated]

[box 2 | Fetched page | summarized | stale]
Tide tables for May.

[stale boxes: 2]
[current time: 2027-01-02T14:00:09Z]
[current context size: 91 | max context size: 140000]"""


def texts(state):
    return [item.text for item in state.projection().items]


def order(state):
    return [-item.box_id if item.marker else item.box_id for item in state.projection().items]


def test_the_model_input_is_the_items_and_the_footer_between_blank_lines(chat):
    chat.create_box("System prompt", SYSTEM, "You are terse.")
    page = chat.create_box("Fetched page", BoxOwner.CONTROLLER, "A long page")
    question = BoxContent("What is in this picture?", ["pending:4"])
    chat.create_box("User message", USER, question, recorded_at="2027-01-02T14:00:05Z")
    chat.stage_object(b"picture", media_type="image/png")
    chat.summarize_box(page, "Tide tables for May.")
    chat.update_box(page, "A newer page")
    projection = chat.state.projection()
    assert chat.state.render() == projection.render() == EXAMPLE
    assert projection.context_bytes == len(EXAMPLE)
    assert projection.items[-2:] == [
        ProjectionItem(5, page, True, False, 4, "[box updated]"),
        ProjectionItem(6, page, False, True, 16, EXAMPLE.split("\n\n")[-2]),
    ]


def test_an_empty_session_is_only_its_footer(chat):
    assert chat.state.render() == (
        f"[stale boxes: none]\n[current time: {NOW}]\n"
        "[current context size: 28 | max context size: 140000]"
    )


@pytest.mark.parametrize(
    ("content", "body"),
    [
        (BoxContent(""), ""),
        (BoxContent("a\n"), "\na"),
        (BoxContent("a\n\n"), "\na\n"),
        (BoxContent("", ["x", "y"]), "\nObject provided: x\nObject provided: y"),
        (BoxContent("abc\n", ["x"]), "\nabc\nObject provided: x"),
        (BoxContent("a", ["x"], {"never": "shown"}), "\na\nObject provided: x"),
    ],
)
def test_objects_start_lines_of_their_own_and_one_last_newline_is_dropped(chat, content, body):
    chat.create_box("Box", SYSTEM, content)
    assert texts(chat.state) == ["[box 1 | Box | hydrated]" + body]


def test_a_message_shows_when_it_was_created_whatever_happens_to_it(chat):
    box = chat.create_box("Reply", KENNEDY, "secret", recorded_at="noon")
    chat.dehydrate_boxes([box], recorded_at="later")
    hidden = "[box 1 | Reply | noon | dehydrated]\n[hidden; rehydrate box 1 to read it]"
    assert texts(chat.state) == ["[box updated]", hidden]


def test_a_retired_box_leaves_only_its_markers_and_is_not_stale(chat):
    for _ in range(10):
        chat.create_box("a", SYSTEM, "")
    chat.dehydrate_boxes([10, 9, 1])
    for box in 10, 9, 1:
        chat.update_box(box, "new")
    chat.retire_box(1)
    assert [box for box in order(chat.state) if abs(box) == 1] == [-1, -1, -1]
    assert chat.state.projection().footer.startswith("[stale boxes: 9, 10]\n")


def test_a_layout_gathers_its_boxes_where_the_first_of_them_stood(chat):
    def apply(first, names):
        slots = [ToolSlotInput(key, key, first if key == "a" else "") for key in "abc"]
        chat.apply_tool_slots("tool", slots, layout_slots=names)

    chat.create_box("a", BoxOwner.tool("tool", "a"), "")
    chat.create_box("user", USER, "")
    apply("", ["c", "a"])
    assert order(chat.state) == [4, 1, 2, 3]
    apply("changed", ["c", "a"])
    assert order(chat.state) == [-1, 2, 3, 4, 1]
    apply("changed", [])
    assert order(chat.state) == [-1, 2, 3, 4, 1]
    apply("changed", ["a", "b"])
    assert order(chat.state) == [-1, 2, 1, 3, 4]


@pytest.mark.parametrize(
    ("kind", "active"),
    [
        (SessionKind.CONVERSATION, 699),
        (SessionKind.SELF_TIME, 699),
        (SessionKind.other("history_ingress"), 699),
        (SessionKind.HISTORY_INGRESS, 999),
        (SessionKind.AUDIO_INGRESS, 999),
    ],
)
def test_the_limits_are_shares_of_the_context_rounded_down(memory, kind, active):
    state = memory.create_session(effective_context_tokens=999, kind=kind).state
    assert (state.live_context_limit, state.ingress_context_limit) == (699, 999)
    assert state.forced_ingress_context_limit == state.ingress_initial_context_limit == 749
    assert state.active_context_limit == state.status().context_limit_tokens == active


def test_no_write_is_refused_for_passing_a_limit(memory):
    chat = memory.create_session(effective_context_tokens=10)
    chat.create_box("a", USER, "x" * 1000)
    assert chat.state.status().current_context_tokens > chat.state.ingress_context_limit


def test_a_preview_adds_boxes_and_then_updates_in_ascending_order(chat):
    chat.create_box("old", SYSTEM, "one")
    before = chat.state.projection()
    preview = chat.state.projection_with_new_boxes(
        [("new", USER, "two")], updates={2: "three", 1: "four"}
    )
    assert [item.text for item in preview.items[2:]] == [
        "[box 1 | old | hydrated]\nfour",
        "[box 2 | new | preview | hydrated]\nthree",
    ]
    unchanged = chat.state.projection_with_new_boxes([("new", USER, "a")], updates={2: "a"})
    assert len(unchanged.items) == 2
    assert chat.state.projection() == before


def test_a_preview_is_refused_as_the_write_would_be(chat, refused):
    chat.retire_box(chat.create_box("a", SYSTEM, ""))
    preview = chat.state.projection_with_new_boxes
    with refused(InvalidInputError, "name must not be blank"):
        preview([("", USER, "")])
    for box in ("a", USER), "abc":
        with refused(InvalidInputError, "each of boxes must be (name, owner, content)"):
            preview([box])
    with refused(InvalidInputError, "boxes must be a list, not NoneType"):
        preview(None)
    with refused(InvalidInputError, "updates must be a mapping, not list"):
        preview([], updates=[])
    with refused(InvalidInputError, "a box ID must be an integer from 0 to 2**64-1"):
        preview([], updates={"1": ""})
    with refused(InvalidInputError, "recorded_at must be text, not int"):
        preview([], recorded_at=1)
    with refused(NotFoundError, "box 7 does not exist"):
        preview([], updates={7: ""})
    with refused(ConflictError, "cannot dehydrate box 1: it is retired"):
        chat.state.projection_with_box_representations({1: BoxRepresentation.DEHYDRATED})


def test_a_preview_of_a_tools_box_adds_no_slot(chat):
    chat.create_box("a", BoxOwner.tool("tool", "a"), "")
    chat.state.projection_with_new_boxes([("b", BoxOwner.tool("tool", "b"), "")])
    assert len(chat.state.tools["tool"].slots) == 1


def test_the_past_is_detached_and_shows_the_time_of_its_last_event(memory, refused, chat):
    chat.create_box("a", SYSTEM, "old", recorded_at="2020-01-01T01:00:00.9+01:00")
    chat.record(Note(label="a"), recorded_at="teatime")
    memory.stage_object(chat.id, b"", media_type="a/b")
    chat.update_box(1, "new")
    past = [chat.state.at(event_id) for event_id in range(5)]
    chat.retire_box(1)
    times = [state.projection().footer.splitlines()[1] for state in past]
    expected = [NOW, "2020-01-01T00:00:00Z", "teatime", "teatime", NOW]
    assert times == [f"[current time: {time}]" for time in expected]
    assert [order(state) for state in past] == [[], [1], [1], [1], [-1, 1]]
    with refused(NotFoundError, "event 6 does not exist"):
        chat.state.at(6)
    with refused(InvalidInputError, "event_id must be an integer from 0 to 2**64-1"):
        chat.state.at(-1)


def test_a_write_rebuilds_only_the_part_of_the_projection_that_it_touches(chat):
    for _ in range(100):
        chat.create_box("a", SYSTEM, "")
    before = chat.state.projection().items
    chat.update_box(1, "new")
    after = chat.state.projection().items
    assert (after[0].marker, after[50] is before[50]) == (True, True)
