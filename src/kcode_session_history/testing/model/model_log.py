"""The model of one session's log. Each write method returns the events that it should add."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kcode_session_history import chatend as c
from kcode_session_history.domain.errors import ConflictError, InvalidInputError, NotFoundError
from kcode_session_history.testing.model.refusals import need

ANY_REFUSAL = (ConflictError, InvalidInputError, NotFoundError)
_OWN_LINE = re.compile(r"[\s\\]*\[(box (\d|updated)|stale boxes|current (time|context size))", re.I)
RECOVERED = {"ok": False, "recovered": True}
"""A repaired call's outcome, without its `result`, whose wording is not checked."""


@dataclass
class ModelBox:
    """A box. `occurrences` are the IDs of the events that name it."""

    name: str
    owner: c.BoxOwner
    content: c.BoxContent
    created_at: str
    occurrences: list[int]
    shown: c.BoxRepresentation = c.BoxRepresentation.HYDRATED
    stale: bool = False
    active: bool = True

    def holds(self, content: c.BoxContent) -> bool:
        """Return whether `content` equals this box's content, ignoring key order."""
        ours, theirs = (
            json.dumps([it.text, it.objects, it.metadata], sort_keys=True)
            for it in (self.content, content)
        )
        return ours == theirs

    def text(self) -> str:
        """Return the box as the model input shows it."""
        box_id = self.occurrences[0]
        time = [self.created_at] if self.owner.kind in ("user", "kennedy") else []
        header = [f"box {box_id}", self.name, *time, self.shown.kind, *["stale"] * self.stale]
        body = self.shown.text or f"[hidden; rehydrate box {box_id} to read it]"
        if self.shown.kind == "hydrated":
            body = self.content.text
            for name in self.content.objects:
                body += "\n" if body and not body.endswith("\n") else ""
                body += f"Object provided: {name}"
        lines = body.splitlines(keepends=True)
        body = "".join("\\" * bool(_OWN_LINE.match(line)) + line for line in lines)
        return f"[{' | '.join(header)}]\n{body}".removesuffix("\n")


@dataclass
class ModelLog:
    """A session's events, and what follows from them."""

    events: list[c.Event] = field(default_factory=list)
    boxes: dict[int, ModelBox] = field(default_factory=dict)
    layouts: dict[str, list[int]] = field(default_factory=dict)
    calls: list[c.ToolInvoked] = field(default_factory=list)
    """The unfinished tool calls, oldest first."""
    objects: dict[str, bytes] = field(default_factory=dict)
    terminated: bool = False
    sealed: bool = False

    @property
    def next_id(self) -> int:
        """The ID that the next event gets."""
        return len(self.events) + 1

    def active(self, tool: str | None = None) -> list[int]:
        """List the boxes that are not retired: all of them, or one tool's."""
        boxes = self.boxes if tool is None else self.slots(tool)
        return [box_id for box_id, box in boxes.items() if box.active]

    def slots(self, tool: str) -> dict[int, ModelBox]:
        """Return a tool's boxes, oldest first."""
        return {key: box for key, box in self.boxes.items() if box.owner.tool_instance == tool}

    def append(self, kind: c.EventKind, recorded_at: str) -> None:
        """Append an event and apply it."""
        event_id = self.next_id
        self.events.append(c.Event(event_id, recorded_at, kind))
        if isinstance(kind, c.BoxCreated):
            self.boxes[event_id] = ModelBox(kind.name, kind.owner, kind.content, recorded_at, [])
        if box := self.boxes.get(getattr(kind, "box_id", 0)):
            box.occurrences.append(event_id)
            _change(box, kind)
        match kind:
            case c.ToolLayoutChanged():
                self.layouts[kind.tool_instance] = list(kind.box_ids)
            case c.ToolInvoked():
                self.calls.append(kind)
            case c.ToolCompleted():
                closed = self._closed_by(kind)
                self.calls = [call for at, call in enumerate(self.calls) if at not in closed]
            case c.SourceTerminated():
                self.terminated = True

    def batch_start(self, idempotency_id: str | None = None, ending_at: int | None = None) -> int:
        """Return the first event of the batch that has an ID or ends at an event, or else 0."""
        for event in self.events:
            match event.kind:
                case c.Note(label="session-history.batch", value=dict(value)) if (
                    value["idempotency_id"] == idempotency_id or event.id == ending_at
                ):
                    return int(value["first_event"])
        return 0

    def items(self) -> list[str]:
        """Return the items of the model input, without the footer."""
        places = sorted((at, key) for key, box in self.boxes.items() for at in box.occurrences)
        order: list[int | None] = []
        for at, box_id in places:
            if at != self.boxes[box_id].occurrences[-1]:
                order.append(None)
            elif self.boxes[box_id].active:
                order.append(box_id)
        for _, layout in sorted(self.layouts.items()):
            if shown := [box_id for box_id in layout if box_id in order]:
                first = min(map(order.index, shown))
                order = [item for item in order if item not in shown]
                order[first:first] = shown
        return ["[box updated]" if item is None else self.boxes[item].text() for item in order]

    def record(self, kind: c.EventKind) -> list[c.EventKind]:
        """Return the events for recording one event, if it is allowed."""
        match kind:
            case c.BoxCreated():
                pass
            case c.ToolInvoked(invocation_id=str(name)):
                taken = any(call.invocation_id == name for call in self.calls)
                need(not taken, "that call is open", *ANY_REFUSAL)
            case c.ToolCompleted():
                optional = kind.invocation_id is None and kind.tool_name == "call_ktool"
                need(optional or self._closed_by(kind), "no such call is open", *ANY_REFUSAL)
            case c.HistoryIngressStarted():
                need(self.terminated, "the source has not ended", *ANY_REFUSAL)
            case _ if (box_id := getattr(kind, "box_id", None)) is not None:
                self._changeable(box_id)
        return [kind]

    def create_box(self, name: str, owner: c.BoxOwner, content: c.BoxContent) -> list[c.EventKind]:
        """Return the events that create a box."""
        return [c.BoxCreated(box_id=self.next_id, name=name, owner=owner, content=content)]

    def update_box(self, box_id: int, content: c.BoxContent) -> list[c.EventKind]:
        """Return the events that replace a box's content: none if it is unchanged."""
        same = self._changeable(box_id).holds(content)
        return [] if same else [c.CanonicalUpdated(box_id=box_id, content=content)]

    def rename_box(self, box_id: int, name: str) -> list[c.EventKind]:
        """Return the events that rename a box."""
        return self.record(c.BoxRenamed(box_id=box_id, name=name))

    def summarize_box(self, box_id: int, text: str) -> list[c.EventKind]:
        """Return the events that summarize a box."""
        return self.record(c.BoxSummarized(box_id=box_id, text=text))

    def rehydrate_box(self, box_id: int) -> list[c.EventKind]:
        """Return the events that show a box in full again."""
        return self.record(c.BoxRehydrated(box_id=box_id))

    def retire_box(self, box_id: int) -> list[c.EventKind]:
        """Return the events that retire a box."""
        return self.record(c.BoxRetired(box_id=box_id))

    def dehydrate_boxes(self, box_ids: Sequence[int]) -> list[c.EventKind]:
        """Return the events that hide boxes."""
        need(len(set(box_ids)) == len(box_ids), "a box is listed twice", *ANY_REFUSAL)
        need(set(box_ids) <= set(self.active()), "a box is not active", *ANY_REFUSAL)
        return [c.BoxDehydrated(box_id=box_id) for box_id in box_ids]

    def apply_box_representations(
        self, desired: Mapping[int, c.BoxRepresentation]
    ) -> list[c.EventKind]:
        """Return the events that give active boxes the desired representations."""
        events = []
        for box_id, wish in sorted(desired.items()):
            if wish == self.boxes[box_id].shown:
                continue
            if wish.text is not None:
                events += self.summarize_box(box_id, wish.text)
            elif wish.kind == "hydrated":
                events += self.rehydrate_box(box_id)
            else:
                events += self.dehydrate_boxes([box_id])
        return events

    def apply_tool_slots(
        self, tool: str, slots: Sequence[c.ToolSlotInput], layout_slots: Iterable[str] | None
    ) -> list[c.EventKind]:
        """Return the events that set a tool's whole list of slots."""
        known = {box.owner.slot: box_id for box_id, box in self.slots(tool).items()}
        names = [slot.slot for slot in slots]
        need(names[: len(known)] == list(known), "a slot is dropped or moved", *ANY_REFUSAL)
        need(len(set(names)) == len(names), "a slot repeats", *ANY_REFUSAL)
        events: list[c.EventKind] = []
        for slot in slots:
            box_id = known.setdefault(slot.slot, self.next_id + len(events))
            if (box := self.boxes.get(box_id)) is None:
                need(not slot.retired, "a new slot is retired", *ANY_REFUSAL)
                owner = c.BoxOwner.tool(tool, slot.slot)
                events.append(
                    c.BoxCreated(box_id=box_id, name=slot.name, owner=owner, content=slot.content)
                )
            elif slot.retired:
                events += self.retire_box(box_id) if box.active else []
            else:
                need(box.active, "a retired slot comes back", *ANY_REFUSAL)
                events += self.rename_box(box_id, slot.name) if slot.name != box.name else []
                events += self.update_box(box_id, slot.content)
        if layout_slots is not None:
            layout = [known[name] for name in layout_slots]
            retired = {known[slot.slot] for slot in slots if slot.retired}
            need(retired.isdisjoint(layout), "the layout has a retired box", *ANY_REFUSAL)
            if layout != self.layouts.get(tool):
                events.append(c.ToolLayoutChanged(tool_instance=tool, box_ids=layout))
        return events

    def repair_unfinished_tools(self) -> list[c.EventKind]:
        """Return the events that close every open call."""
        named = [call for call in self.calls if call.invocation_id is not None]
        named.sort(key=lambda call: str(call.invocation_id), reverse=True)
        generic = c.ToolInvoked(tool_instance="call_ktool", tool_name="call_ktool")
        return [
            c.ToolCompleted(
                tool_instance=call.tool_instance,
                tool_name=call.tool_name,
                invocation_id=call.invocation_id,
                outcome=RECOVERED,
            )
            for call in named + [generic] * (len(self.calls) - len(named))
        ]

    def allocate_pending_node(self) -> list[c.EventKind]:
        """Return the events that allocate a temporary ID."""
        return [self.allocation(c.PendingKind.NODE)]

    def allocation(self, resource: c.PendingKind) -> c.PendingAllocated:
        """Return the event that would allocate the next temporary ID."""
        pending_id = c.PendingId(f"pending:{self.next_id}")
        return c.PendingAllocated(pending_id=pending_id, resource=resource)

    def _changeable(self, box_id: int) -> ModelBox:
        need(box_id in self.boxes, "there is no such box", NotFoundError)
        need(self.boxes[box_id].active, "the box is retired")
        return self.boxes[box_id]

    def _closed_by(self, end: c.ToolCompleted) -> list[int]:
        calls = {
            at: it for at, it in enumerate(self.calls) if it.invocation_id == end.invocation_id
        }
        if end.invocation_id is not None:
            calls = {at: it for at, it in calls.items() if it.tool_instance == end.tool_instance}
        elif end.tool_name == "call_ktool":
            return list(calls)[-1:]
        return [at for at, call in calls.items() if call.tool_name == end.tool_name]


def _change(box: ModelBox, kind: c.EventKind) -> None:
    match kind:
        case c.CanonicalUpdated():
            box.content, box.stale = kind.content, box.shown.kind != "hydrated"
        case c.BoxRenamed():
            box.name = kind.name
        case c.BoxDehydrated():
            box.shown, box.stale = c.BoxRepresentation.DEHYDRATED, False
        case c.BoxSummarized():
            box.shown, box.stale = c.BoxRepresentation.summarized(kind.text), False
        case c.BoxRehydrated():
            box.shown, box.stale = c.BoxRepresentation.HYDRATED, False
        case c.BoxRetired():
            box.active = False
