"""Keeps the model input up to date without rebuilding it.

The events are cut into runs of equal length, and each run's text is kept joined. A new event
spoils only its own run, the run where its box last stood, and the runs where its tool's layout
is shown. Nothing is done until somebody reads, so an append costs nothing here.
"""

from bisect import bisect_left
from copy import copy
from dataclasses import dataclass

from kcode_session_history.domain.chatend.events import BoxChange, BoxCreated, ToolLayoutChanged
from kcode_session_history.domain.chatend.evolve import Box, Ledger
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.projection import (
    MARKER,
    SEPARATOR,
    ProjectionItem,
    item_text,
)
from kcode_session_history.domain.chatend.tokens import byte_length, raw_tokens

_RUN = 32


@dataclass(slots=True)
class _Run:
    size: int = 0
    hidden_size: int = 0
    items: list[ProjectionItem] | None = None


@dataclass(frozen=True, slots=True)
class _Group:
    """A layout's active boxes, in order, and the event at which they are all shown."""

    members: dict[BoxId, None]
    shown_at: EventId


class Projector:
    """The body of one ledger's model input. Call `catch_up` before reading."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._seen = 0
        self._runs: list[_Run] = []
        self._texts: list[str] = []
        self._groups: dict[str | None, _Group] = {}
        self.size = 0
        self.hidden_size = 0
        self.stale_text = ""

    def branch(self, ledger: Ledger) -> "Projector":
        """Carry this work over to a branch of the ledger."""
        twin = copy(self)
        twin._ledger = ledger
        twin._runs, twin._texts = self._runs.copy(), self._texts.copy()
        twin._groups = self._groups.copy()
        return twin

    def render(self, footer: str) -> str:
        """Join the body and a footer, in one copy."""
        return "".join([*self._texts, footer])

    def items(self) -> list[ProjectionItem]:
        """List the items in the order of the text."""
        items = []
        for index, run in enumerate(self._runs):
            if run.items is None:
                run.items = [_item(event_id, box) for event_id, box in self._placed(index)]
            items += run.items
        return items

    def catch_up(self) -> None:
        """Rebuild the runs that the ledger's new events have spoilt."""
        total = len(self._ledger.events)
        if self._seen == total:
            return
        runs = (total - 1) // _RUN + 1
        self._texts += [""] * (runs - len(self._runs))
        self._runs += [_Run()] * (runs - len(self._runs))
        spoilt = {(event_id - 1) // _RUN for event_id in self._spoilt_events()}
        for index in spoilt.union(range(self._seen // _RUN, runs)):
            self._rebuild(index)
        self._seen = total

    def _spoilt_events(self) -> set[EventId]:
        ledger = self._ledger
        spoilt: set[EventId] = set()
        touched, laid_out = set(), set()
        for event in ledger.events[self._seen :]:
            kind = event.kind
            if isinstance(kind, BoxChange):
                box = ledger.boxes[kind.box_id]
                spoilt.add(box.occurrences[bisect_left(box.occurrences, event.id) - 1])
                touched.add(box.owner.tool_instance)
            elif isinstance(kind, ToolLayoutChanged):
                laid_out.add(kind.tool_instance)
        if touched:
            self.stale_text = ", ".join(map(str, sorted(ledger.stale)))
        for tool in laid_out.union(tool for tool in touched if tool in ledger.layouts):
            spoilt.update(self._regroup(tool))
        return spoilt - {0}

    def _regroup(self, tool: str) -> list[EventId]:
        boxes = self._ledger.boxes
        members = dict.fromkeys(key for key in self._ledger.layouts[tool] if boxes[key].active)
        old = self._groups.get(tool, _Group({}, 0))
        new = _Group(members, min((boxes[key].occurrences[-1] for key in members), default=0))
        self._groups[tool] = new
        moved = (boxes[key].occurrences[-1] for key in old.members.keys() ^ members.keys())
        return [old.shown_at, new.shown_at, *moved]

    def _placed(self, index: int) -> list[tuple[EventId, Box]]:
        """List what a run shows. An event that is not its box's last stands for a marker."""
        boxes, groups = self._ledger.boxes, self._groups
        placed = []
        for event in self._ledger.events[index * _RUN : (index + 1) * _RUN]:
            kind, event_id = event.kind, event.id
            if type(kind) is not BoxCreated and not isinstance(kind, BoxChange):
                continue
            box = boxes[kind.box_id]
            if box.occurrences[-1] != event_id:
                placed.append((event_id, box))
            elif (group := groups.get(box.owner.tool_instance)) and box.id in group.members:
                if group.shown_at == event_id:
                    placed += [(boxes[key].occurrences[-1], boxes[key]) for key in group.members]
            elif box.phase != "retired":
                placed.append((event_id, box))
        return placed

    def _rebuild(self, index: int) -> None:
        texts, hidden_size = [], 0
        for event_id, box in self._placed(index):
            if box.occurrences[-1] != event_id:
                texts.append(MARKER)
                continue
            texts.append(item_text(box))
            if box.compact is not None:
                hidden_size += byte_length(item_text(box, hydrate=True)) - byte_length(texts[-1])
        text = SEPARATOR.join([*texts, ""])
        old, new = self._runs[index], _Run(byte_length(text), hidden_size)
        self._runs[index], self._texts[index] = new, text
        self.size += new.size - old.size
        self.hidden_size += new.hidden_size - old.hidden_size


def _item(event_id: EventId, box: Box) -> ProjectionItem:
    marker = box.occurrences[-1] != event_id
    text = MARKER if marker else item_text(box)
    tokens = raw_tokens(byte_length(text))
    return ProjectionItem(event_id, box.id, marker, box.stale and not marker, tokens, text)
