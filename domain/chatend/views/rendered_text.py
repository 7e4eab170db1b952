"""The model input as text, kept up to date without being rebuilt.

The events are cut into runs of equal length, and each run's text is kept joined. A new event
extends the last run. It invalidates only the run where its box stood before, and the runs where its
tool's layout is shown.
"""

from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass

from kcode_session_history.domain.chatend.events import (
    BoxChange,
    BoxCreated,
    Event,
    ToolLayoutChanged,
)
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Box, Ledger, View
from kcode_session_history.domain.chatend.projection import (
    MARKER,
    SEPARATOR,
    ContextProjection,
    Footer,
    ProjectionItem,
    SessionStatus,
    footer,
    item_text,
    summary_text,
)
from kcode_session_history.domain.chatend.tokens import byte_length, context_limit, raw_tokens
from kcode_session_history.domain.chatend.views.folds import ActiveFold, Folds
from kcode_session_history.domain.chatend.views.spending import Spending
from kcode_session_history.domain.json_values import FrozenList

_RUN = 32


@dataclass(slots=True)
class _Run:
    size: int = 0
    hidden_size: int = 0
    items: list[ProjectionItem] | None = None


@dataclass(frozen=True, slots=True)
class _ToolGroup:
    """A layout's active boxes, in order, and the event at which they are all shown."""

    members: dict[BoxId, None]
    shown_at: EventId


class RenderedText(View):
    """The exact model input and its sizes. Hold the ledger's lock while you use it."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._runs: list[_Run] = []
        self._texts: list[str] = []
        self._groups: dict[str | None, _ToolGroup] = {}
        self._size = 0
        self._hidden_size = 0
        self._stale_text = ""
        self._fold: ActiveFold | None = None
        self._folded: Container[BoxId] = ()

    def render(self, now: str) -> str:
        """Return the model input, which is joined in one copy."""
        return "".join([*self._texts, self.footer(now).text])

    def footer(self, now: str, growth: int = 0) -> Footer:
        """Return the footer and the estimate, as they would be with `growth` more bytes of body."""
        return footer(self.ledger, self._size + growth, self._stale_text, now)

    def status(self, now: str) -> SessionStatus:
        """Return the sizes and the usage, without building the text."""
        current, usage = self.footer(now), self.ledger.view(Spending).totals()
        hydrated = footer(self.ledger, self._size + self._hidden_size, "", now)
        return SessionStatus(
            current_context_tokens=current.estimated_tokens,
            fully_hydrated_context_tokens=hydrated.estimated_tokens,
            context_limit_tokens=context_limit(self.ledger.metadata),
            current_context_bytes=current.context_bytes,
            cached_input_tokens=usage.cached_input_tokens,
            non_cached_input_tokens=usage.non_cached_input_tokens,
            thinking_tokens=usage.thinking_tokens,
            output_tokens=usage.output_tokens,
            estimated_cost_usd_nanos=usage.usd_nanos,
            unpriced_provider_calls=usage.unpriced_calls,
        )

    def projection(self, now: str) -> ContextProjection:
        """Return the model input in parts."""
        current = self.footer(now)
        return ContextProjection(
            items=FrozenList(self._items()),
            stale_boxes=FrozenList(self._stale()),
            footer=current.text,
            estimated_tokens=current.estimated_tokens,
            raw_estimated_tokens=raw_tokens(current.context_bytes),
            context_bytes=current.context_bytes,
            status=self.status(now),
        )

    def _items(self) -> list[ProjectionItem]:
        items = []
        for index, run in enumerate(self._runs):
            if run.items is None:
                run.items = [
                    _item(event_id, box) for event_id, box in self._placed(index, index * _RUN)
                ]
            items += run.items
        return items

    def apply(self, events: list[Event]) -> None:
        """Rebuild the runs that the new events have invalidated, and extend the last one."""
        runs = (self.ledger.length - 1) // _RUN + 1
        if missing := runs - len(self._runs):
            self._texts += [""] * missing
            self._runs += [_Run()] * missing
        invalid = self._invalid_runs(events)
        for index in invalid:
            self._write(index, index * _RUN)
        for index in range(self.position // _RUN, runs):
            if index not in invalid:
                self._write(index, max(index * _RUN, self.position))

    def _invalid_runs(self, events: list[Event]) -> set[int]:
        ledger = self.ledger
        invalid: set[EventId] = set()
        touched, laid_out = set(), set()
        folds, old_fold = ledger.view(Folds), self._fold
        self._fold, self._folded = folds.current, folds.exchanges
        for _, moved in folds.moved_after(self.position):
            for box in map(ledger.boxes.__getitem__, moved):
                invalid.update(box.occurrences)
                touched.add(box.owner.tool_instance)
        if self._fold is not old_fold:  # The markers before a summary are not shown.
            start, end = sorted(fold.last if fold else 0 for fold in (old_fold, self._fold))
            invalid.update(range(start, end, _RUN), [end])
        for event in events:
            kind = event.kind
            if isinstance(kind, BoxChange):
                box = ledger.boxes[kind.box_id]
                invalid.add(box.occurrences[bisect_left(box.occurrences, event.id) - 1])
                touched.add(box.owner.tool_instance)
            elif isinstance(kind, ToolLayoutChanged):
                laid_out.add(kind.tool_instance)
        if touched:
            self._stale_text = ", ".join(map(str, self._stale()))
        for tool in laid_out.union(tool for tool in touched if tool in ledger.layouts):
            invalid.update(self._regroup(tool))
        return {(event_id - 1) // _RUN for event_id in invalid if event_id}

    def _stale(self) -> list[BoxId]:
        return sorted(box_id for box_id in self.ledger.stale if box_id not in self._folded)

    def _regroup(self, tool: str) -> list[EventId]:
        boxes = self.ledger.boxes
        listed = self.ledger.layouts[tool]
        members = dict.fromkeys(it for it in listed if boxes[it].active and it not in self._folded)
        old = self._groups.get(tool, _ToolGroup({}, 0))
        new = _ToolGroup(members, min((boxes[key].occurrences[-1] for key in members), default=0))
        self._groups[tool] = new
        moved = (boxes[key].occurrences[-1] for key in old.members.keys() ^ members.keys())
        return [old.shown_at, new.shown_at, *moved]

    def _placed(self, index: int, start: int) -> list[tuple[EventId, Box | ActiveFold]]:
        """List what a run shows from a position. An event but its box's last is a marker."""
        boxes, groups = self.ledger.boxes, self._groups
        fold, folded = self._fold, self._folded
        placed: list[tuple[EventId, Box | ActiveFold]] = []
        for event in self.ledger.events[start : (index + 1) * _RUN]:
            kind, event_id = event.kind, event.id
            if type(kind) is not BoxCreated and not isinstance(kind, BoxChange):
                continue
            box = boxes[kind.box_id]
            if fold and event_id == fold.last and fold.text:
                placed.append((fold.event_id, fold))
            if box.id in folded:
                continue
            if box.occurrences[-1] != event_id:
                if fold is None or event_id > fold.last:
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
            if isinstance(box, ActiveFold):
                texts.append(summary_text(box.text))
            elif box.occurrences[-1] != event_id:
                texts.append(MARKER)
            else:
                texts.append(item_text(box))
                if box.compact is not None:
                    whole = item_text(box, hydrate=True)
                    hidden_size += byte_length(whole) - byte_length(texts[-1])
        text = SEPARATOR.join([*texts, ""])
        old, new = self._runs[index], _Run(byte_length(text), hidden_size)
        if start % _RUN:
            text = self._texts[index] + text
            new.size += old.size
            new.hidden_size += old.hidden_size
        self._runs[index], self._texts[index] = new, text
        self._size += new.size - old.size
        self._hidden_size += new.hidden_size - old.hidden_size


def _item(event_id: EventId, box: Box | ActiveFold) -> ProjectionItem:
    if isinstance(box, ActiveFold):
        text = summary_text(box.text)
        return ProjectionItem(event_id, event_id, False, False, raw_tokens(byte_length(text)), text)
    marker = box.occurrences[-1] != event_id
    text = MARKER if marker else item_text(box)
    tokens = raw_tokens(byte_length(text))
    return ProjectionItem(event_id, box.id, marker, box.stale and not marker, tokens, text)
