"""Compaction: which boxes are folded out of the model input, and the summary in their place."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from pydantic import Field, StrictBool

from kcode_session_history.domain.chatend import notices
from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.events import (
    BoxChange,
    BoxCreated,
    BoxRetired,
    Event,
    Note,
    ToolCompleted,
    ToolInvoked,
    box_named_in,
)
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View


class Compacted(CustomEvent, label="session-history.compaction"):
    """Exchanges were folded into a summary, which takes the place of the one before it."""

    exchanges: list[list[BoxId]]
    summary: str = ""
    left_out: int = 0
    """How many of all the folded boxes the summary does not cover."""


class CompactionUndone(CustomEvent, label="session-history.compaction-undone"):
    """The newest compaction was taken back."""


class BoxPinned(CustomEvent, label="box-pinned"):
    """A box was pinned or unpinned. Unlike an update, this leaves the model input as it is."""

    box_id: BoxId = Field(alias="boxId")
    pinned: StrictBool


@dataclass(frozen=True, slots=True)
class ActiveFold:
    """A compaction that is in force."""

    event_id: EventId
    event: Compacted
    first: BoxId
    last: BoxId
    """The newest box that it or an earlier one folded. The summary stands where that box did."""

    @property
    def text(self) -> str:
        """What the model is shown."""
        return notices.summary(self.event.summary, self.event.left_out, self.first, self.last)


class Folds(View):
    """The folded boxes. A change to one brings it back, with its whole exchange."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.exchanges: dict[BoxId, Sequence[BoxId]] = {}
        """Each folded box, with the exchange that it belongs to."""
        self._stack: list[ActiveFold] = []
        self._moves: list[tuple[EventId, Sequence[BoxId]]] = []
        self._callers: dict[str, BoxId] = {}

    @property
    def current(self) -> ActiveFold | None:
        """The compaction whose summary is shown."""
        return self._stack[-1] if self._stack else None

    def moved_after(self, event_id: EventId) -> list[tuple[EventId, Sequence[BoxId]]]:
        """List the later events that changed the folds, each with the boxes whose place changed."""
        return self._moves[bisect_right(self._moves, event_id, key=itemgetter(0)) :]

    def apply(self, events: list[Event]) -> None:
        """Follow the new events."""
        for event in events:
            kind = event.kind
            if type(kind) is BoxCreated:
                continue
            if type(kind) is Note:
                self._apply_note(event)
            elif type(kind) is BoxRetired and kind.box_id in self.exchanges:
                self._release(event.id, [kind.box_id])
            elif isinstance(kind, BoxChange):
                self._bring_back(event.id, kind.box_id)
            elif type(kind) is ToolInvoked and kind.invocation_id is not None:
                self._callers[kind.invocation_id] = box_named_in(kind.arguments) or 0
            elif type(kind) is ToolCompleted:
                caller = self._callers.pop(kind.invocation_id or "", 0)
                # A result that comes this late would be dropped if its call stayed folded.
                if isinstance(kind.outcome, dict) and not kind.outcome.keys() & {
                    "recovered",
                    "retired",
                }:
                    self._bring_back(event.id, caller)

    def _apply_note(self, event: Event) -> None:
        if compacted := Compacted.found_in(event.kind):
            self._fold(event.id, compacted)
        elif CompactionUndone.found_in(event.kind) and self._stack:
            undone = self._stack.pop()
            boxes = [
                it
                for exchange in undone.event.exchanges
                for it in exchange
                if self.exchanges.get(it) is exchange
            ]
            self._moves.append((event.id, [undone.last, *(it.last for it in self._stack[-1:])]))
            self._release(event.id, boxes)
        elif (pin := BoxPinned.found_in(event.kind)) and pin.pinned:
            self._bring_back(event.id, pin.box_id)

    def _fold(self, event_id: EventId, compacted: Compacted) -> None:
        boxes = []
        for exchange in compacted.exchanges:
            known = [it for it in exchange if it < event_id and it in self.ledger.boxes]
            self.exchanges.update(dict.fromkeys(known, exchange))
            boxes += known
        if self.exchanges:
            span = [*boxes, *((old.first, old.last) if (old := self.current) else ())]
            self._stack.append(ActiveFold(event_id, compacted, min(span), max(span)))
            self._moves.append((event_id, [*boxes, *(it.last for it in self._stack[-2:])]))

    def _bring_back(self, event_id: EventId, box_id: BoxId) -> None:
        if exchange := self.exchanges.get(box_id):
            self._release(event_id, [it for it in exchange if self.exchanges.get(it) is exchange])

    def _release(self, event_id: EventId, boxes: list[BoxId]) -> None:
        for box_id in boxes:
            del self.exchanges[box_id]
        if not self.exchanges:
            boxes += (fold.last for fold in self._stack[-1:])
            self._stack.clear()
        self._moves.append((event_id, boxes))
