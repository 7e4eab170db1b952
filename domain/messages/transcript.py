"""The boxes in the model input as messages, kept up to date without being rebuilt."""

from bisect import bisect_left, bisect_right
from itertools import chain
from operator import itemgetter
from typing import Self

from kcode_session_history.domain.chatend.events import (
    BoxChange,
    BoxCreated,
    BoxRenamed,
    Event,
    ToolCompleted,
    ToolInvoked,
    box_named_in,
)
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Box, Ledger, View
from kcode_session_history.domain.chatend.views.folds import Folds
from kcode_session_history.domain.messages import packing
from kcode_session_history.domain.messages.conversation import Conversation, EventResult
from kcode_session_history.domain.messages.entries import Entry, Words
from kcode_session_history.domain.messages.parts import REASONING, Result, Text, json_text
from kcode_session_history.domain.messages.unpacking import (
    added_message,
    entry_of,
    first_content,
    short_body,
)

TOOL_INSTANCE = "provider-messages"
"""The `tool_instance` of the tool events, and of the result boxes, that messages make."""


class Transcript(View):
    """The active boxes that are not folded. A box is read again only after an event names it."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.entries: dict[BoxId, Entry] = {}
        """The entries, in the order in which their boxes were made."""
        self.summary: Words | None = None
        """The summary of the folded boxes. It has the ID of the last one, which gives its place."""
        self._callers: dict[str, BoxId] = {}
        self.outcomes: dict[tuple[BoxId, str], EventResult] = {}
        """The results of the calls that an event closed, by the caller's box and the call's ID."""
        self._changes: list[tuple[EventId, BoxId]] = []
        """For each event, the oldest box that it or any later event changed. Both ascend."""
        self._conversation: Conversation | None = None

    def branch(self, ledger: Ledger) -> Self:
        """Copy the entries, but not the conversation, whose turns change as it grows."""
        twin = super().branch(ledger)
        twin.forget_conversation()
        return twin

    def forget_conversation(self) -> None:
        """Make the next `conversation` start afresh."""
        self._conversation = None

    def conversation(self) -> Conversation:
        """Return the entries and the summary, grouped into turns."""
        if self._conversation is None:
            conversation = Conversation(self.outcomes, self._changed_before)
            for entry in self.with_summary():
                conversation.append(entry)
            self._conversation = conversation
        return self._conversation

    def with_summary(self) -> list[Entry]:
        """List the entries, with the summary in its place."""
        entries = list(self.entries.values())
        if self.summary:
            place = bisect_right(entries, self.summary.box_id, key=lambda entry: entry.box_id)
            # A message that stays may be a result, which the summary must not part from its call.
            while place < len(entries) and entries[place].role == "tool":
                place += 1
            entries.insert(place, self.summary)
        return entries

    def apply(self, events: list[Event]) -> None:
        """Read again the boxes that the new events name."""
        folds, touched = self.ledger.view(Folds), []
        changes = [(at, min(boxes)) for at, boxes in folds.moved_after(self.position) if boxes]
        for event in events:
            kind = event.kind
            if type(kind) is BoxCreated:
                touched.append(kind.box_id)
            elif isinstance(kind, BoxChange):
                touched.append(kind.box_id)
                if self._alters_message(kind):
                    changes.append((event.id, kind.box_id))
            elif type(kind) is ToolInvoked or type(kind) is ToolCompleted:
                self._note_call(event.id, kind)
        for change in sorted(changes):
            del self._changes[bisect_left(self._changes, change[1], key=itemgetter(1)) :]
            self._changes.append(change)
        if changes:
            fold, self._conversation = folds.current, None
            self.summary = Words(fold.last, "user", fold.text) if fold and fold.text else None
            moved = (boxes for _, boxes in folds.moved_after(self.position))
            touched = sorted({*touched, *chain.from_iterable(moved)})
        for box_id in touched:
            if box_id > self.position or changes:
                self._read(self.ledger.boxes[box_id], folds)
        if changes:
            self.entries = dict(sorted(self.entries.items(), key=itemgetter(0)))

    def _alters_message(self, change: BoxChange) -> bool:
        """A rename shows only in the heading of a plain box."""
        box = self.ledger.boxes[change.box_id]
        has_heading = box.owner.kind in ("controller", "tool") and not packing.record_of(
            first_content(self.ledger, box)
        )
        return type(change) is not BoxRenamed or has_heading

    def _read(self, box: Box, folds: Folds) -> None:
        if box.phase == "retired" or box.id in folds.exchanges:
            self.entries.pop(box.id, None)
            return
        is_new = box.id not in self.entries
        entry = self.entries[box.id] = entry_of(self.ledger, box, short_body(box))
        if entry.format == "openai-responses" and entry.role == "assistant":
            entry.after_reasoning = self._reasoning_before(box.id)
        if self._conversation and is_new:
            self._conversation.append(entry)

    def _reasoning_before(self, box_id: BoxId) -> BoxId | None:
        boxes = self.ledger.boxes
        previous = next((boxes[it] for it in range(box_id - 1, 0, -1) if it in boxes), None)
        if previous and (content := first_content(self.ledger, previous)).text == "[reasoning]":
            message = added_message(previous.id, content)
            if message and message.format == "openai-responses" and REASONING in message.parts:
                return previous.id
        return None

    def _changed_before(self, box_id: BoxId) -> bool:
        """Tell whether a box, or any before it, has changed since it was made."""
        later = bisect_right(self._changes, box_id, key=itemgetter(0))
        return later < len(self._changes) and self._changes[later][1] <= box_id

    def _note_call(self, event_id: EventId, kind: ToolInvoked | ToolCompleted) -> None:
        if kind.tool_instance != TOOL_INSTANCE or (call_id := kind.invocation_id) is None:
            return
        if isinstance(kind, ToolInvoked):
            if (box_id := box_named_in(kind.arguments)) is not None:
                self._callers[call_id] = box_id
                if self.outcomes.pop((box_id, call_id), None):
                    self._conversation = None
        elif (caller := self._callers.pop(call_id, None)) and box_named_in(kind.outcome) is None:
            self.outcomes[caller, call_id] = EventResult(event_id, _result(call_id, kind.outcome))
            self._conversation = None


def _result(call_id: str, outcome: object) -> Result:
    fields = outcome if isinstance(outcome, dict) else {}
    said = fields.get("result", outcome)
    text = said if isinstance(said, str) else json_text(said)
    return Result(call_id, (), [Text(text)], ok=fields.get("ok") is not False)
