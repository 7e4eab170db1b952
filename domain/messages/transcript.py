"""The active boxes as messages, kept up to date without rebuilding them.

A box is worked out again only after an event names it, and only when somebody reads.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Reversible
from functools import partial
from itertools import islice, product
from operator import call
from typing import Any, TypeVar, cast

from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.boxes import BoxContent
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Box, Ledger, View
from kcode_session_history.domain.chatend.projection import hydrated_body, shown_body
from kcode_session_history.domain.messages import packing
from kcode_session_history.domain.messages.entries import Entry, Message, Words
from kcode_session_history.domain.messages.formats import dialects, openai_responses
from kcode_session_history.domain.messages.formats.dialects import MessageFormat
from kcode_session_history.domain.messages.parts import Result, Text, json_text

T = TypeVar("T")

TOOL_INSTANCE = "provider-messages"
"""The `tool_instance` of the tool events, and of the result boxes, that messages make."""

_CONTAINERS = (dict, list)
_ROLES = {"system": "system", "kennedy": "assistant"}


def _records_of_words() -> Iterator[tuple[str, tuple[str, str]]]:
    for format, role in product(dialects.DIALECTS, ("system", "user", "assistant")):
        item = {"role": role, "content": ""}
        yield packing.pack(item, format, dialects.read(item, format))[1], (format, role)


# A message that is only a role and a text is known by its record, which then needs no parsing.
_WORDS = dict(_records_of_words())


class Transcript(View):
    """One ledger's entries, in the order in which their boxes were made."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.entries: dict[BoxId, Entry] = {}
        self.outcomes: dict[tuple[BoxId, str], Result] = {}
        """The results of the calls that an event closed with no message, by box and call ID."""
        self._hides_reasoning = False
        self._copiers: dict[BoxId, Any] = {}
        """What copies each stored message. One is made when it is first needed."""
        self._uncopied: set[BoxId] = set()
        self._callers: dict[str, BoxId] = {}

    def items(self, last: int | None = None) -> list[Any]:
        """Copy the stored messages."""
        wanted = self._uncopied.intersection(self.box_ids(last)) if last else self._uncopied
        for box_id in wanted:
            self._copiers[box_id] = _copier(self.entries[box_id].item)
        self._uncopied -= wanted
        return list(map(call, _newest(self._copiers.values(), last)))

    def box_ids(self, last: int | None = None) -> list[BoxId]:
        """List the boxes of the stored messages."""
        return list(_newest(self._copiers.keys(), last))

    def newest_format(self) -> MessageFormat | None:
        """Give the format of the newest message, if that is one of the three."""
        names = (self.entries[box_id].format for box_id in self.box_ids(1))
        return next(
            (cast(MessageFormat, name) for name in names if name in dialects.DIALECTS), None
        )

    def apply(self, events: list[Event]) -> None:
        """Work out again the boxes that the new events name."""
        touched: dict[BoxId, None] = {}
        for event in events:
            kind = event.kind
            if type(kind) is kinds.BoxCreated or isinstance(kind, kinds.BoxChange):
                touched[kind.box_id] = None
            elif type(kind) is kinds.ToolInvoked or type(kind) is kinds.ToolCompleted:
                self._note_call(kind)
        # A new entry is only unlinked after one that is, so an append rarely walks the others.
        newest = _newest(self.entries.values(), 1 if touched else 0)
        relink = any(entry.hides_reasoning or entry.unlinked for entry in newest)
        for box in map(self.ledger.boxes.__getitem__, touched):
            if old := self.entries.get(box.id):
                relink = self._hides_reasoning or relink
            if box.phase != "retired":
                relink |= self._put(self._entry(box)).hides_reasoning
            elif old:
                del self.entries[box.id]
                self._copiers.pop(box.id, None)
                self._uncopied.discard(box.id)
        if relink:
            self._relink()

    def _put(self, entry: Entry) -> Entry:
        self.entries[entry.box_id] = entry
        if entry.format is not None:
            self._copiers[entry.box_id] = None
            self._uncopied.add(entry.box_id)
        return entry

    def _entry(self, box: Box) -> Entry:
        entry = self._message(box)
        if entry is None:
            owner = box.owner.kind
            heading = f"[{box.name}]\n" if owner in ("controller", "tool") else ""
            return Words(box.id, _ROLES.get(owner, "user"), shown_body(box), None, heading)
        return entry if box.compact is None else entry.shortened(shown_body(box))

    def _message(self, box: Box) -> Entry | None:
        """Read a box's message. Only its first content decides whether a box is a message.

        An update with a record of its own replaces the message. Any other keeps the first shape.
        """
        first = self.ledger.events[box.id - 1].kind
        assert isinstance(first, kinds.BoxCreated)
        message = _read_message(box, first.content)
        if message and packing.record_of(box.content) != packing.record_of(first.content):
            return _read_message(box, box.content) or message
        return message

    def _relink(self) -> None:
        """Take the IDs off the items that came with hidden reasoning, and give back the others'."""
        hidden = self._hides_reasoning = False
        for entry in list(self.entries.values()):
            follows = entry.format == "openai-responses" and entry.role == "assistant"
            if entry.hides_reasoning:
                hidden = self._hides_reasoning = True
            elif entry.unlinked != (hidden := hidden and follows and not entry.is_reasoning):
                linked = self._put(self._entry(self.ledger.boxes[entry.box_id]))
                if hidden:
                    item = openai_responses.unlinked(linked.item)
                    loose = Message(entry.box_id, openai_responses.read(item), entry.format, item)
                    loose.unlinked = True
                    self._put(loose)

    def _note_call(self, kind: kinds.ToolInvoked | kinds.ToolCompleted) -> None:
        if kind.tool_instance != TOOL_INSTANCE or (call_id := kind.invocation_id) is None:
            return
        if isinstance(kind, kinds.ToolInvoked):
            if (box_id := box_named_in(kind.arguments)) is not None:
                self._callers[call_id] = box_id
                self.outcomes.pop((box_id, call_id), None)
        elif (caller := self._callers.pop(call_id, None)) and box_named_in(kind.outcome) is None:
            self.outcomes[caller, call_id] = _result(call_id, kind.outcome)


def _read_message(box: Box, content: BoxContent) -> Entry | None:
    """Put a box's text into the message that some content describes, if it describes one."""
    if (record := packing.record_of(content)) is None:
        return None
    text = hydrated_body(box)
    if words := _WORDS.get(record):
        return Words(box.id, words[1], text, words[0])
    try:
        format, item = packing.unpack(content.text, record)
    except ValueError:
        return None
    if text != content.text:
        try:
            edited = packing.unpack_edited(text, content.text, record)
        except (ValueError, LookupError, TypeError):
            edited = None
        if edited is None:
            return Message(box.id, dialects.read(item, format), format, item).shortened(text)
        item = edited
    return Message(box.id, dialects.read(item, format), format, item)


def _newest(values: Reversible[T], count: int | None) -> Iterable[T]:
    if count is None:
        return values
    return reversed(list(islice(reversed(values), min(count, sys.maxsize))))


def _copier(value: Any) -> Callable[[], Any]:
    """Prepare a deep copy that visits only the containers. For a flat one, no Python code runs."""
    if type(value) not in _CONTAINERS:
        return lambda: value
    members = value.items() if type(value) is dict else enumerate(value)
    nested = {key: _copier(member) for key, member in members if type(member) in _CONTAINERS}
    return partial(_copy, value, nested) if nested else value.copy


def _copy(value: Any, nested: dict[Any, Callable[[], Any]]) -> Any:
    copy = value.copy()
    for key in nested:
        copy[key] = nested[key]()
    return copy


def box_named_in(value: object) -> BoxId | None:
    """Return the box that a tool event's arguments or outcome point to."""
    box_id = value.get("boxId") if isinstance(value, dict) else None
    return box_id if isinstance(box_id, int) else None


def _result(call_id: str, outcome: object) -> Result:
    fields = outcome if isinstance(outcome, dict) else {}
    said = fields.get("result", outcome)
    text = said if isinstance(said, str) else json_text(said)
    return Result(call_id, (), [Text(text)], ok=fields.get("ok") is not False)
