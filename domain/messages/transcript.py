"""The active boxes as messages, kept up to date without rebuilding them.

A box is worked out again only after an event names it, and only when somebody reads.
"""

import marshal
import sys
from collections.abc import Callable, Iterable, Iterator, Reversible
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import call
from typing import Any, TypeVar, cast

from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.aggregate import Aggregate
from kcode_session_history.domain.chatend.evolve import Box, Ledger
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.projection import hydrated_body, shown_body
from kcode_session_history.domain.messages import formats, openai_responses, stored
from kcode_session_history.domain.messages.formats import MessageFormat
from kcode_session_history.domain.messages.parts import REASONING, Reading, Result, Text, json_text

T = TypeVar("T")

TOOL_INSTANCE = "provider-messages"
"""The `tool_instance` of the tool events, and of the result boxes, that messages make."""

_ROLES = {"system": "system", "kennedy": "assistant"}


@dataclass(slots=True)
class Entry:
    """One box as it is shown now. `item` is never changed, and only copies are handed out."""

    box_id: BoxId
    reading: Reading
    format: str | None = None
    """`None` for a plain box, which has no item."""
    item: Any = None
    heading: str = ""
    """What a plain box's text starts with."""
    hides_reasoning: bool = False
    """Whether this stands in for a reasoning item."""
    unlinked: bool = False
    """Whether this came with a reasoning item that is now hidden."""
    rendition: Any = None
    """The form in which it was last exported."""

    def shortened(self, body: str) -> "Entry":
        """Give this entry as it would be with a short body."""
        if self.format is None:
            reading = Reading(self.reading.role, [Text(self.heading + body)])
            return Entry(self.box_id, reading, heading=self.heading)
        dialect = formats.DIALECTS.get(self.format)
        if dialect is None or not isinstance(self.item, dict):
            return self
        item = dialect.shorten(self.item, self.reading, body)
        return Entry(self.box_id, dialect.read(item), self.format, item, "", self.is_reasoning)

    @property
    def is_reasoning(self) -> bool:
        """Whether this is a reasoning item of the Responses API."""
        parts = self.reading.parts
        return self.format == "openai-responses" and bool(parts) and parts[0] is REASONING


class Transcript:
    """One ledger's entries, in the order in which their boxes were made."""

    def __init__(self, ledger: Ledger) -> None:
        self.entries: dict[BoxId, Entry] = {}
        self.outcomes: dict[tuple[BoxId, str], Result] = {}
        """The results of the calls that an event closed with no message, by box and call ID."""
        self._ledger = ledger
        self._seen = 0
        self._hides_reasoning = False
        self._copiers: dict[BoxId, Callable[[], Any]] = {}
        self._callers: dict[str, BoxId] = {}

    def items(self, last: int | None = None) -> list[Any]:
        """Copy the stored messages."""
        return list(map(call, _newest(self._copiers.values(), last)))

    def box_ids(self, last: int | None = None) -> list[BoxId]:
        """List the boxes of the stored messages."""
        return list(_newest(self._copiers.keys(), last))

    def newest_format(self) -> MessageFormat | None:
        """Give the format of the newest message, if that is one of the three."""
        names = (self.entries[box_id].format for box_id in self.box_ids(1))
        return next((cast(MessageFormat, name) for name in names if name in formats.DIALECTS), None)

    def catch_up(self) -> None:
        """Take in the ledger's new events."""
        touched: dict[BoxId, None] = {}
        for event in self._ledger.events[self._seen :]:
            kind = event.kind
            if type(kind) is kinds.BoxCreated or isinstance(kind, kinds.BoxChange):
                touched[kind.box_id] = None
            elif isinstance(kind, kinds.ToolInvoked | kinds.ToolCompleted):
                self._note_call(kind)
        # A new entry is only unlinked after one that is, so an append rarely walks the others.
        newest = _newest(self.entries.values(), 1 if touched else 0)
        relink = any(entry.hides_reasoning or entry.unlinked for entry in newest)
        for box in map(self._ledger.boxes.__getitem__, touched):
            if old := self.entries.get(box.id):
                relink = self._hides_reasoning or relink
            if box.active:
                relink |= self._put(self._entry(box)).hides_reasoning
            elif old:
                del self.entries[box.id]
                self._copiers.pop(box.id, None)
        if relink:
            self._relink()
        self._seen = len(self._ledger.events)

    def _put(self, entry: Entry) -> Entry:
        self.entries[entry.box_id] = entry
        if entry.format is not None:
            self._copiers[entry.box_id] = _copier(entry.item)
        return entry

    def _entry(self, box: Box) -> Entry:
        entry = self._message(box)
        if entry is None:
            owner = box.owner.kind
            heading = f"[{box.name}]\n" if owner in ("controller", "tool") else ""
            reading = Reading(_ROLES.get(owner, "user"), [Text(heading + shown_body(box))])
            return Entry(box.id, reading, heading=heading)
        return entry if box.compact is None else entry.shortened(shown_body(box))

    def _message(self, box: Box) -> Entry | None:
        """Read a box's message. An update that brings only text keeps the first one's shape."""
        first = self._ledger.events[box.id - 1].kind
        assert isinstance(first, kinds.BoxCreated)
        content = first.content
        if (record := stored.record_of(content)) is None:
            return None
        if box.content is not content and stored.record_of(box.content) not in (None, record):
            content = box.content
            record = stored.record_of(content) or record
        text, format = hydrated_body(box), record["format"]
        try:
            item = stored.unpack(content.text, record)
            edited = item
            if text != content.text:
                edited = stored.unpack_edited(text, content.text, record)
        except (ValueError, LookupError, TypeError):
            return None
        if edited is None and text != content.text:
            return Entry(box.id, formats.read(item, format), format, item).shortened(text)
        return Entry(box.id, formats.read(edited, format), format, edited)

    def _relink(self) -> None:
        """Take the IDs off the items that came with hidden reasoning, and give back the others'."""
        hidden = self._hides_reasoning = False
        for entry in list(self.entries.values()):
            follows = entry.format == "openai-responses" and entry.reading.role == "assistant"
            if entry.hides_reasoning:
                hidden = self._hides_reasoning = True
            elif entry.unlinked != (hidden := hidden and follows and not entry.is_reasoning):
                linked = self._put(self._entry(self._ledger.boxes[entry.box_id]))
                if hidden:
                    item = openai_responses.unlinked(linked.item)
                    reading = openai_responses.read(item)
                    self._put(Entry(entry.box_id, reading, entry.format, item, unlinked=True))

    def _note_call(self, kind: kinds.ToolInvoked | kinds.ToolCompleted) -> None:
        if kind.tool_instance != TOOL_INSTANCE or (call_id := kind.invocation_id) is None:
            return
        match kind:
            case kinds.ToolInvoked(arguments={"boxId": int(box_id)}):
                self._callers[call_id] = box_id
                self.outcomes.pop((box_id, call_id), None)
            case kinds.ToolCompleted(outcome={"boxId": int()}):
                self._callers.pop(call_id, None)
            case kinds.ToolCompleted(outcome=outcome) if call_id in self._callers:
                self.outcomes[self._callers.pop(call_id), call_id] = _result(call_id, outcome)


@contextmanager
def transcript_of(aggregate: Aggregate) -> Iterator[Transcript]:
    """Use an aggregate's transcript, up to date, while no event can be applied."""
    with aggregate.lock:
        transcript = aggregate.derived.get(Transcript)
        if transcript is None:
            transcript = aggregate.derived[Transcript] = Transcript(aggregate.ledger)
        transcript.catch_up()
        yield transcript


def _newest(values: Reversible[T], count: int | None) -> Iterable[T]:
    if count is None:
        return values
    return reversed(list(islice(reversed(values), min(count, sys.maxsize))))


def _copier(item: Any) -> Callable[[], Any]:
    """Choose the cheapest way to a deep copy. Both run no Python code."""
    if type(item) is dict and {dict, list}.isdisjoint(map(type, item.values())):
        return item.copy
    return partial(marshal.loads, marshal.dumps(item))


def _result(call_id: str, outcome: object) -> Result:
    fields = outcome if isinstance(outcome, dict) else {}
    said = fields.get("result", outcome)
    text = said if isinstance(said, str) else json_text(said)
    return Result(call_id, (), [Text(text)], ok=fields.get("ok") is not False)
