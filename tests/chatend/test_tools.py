"""Tool slots, layouts, and the tracking and repair of tool calls."""

import pytest

from kcode_session_history import ConflictError, InvalidInputError, NotFoundError
from kcode_session_history.chatend import (
    BoxContent,
    BoxCreated,
    BoxOwner,
    BoxRenamed,
    BoxRetired,
    CanonicalUpdated,
    Event,
    ToolCompleted,
    ToolInvoked,
    ToolLayoutChanged,
    ToolSlot,
    ToolSlotInput,
    ToolState,
)
from tests.chatend.support import USER, kinds_of


def slot(key, content="text", name="Slot", retired=False):
    return ToolSlotInput(key, name, content, retired)


def layout(*box_ids, tool="editor"):
    return ToolLayoutChanged(tool_instance=tool, box_ids=box_ids)


def call(name, call_id=None, instance="web"):
    return ToolInvoked(tool_instance=instance, tool_name=name, invocation_id=call_id)


def result(name, call_id=None, instance="web", outcome=None):
    return ToolCompleted(
        tool_instance=instance, tool_name=name, invocation_id=call_id, outcome=outcome
    )


def test_a_tools_box_is_a_slot_and_retires_with_it(chat):
    chat.create_box("a", BoxOwner.tool("editor", "left"), "")
    chat.create_box("b", BoxOwner.tool("editor", ""), "")
    chat.retire_box(1)
    slots = [ToolSlot("left", 1, retired=True), ToolSlot("", 2, retired=False)]
    assert chat.state.tools == {"editor": ToolState(slots)}


def test_slots_write_only_what_differs_slot_by_slot_and_then_the_layout(chat):
    chat.apply_tool_slots("editor", map(slot, "abcd"))
    slots = [slot("a", retired=True), slot("b", "new", "Renamed"), slot("c"), slot("d", "new")]
    slots.append(slot("e"))
    assert kinds_of(chat, chat.apply_tool_slots("editor", slots, layout_slots=["e", "b"])) == [
        BoxRetired(box_id=1),
        BoxRenamed(box_id=2, name="Renamed"),
        CanonicalUpdated(box_id=2, content="new"),
        CanonicalUpdated(box_id=4, content="new"),
        BoxCreated(box_id=9, name="Slot", owner=BoxOwner.tool("editor", "e"), content="text"),
        layout(9, 2),
    ]
    assert chat.state.tool_layouts == {"editor": [9, 2]}
    assert chat.apply_tool_slots("editor", slots, layout_slots=["e", "b"]) == []
    assert chat.apply_tool_slots("editor", slots) == []


def test_a_slot_compares_its_content_as_json(chat):
    chat.apply_tool_slots("editor", [slot("a", BoxContent(metadata=1))])
    assert chat.apply_tool_slots("editor", [slot("a", BoxContent(metadata=True))]) == [2]


def test_a_first_empty_layout_counts(chat):
    assert kinds_of(chat, chat.apply_tool_slots("editor", [], layout_slots=[])) == [layout()]
    assert chat.apply_tool_slots("editor", [], layout_slots=[]) == []


IN_ORDER = "slots must start with every known slot of 'editor', in order"
A, B = slot("a", "new"), slot("b", retired=True)


@pytest.mark.parametrize(
    ("slots", "names", "error", "message"),
    [
        ([B, A], None, InvalidInputError, IN_ORDER),
        ([A], None, InvalidInputError, IN_ORDER),
        ([A, B, slot("a")], None, InvalidInputError, "slots names a slot twice"),
        ([A, slot("b")], None, ConflictError, "slot 'b' is retired, and stays so"),
        (
            [A, B, slot("c", retired=True)],
            None,
            InvalidInputError,
            "the new slot 'c' cannot be retired",
        ),
        ([A, B], ["z"], InvalidInputError, "layout_slots names 'z', which is not a slot"),
        ([A, B], [1], InvalidInputError, "layout_slots must be text, not int"),
        ([A, B], "a", InvalidInputError, "layout_slots must be a list, not str"),
        ("ab", None, InvalidInputError, "slots must be a list, not str"),
        ([A, B], ["a", "a"], InvalidInputError, "box_ids lists a box twice"),
        ([A, B], ["b"], ConflictError, "cannot lay out box 2: it is retired"),
        ([slot("a", retired=True), B], ["a"], ConflictError, "cannot lay out box 1: it is retired"),
    ],
)
def test_a_bad_list_of_slots_is_refused_whole(chat, refused, slots, names, error, message):
    chat.apply_tool_slots("editor", [slot("a"), slot("b")])
    chat.apply_tool_slots("editor", [slot("a"), B], layout_slots=["a"])
    with refused(error, message):
        chat.apply_tool_slots("editor", slots, layout_slots=names)


def test_a_layout_lists_only_its_own_tools_boxes(chat, refused):
    chat.create_box("a", USER, "")
    chat.apply_tool_slots("other", [slot("a")])
    for box in 1, 2:
        with refused(InvalidInputError, f"box {box} is not owned by 'editor'"):
            chat.record(layout(box))
    with refused(NotFoundError, "box 3 does not exist"):
        chat.record(layout(3))


def test_a_layout_may_list_a_box_that_its_batch_has_made_and_changed(chat):
    made = BoxCreated(name="a", owner=BoxOwner.tool("editor", "a"), content="")
    kinds = [made, BoxRenamed(box_id=1, name="b"), layout(1)]
    chat.commit_events(Event(number, "", kind) for number, kind in enumerate(kinds, 1))
    assert chat.state.tool_layouts == {"editor": [1]}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (call("other", "1"), "tool call '1' is already open"),
        (result("fetch", "2"), "tool call '2' is not open"),
        (result("other", "1"), "tool call '1' went to 'fetch' ('web')"),
        (result("fetch", "1", instance="other"), "tool call '1' went to 'fetch' ('web')"),
        (result("fetch"), "no call to 'fetch' without an ID is open"),
    ],
)
def test_an_event_that_does_not_match_the_open_calls_is_refused(chat, refused, kind, message):
    chat.record(call("fetch", "1"))
    chat.record(call("search"))
    with refused(ConflictError, message):
        chat.record(kind)


def test_an_id_can_be_used_again_once_its_call_has_ended(chat):
    kinds = [call("fetch", "1"), result("fetch", "1"), call("search", "1")]
    chat.commit_events(Event(number, "", kind) for number, kind in enumerate(kinds, 1))
    assert chat.state.unfinished_tools() == [call("search", "1")]


def test_a_batch_may_close_a_call_that_was_open_before_it(chat):
    chat.record(call("a"))
    chat.commit_events([Event(2, "", call("b")), Event(3, "", result("a"))])
    assert chat.state.unfinished_tools() == [call("b")]


def test_a_refused_batch_opens_no_call(chat, refused):
    with refused(ConflictError, "tool call '1' is already open"):
        chat.commit_events([Event(1, "", call("a", "1")), Event(2, "", call("a", "1"))])


def test_a_result_without_an_id_closes_all_such_calls_of_its_name(chat):
    for kind in call("a"), call("b"), call("a"), call("a", "1"), result("a", instance="any"):
        chat.record(kind)
    assert chat.state.unfinished_tools() == [call("a", "1"), call("b")]


def test_the_wrapper_closes_the_newest_call_without_an_id_if_there_is_one(chat):
    for kind in result("call_ktool"), call("a"), call("b"), call("c"), result("call_ktool"):
        chat.record(kind)
    assert chat.state.unfinished_tools() == [call("a"), call("b")]


def test_repair_closes_identified_calls_by_descending_id_and_then_the_rest_newest_first(chat):
    for kind in call("old"), call("ten", "10"), call("nine", "9"), call("one", "1"), call("new"):
        chat.record(kind)

    def cut(name):
        sentence = f"The call to {name} was cut short, and its result is unknown."
        return {"ok": False, "recovered": True, "result": sentence}

    assert kinds_of(chat, chat.repair_unfinished_tools()) == [
        result("nine", "9", outcome=cut("nine")),
        result("ten", "10", outcome=cut("ten")),
        result("one", "1", outcome=cut("one")),
        result("call_ktool", instance="call_ktool", outcome=cut("new")),
        result("call_ktool", instance="call_ktool", outcome=cut("old")),
    ]
    assert chat.state.unfinished_tools() == []


def test_each_call_gets_exactly_one_result_across_a_crash_two_repairs_and_a_late_answer(
    open_history, session
):
    for kind in call("fetch", "1"), call("fetch", "2"), result("fetch", "1"):
        session.record(kind)
    restarted = open_history().open_session(session.id)
    assert restarted.repair_unfinished_tools() == [4]
    assert restarted.repair_unfinished_tools() == []
    for handle in session, restarted:
        with pytest.raises(ConflictError):
            handle.record(result("fetch", "2"))
    kinds = [event.kind for event in open_history().open_session(session.id).state.events]
    assert [kind.invocation_id for kind in kinds if type(kind) is ToolCompleted] == ["1", "2"]


def test_a_session_with_an_unfinished_call_cannot_be_sealed(chat, refused):
    chat.record(call("fetch"))
    advice = "complete it, or call repair_unfinished_tools()"
    with refused(ConflictError, f"cannot seal: the call to 'fetch' is unfinished; {advice}"):
        chat.seal()
    assert not chat.is_sealed
