"""A box's life: creation, updates, the three ways to be shown, and retirement."""

import pytest

from kcode_session_history import ConflictError, InvalidInputError, NotFoundError
from kcode_session_history.chatend import (
    BoxContent,
    BoxCreated,
    BoxDehydrated,
    BoxRehydrated,
    BoxRepresentation,
    BoxState,
    BoxSummarized,
    CanonicalRevision,
    Dehydrated,
    Event,
    Hydrated,
    Note,
    Summarized,
)
from tests.chatend.support import NOW, SYSTEM, USER, kinds_of

HYDRATED, DEHYDRATED = BoxRepresentation.HYDRATED, BoxRepresentation.DEHYDRATED
CHANGES = {
    "update": lambda chat, box: chat.update_box(box, "old"),
    "rename": lambda chat, box: chat.rename_box(box, "b"),
    "dehydrate": lambda chat, box: chat.dehydrate_boxes([box]),
    "summarize": lambda chat, box: chat.summarize_box(box, "gist"),
    "rehydrate": lambda chat, box: chat.rehydrate_box(box),
    "retire": lambda chat, box: chat.retire_box(box),
}


@pytest.fixture
def box(chat):
    return chat.create_box("a", USER, "old")


def test_a_box_takes_the_id_of_its_event(chat):
    chat.record(Note(label="first"))
    assert chat.create_box("a", USER, "text") == 2
    content = BoxContent("text")
    assert chat.state.event(2) == Event(
        2, NOW, BoxCreated(box_id=2, name="a", owner=USER, content=content)
    )
    revision = CanonicalRevision(2, content)
    assert chat.state.box_state(2) == BoxState(2, "a", USER, 2, revision, Hydrated(2), [2], True)
    assert chat.state.box_state(1) is None


def test_each_event_that_names_a_box_is_an_occurrence(chat, box):
    chat.update_box(box, "new")
    chat.record(Note(label="between"))
    for change in CHANGES.values():
        change(chat, box)
    state = chat.state.boxes[box]
    assert (state.occurrence_events, state.name) == ([1, 2, 4, 5, 6, 7, 8, 9], "b")
    assert not state.active
    assert list(chat.state.active_boxes()) == []


@pytest.mark.parametrize("trigger", CHANGES)
def test_a_retired_box_takes_nothing_more(chat, refused, box, trigger):
    chat.retire_box(box)
    with refused(ConflictError, f"cannot {trigger} box 1: it is retired"):
        CHANGES[trigger](chat, box)


@pytest.mark.parametrize("trigger", CHANGES)
def test_an_unknown_box_is_not_found(chat, refused, box, trigger):
    for unknown in 0, 2:
        with refused(NotFoundError, f"box {unknown} does not exist"):
            CHANGES[trigger](chat, unknown)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("", "be blank"), (" \t", "be blank")]
    + [(f"a{end}", "have a line break") for end in ("\n", "\rb", "\x0b", "\x85", "\u2028b")],
)
def test_a_name_is_one_line_that_is_not_blank(chat, refused, box, name, problem):
    with refused(InvalidInputError, f"name must not {problem}"):
        chat.create_box(name, USER, "")
    with refused(InvalidInputError, f"name must not {problem}"):
        chat.rename_box(box, name)


def test_a_summary_is_not_blank(chat, refused, box):
    with refused(InvalidInputError, "a summary must not be blank"):
        chat.summarize_box(box, " \n")


def test_an_update_keeps_a_hydrated_box_hydrated(chat, box):
    assert chat.update_box(box, "new") == 2
    state = chat.state.boxes[box]
    assert state.canonical == CanonicalRevision(2, BoxContent("new"))
    assert (state.representation, state.stale) == (Hydrated(2), False)


@pytest.mark.parametrize(
    ("trigger", "shown"), [("dehydrate", Dehydrated(1)), ("summarize", Summarized(1, "gist"))]
)
def test_an_update_leaves_a_compact_box_compact_and_stale(chat, box, trigger, shown):
    CHANGES[trigger](chat, box)
    assert not chat.state.boxes[box].stale
    chat.update_box(box, "new")
    assert (chat.state.boxes[box].representation, chat.state.boxes[box].stale) == (shown, True)
    assert chat.state.projection().stale_boxes == [box]
    CHANGES[trigger](chat, box)
    assert chat.state.boxes[box].representation.based_on == 3
    assert chat.state.projection().stale_boxes == []


def test_no_representation_destroys_the_content(chat, box):
    for trigger in "dehydrate", "summarize", "rehydrate":
        CHANGES[trigger](chat, box)
        assert chat.state.boxes[box].canonical == CanonicalRevision(1, BoxContent("old"))
    assert chat.state.boxes[box].representation == Hydrated(1)


def test_an_update_that_changes_nothing_writes_nothing(chat):
    box = chat.create_box("a", USER, BoxContent("t", ["o"], {"a": 1, "b": 2}))
    assert chat.update_box(box, BoxContent("t", ["o"], {"b": 2, "a": 1})) is None
    assert chat.update_box(box, BoxContent("t", ["o"], {"b": 2, "a": True})) == 2
    assert chat.update_box(box, BoxContent("t", [], {"b": 2, "a": True})) == 3
    assert chat.update_box(box, BoxContent("u", [], {"b": 2, "a": True})) == 4


@pytest.mark.parametrize("trigger", ["rename", "dehydrate", "summarize", "rehydrate"])
def test_the_other_methods_always_write(chat, box, trigger):
    CHANGES[trigger](chat, box)
    assert CHANGES[trigger](chat, box) in (3, [3])


def test_boxes_are_dehydrated_in_the_order_given_all_or_none(chat, refused, box):
    other = chat.create_box("b", SYSTEM, "")
    with refused(InvalidInputError, "box_ids lists a box twice"):
        chat.dehydrate_boxes([box, other, box])
    with refused(NotFoundError, "box 9 does not exist"):
        chat.dehydrate_boxes([box, 9])
    with refused(InvalidInputError, "box_ids must be a list, not int"):
        chat.dehydrate_boxes(box)
    with refused(InvalidInputError, "a box ID must be an integer from 0 to 2**64-1"):
        chat.dehydrate_boxes([True])
    assert chat.dehydrate_boxes([]) == []
    assert chat.dehydrate_boxes([other, box]) == [3, 4]
    assert chat.state.events[2:] == [
        Event(3, NOW, BoxDehydrated(box_id=other)),
        Event(4, NOW, BoxDehydrated(box_id=box)),
    ]


def test_representations_go_in_ascending_order_and_skip_what_is_already_so(chat):
    for _ in range(7):
        chat.create_box("a", SYSTEM, "")
    chat.dehydrate_boxes([1, 2])
    chat.summarize_box(3, "gist")
    chat.summarize_box(4, "gist")
    gist, other = BoxRepresentation.summarized("gist"), BoxRepresentation.summarized("other")
    desired = {7: DEHYDRATED, 6: gist, 5: HYDRATED, 4: other, 3: gist, 2: HYDRATED, 1: DEHYDRATED}
    assert kinds_of(chat, chat.apply_box_representations(desired)) == [
        BoxRehydrated(box_id=2),
        BoxSummarized(box_id=4, text="other"),
        BoxSummarized(box_id=6, text="gist"),
        BoxDehydrated(box_id=7),
    ]
    assert chat.apply_box_representations(desired) == []


def test_representations_are_applied_all_or_none(chat, refused, box):
    retired = chat.create_box("b", SYSTEM, "")
    chat.retire_box(retired)
    with refused(ConflictError, "cannot rehydrate box 2: it is retired"):
        chat.apply_box_representations({box: DEHYDRATED, retired: HYDRATED})
    with refused(InvalidInputError, "desired must be a mapping, not list"):
        chat.apply_box_representations([box])
    with refused(InvalidInputError, "a box ID must be an integer from 0 to 2**64-1"):
        chat.apply_box_representations({"1": DEHYDRATED})


def test_a_loop_over_the_boxes_may_write(chat, box):
    for each in chat.state.boxes:
        chat.create_box("copy", SYSTEM, str(each))
    assert len(chat.state.boxes) == len(chat.state.events) == 2
    assert (2 in chat.state.boxes, 3 in chat.state.boxes) == (True, False)


def test_the_views_compare_and_print_like_what_they_show(chat, box):
    state = chat.state
    assert state.events == [state.event(1)] == list(state.events)
    assert state.events != []
    assert state.events != 1
    assert repr(state.events) == repr([state.event(1)])
    assert repr(state.boxes) == repr({1: state.box_state(1)})
    assert repr(state) == f"<Chatend {chat.id} with 1 events>"
    assert state.event(0) is state.event(2) is None
