"""Tool slots: the stable boxes in which a stateful tool shows its state."""

from collections.abc import Iterable

from kcode_session_history.domain.chatend.box_table import Box
from kcode_session_history.domain.chatend.boxes import BoxOwner, Content
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import BoxRenamed, BoxRetired, ToolLayoutChanged
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Ledger, check_layout
from kcode_session_history.domain.checks import coerce, require_list, require_text
from kcode_session_history.domain.errors import ConflictError, InvalidInputError
from kcode_session_history.domain.values import Count, Flag, Items, Text, Value, value


@value(camel=True)
class ToolSlot(Value):
    """A slot and the box that holds it."""

    slot: Text
    box_id: Count
    retired: Flag


@value(camel=True)
class ToolState(Value):
    """A tool's slots, oldest first."""

    slots: Items[ToolSlot]


@value(camel=True)
class ToolSlotInput(Value):
    """What one slot should hold."""

    slot: Text
    name: Text
    content: Content
    retired: Flag = False


def tool_state(ledger: Ledger, box_ids: list[BoxId]) -> ToolState:
    """Describe the slots that a tool's boxes stand for."""
    boxes = map(ledger.box, box_ids)
    return ToolState([ToolSlot(box.owner.slot or "", box.id, not box.active) for box in boxes])


def apply_tool_slots(
    draft: Draft, tool: str, slots: Iterable[ToolSlotInput], layout_slots: Iterable[str] | None
) -> list[EventId]:
    """Add the events that bring a tool's boxes to its whole new list of slots."""
    require_text(tool, "tool_instance")
    wanted = [coerce(ToolSlotInput, slot) for slot in require_list(slots, "slots")]
    ledger = draft.result()
    known = [ledger.box(box_id) for box_id in ledger.boxes_of(tool)]
    names = [slot.slot for slot in wanted]
    if len(set(names)) != len(names):
        raise InvalidInputError("slots names a slot twice")
    if names[: len(known)] != [box.owner.slot for box in known]:
        raise InvalidInputError(f"slots must start with every known slot of {tool!r}, in order")

    first = draft.next_id
    box_ids = {}
    for slot, box in zip(wanted, known, strict=False):
        _revise(draft, box, slot)
        box_ids[slot.slot] = box.id
    for slot in wanted[len(known) :]:
        if slot.retired:
            raise InvalidInputError(f"the new slot {slot.slot!r} cannot be retired")
        owner = BoxOwner.tool(tool, slot.slot)
        box_ids[slot.slot] = draft.create_box(slot.name, owner, slot.content)
    if layout_slots is not None:
        _lay_out(draft, tool, require_list(layout_slots, "layout_slots"), box_ids, ledger)
    return list(range(first, draft.next_id))


def _revise(draft: Draft, box: Box, slot: ToolSlotInput) -> None:
    if slot.retired:
        if box.active:
            draft.add(BoxRetired(box_id=box.id))
    elif not box.active:
        raise ConflictError(f"slot {slot.slot!r} is retired, and stays so")
    else:
        if slot.name != box.name:
            draft.add(BoxRenamed(box_id=box.id, name=slot.name))
        if not box.content.same_as(slot.content):
            draft.update_box(box.id, slot.content)


def _lay_out(
    draft: Draft, tool: str, names: list[str], box_ids: dict[str, BoxId], before: Ledger
) -> None:
    for name in names:
        if require_text(name, "layout_slots") not in box_ids:
            raise InvalidInputError(f"layout_slots names {name!r}, which is not a slot")
    layout = ToolLayoutChanged(tool_instance=tool, box_ids=[box_ids[name] for name in names])
    if layout.box_ids == before.layouts.get(tool):
        check_layout(layout, draft.box)
    else:
        draft.add(layout)
