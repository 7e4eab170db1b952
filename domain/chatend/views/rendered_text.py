"""Keeps the model input up to date without rebuilding it.

The events are cut into runs of equal length, and each run's text is kept joined. A new event
extends the last run, and spoils only the run where its box last stood and those where its tool's
layout is shown. Nothing is done until somebody reads, so an append costs nothing here.
"""

from bisect import bisect_left
from copy import copy
from dataclasses import dataclass

from kcode_session_history.domain.chatend.events import BoxChange, BoxCreated, ToolLayoutChanged
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Box, Ledger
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
class _Layout:
    """A layout's active boxes, in order, and the event at which they are all shown."""

    members: dict[BoxId, None]
    shown_at: EventId


class RenderedText:
    """The body of one ledger's model input. Call `catch_up` before reading."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._seen = 0
        self._runs: list[_Run] = []
        self._texts: list[str] = []
        self._groups: dict[str | None, _Layout] = {}
        self.size = 0
        self.hidden_size = 0
        self.stale_text = ""

    def branch(self, ledger: Ledger) -> "RenderedText":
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
                run.items = [
                    _item(event_id, box) for event_id, box in self._placed(index, index * _RUN)
                ]
            items += run.items
        return items

    def catch_up(self) -> None:
        """Rebuild the runs that the ledger's new events have spoilt."""
        total = len(self._ledger.events)
        if self._seen == total:
            return
        runs = (total - 1) // _RUN + 1
        if missing := runs - len(self._runs):
            self._texts += [""] * missing
            self._runs += [_Run()] * missing
        spoilt = self._spoilt_runs()
        for index in spoilt:
            self._write(index, index * _RUN)
        for index in range(self._seen // _RUN, runs):
            if index not in spoilt:
                self._write(index, max(index * _RUN, self._seen))
        self._seen = total

    def _spoilt_runs(self) -> set[int]:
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
        elif not laid_out:
            return spoilt
        for tool in laid_out.union(tool for tool in touched if tool in ledger.layouts):
            spoilt.update(self._regroup(tool))
        return {(event_id - 1) // _RUN for event_id in spoilt if event_id}

    def _regroup(self, tool: str) -> list[EventId]:
        boxes = self._ledger.boxes
        members = dict.fromkeys(key for key in self._ledger.layouts[tool] if boxes[key].active)
        old = self._groups.get(tool, _Layout({}, 0))
        new = _Layout(members, min((boxes[key].occurrences[-1] for key in members), default=0))
        self._groups[tool] = new
        moved = (boxes[key].occurrences[-1] for key in old.members.keys() ^ members.keys())
        return [old.shown_at, new.shown_at, *moved]

    def _placed(self, index: int, start: int) -> list[tuple[EventId, Box]]:
        """List what a run shows from a position. An event but its box's last is a marker."""
        boxes, groups = self._ledger.boxes, self._groups
        placed = []
        for event in self._ledger.events[start : (index + 1) * _RUN]:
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

    def _write(self, index: int, start: int) -> None:
        """Write a run from a position on. If that is not its first, what it has so far stays."""
        texts, hidden_size = [], 0
        for event_id, box in self._placed(index, start):
            if box.occurrences[-1] != event_id:
                texts.append(MARKER)
                continue
            texts.append(item_text(box))
            if box.compact is not None:
                hidden_size += byte_length(item_text(box, hydrate=True)) - byte_length(texts[-1])
        text = SEPARATOR.join([*texts, ""])
        old, new = self._runs[index], _Run(byte_length(text), hidden_size)
        if start % _RUN:
            text = self._texts[index] + text
            new.size += old.size
            new.hidden_size += old.hidden_size
        self._runs[index], self._texts[index] = new, text
        self.size += new.size - old.size
        self.hidden_size += new.hidden_size - old.hidden_size


def _item(event_id: EventId, box: Box) -> ProjectionItem:
    marker = box.occurrences[-1] != event_id
    text = MARKER if marker else item_text(box)
    tokens = raw_tokens(byte_length(text))
    return ProjectionItem(event_id, box.id, marker, box.stale and not marker, tokens, text)
