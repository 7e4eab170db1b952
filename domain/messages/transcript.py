"""The boxes in the model input as messages, kept up to date without being rebuilt."""

from bisect import bisect_left, bisect_right
from itertools import chain, takewhile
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
from kcode_session_history.domain.messages.entries import Entry, Words, is_reasoning
from kcode_session_history.domain.messages.parts import Call, Other, Result, Text, json_text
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
        """The summary of the folded boxes. Its `box_id` is the ID that it stands after."""
        self._folded_at: EventId = 0
        self._callers: dict[str, BoxId] = {}
        self.outcomes: dict[tuple[BoxId, str], EventResult] = {}
        """The results of the calls that an event closed, by the caller's box and the call's ID."""
        self._changes: list[tuple[EventId, BoxId]] = []
        """For each event, the oldest box that it or any later event changed. Both ascend."""
        self._conversation: Conversation | None = None

    def branch(self, ledger: Ledger) -> Self:
        """Copy the entries, but not the conversation, whose turns change as it grows."""
        twin = super().branch(ledger)
        vars(twin).update(_conversation=None)
        return twin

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
            entries.insert(place, self.summary)
        return entries

    def apply(self, events: list[Event]) -> None:
        """Read again the boxes that the new events name."""
        folds = self.ledger.view(Folds)
        moves = [(at, boxes) for at, boxes in folds.moved_after(self.position) if boxes]
        changes = [(at, min(boxes)) for at, boxes in moves]
        named: list[BoxId] = []
        for event in events:
            kind = event.kind
            if type(kind) is BoxCreated:
                named.append(kind.box_id)
            elif isinstance(kind, BoxChange) and self._alters_message(kind):
                named.append(kind.box_id)
                changes.append((event.id, kind.box_id))
            elif caller := self._note_call(event):
                # A result that an event gives or takes back stands just after its caller.
                changes.append((event.id, caller + 1))
        if changes:
            self._note_changes(changes)
            self._read_again({*named, *chain.from_iterable(boxes for _, boxes in moves)}, folds)
        else:
            for box_id in named:
                self._read(self.ledger.boxes[box_id], folds)

    def _note_changes(self, changes: list[tuple[EventId, BoxId]]) -> None:
        for change in sorted(changes):
            del self._changes[bisect_left(self._changes, change[1], key=itemgetter(1)) :]
            self._changes.append(change)

    def _read_again(self, box_ids: set[BoxId], folds: Folds) -> None:
        fold, self._conversation = folds.current, None
        self._folded_at = fold.event_id if fold else 0
        for box_id in box_ids:
            self._read(self.ledger.boxes[box_id], folds)
        self.entries = dict(sorted(self.entries.items(), key=itemgetter(0)))
        self.summary = None
        if fold and fold.text:
            stayed = [entry for entry in self.entries.values() if entry.box_id < fold.event_id]
            self.summary = Words(_summary_place(stayed, fold.last), "user", fold.text)

    def _alters_message(self, change: BoxChange) -> bool:
        """Tell whether a change shows. A new name does only in the heading of a plain box."""
        if type(change) is not BoxRenamed:
            return True
        box = self.ledger.boxes[change.box_id]
        is_plain = packing.record_of(first_content(self.ledger, box)) is None
        return is_plain and box.owner.kind in ("controller", "tool")

    def _read(self, box: Box, folds: Folds) -> None:
        if box.phase == "retired" or box.id in folds.exchanges:
            self.entries.pop(box.id, None)
            return
        entry = self.entries[box.id] = entry_of(self.ledger, box, short_body(box))
        if entry.format == "openai-responses" and entry.role == "assistant":
            entry.after_reasoning = self._reasoning_before(box.id)
        if self._conversation:
            self._conversation.append(entry)

    def _reasoning_before(self, box_id: BoxId) -> BoxId | None:
        """Return the box that came just before another, if it was a reasoning item in use."""
        boxes = self.ledger.boxes
        previous = next((boxes[it] for it in range(box_id - 1, 0, -1) if it in boxes), None)
        if previous is None or (not previous.active and previous.occurrences[-1] < box_id):
            return None
        content = first_content(self.ledger, previous)
        message = added_message(previous.id, content) if content.text == "[reasoning]" else None
        is_item = message and message.format == "openai-responses" and is_reasoning(message)
        return previous.id if is_item else None

    def _changed_before(self, box_id: BoxId) -> bool:
        """Tell whether a box, or any before it, has changed since it was made."""
        if self.summary and self.summary.box_id < box_id < self._folded_at:
            return True
        later = bisect_right(self._changes, box_id, key=itemgetter(0))
        return later < len(self._changes) and self._changes[later][1] <= box_id

    def _note_call(self, event: Event) -> BoxId | None:
        """Follow a call. Return its caller's box if the event gives or takes back its result."""
        kind = event.kind
        if type(kind) is not ToolInvoked and type(kind) is not ToolCompleted:
            return None
        if kind.tool_instance != TOOL_INSTANCE or (call_id := kind.invocation_id) is None:
            return None
        if isinstance(kind, ToolInvoked):
            if (caller := box_named_in(kind.arguments)) is None:
                return None
            self._callers[call_id] = caller
            return caller if self.outcomes.pop((caller, call_id), None) else None
        caller = self._callers.pop(call_id, None)
        if caller is None or box_named_in(kind.outcome) is not None:
            return None
        self.outcomes[caller, call_id] = EventResult(event.id, _result(call_id, kind.outcome))
        return caller


def _summary_place(stayed: list[Entry], last_folded: BoxId) -> BoxId:
    """Return the ID that a summary stands after: the last folded box's, unless that parts a call.

    It comes after the results that stayed, and before a server's tool that is still at work.
    """
    later = [entry for entry in stayed if entry.box_id > last_folded]
    parts = (part for entry in later if entry.format == "anthropic" for part in entry.parts)
    needed = {part.needs for part in parts if isinstance(part, Call | Other) and part.needs}
    for entry in stayed[: len(stayed) - len(later)] if needed else ():
        if any(type(part) is Other and part.gives in needed for part in entry.parts):
            return entry.box_id - 1
    results = takewhile(lambda entry: entry.role == "tool", later)
    return max((entry.box_id for entry in results), default=last_folded)


def _result(call_id: str, outcome: object) -> Result:
    fields = outcome if isinstance(outcome, dict) else {}
    said = fields.get("result", outcome)
    text = said if isinstance(said, str) else json_text(said)
    return Result(call_id, (), [Text(text)], ok=fields.get("ok") is not False)
