"""What is sent to a provider: every entry in one format, and each call with its result."""

import marshal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_json

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.json_values import thaw
from kcode_session_history.domain.messages.formats import DIALECTS
from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Media,
    Part,
    Reading,
    Result,
    Text,
    flattened,
    holder,
)
from kcode_session_history.domain.messages.transcript import Entry, Transcript


@dataclass(slots=True)
class Rendition:
    """An entry in one format. `size` is its bytes as JSON, but for those of its `media`."""

    format: str
    items: list[Item]
    size: int
    media: int


@dataclass(slots=True)
class _Turn:
    """A message, or the messages of one reply, and the results that must come right after."""

    entries: list[Entry]
    results: list[Entry] = field(default_factory=list)


def rendition(entry: Entry, format: str) -> Rendition:
    """Give an entry in a format."""
    known: Rendition | None = entry.rendition
    if known is None or known.format != format:
        known = entry.rendition = _render(entry, format)
    return known


def _render(entry: Entry, format: str) -> Rendition:
    role, parts = entry.reading.role, entry.reading.parts
    text = parts[0].text if len(parts) == 1 and type(parts[0]) is Text else None
    if entry.format == format:
        items = [entry.item] if isinstance(entry.item, dict) else []
    elif text and not text.isspace() and role in ("user", "assistant"):
        items = [{"role": role, "content": text}]  # the commonest case, and the same in each format
    else:
        items = DIALECTS[format].write(entry.reading)
    sent = Rendition(format, items, len(to_json(items)) - 1 if items else 0, 0)
    if text is None and Media in map(type, flattened(parts)):
        for item in items:
            for part in flattened(DIALECTS[format].read(item).parts):
                if isinstance(part, Media):
                    sent.size -= len(part.data or part.url)
                    sent.media += 1
    return sent


class Export:
    """The entries that are sent in a format, up to a box if one is given."""

    def __init__(self, transcript: Transcript, format: str, until: BoxId | None = None) -> None:
        self.format = format
        self.partners: dict[BoxId, BoxId] = {}
        """The two halves of each call to a built-in tool, which lose their kind when shortened."""
        self._turns: list[_Turn] = []
        self._outcomes = transcript.outcomes
        self._waiting: dict[tuple[str, bool], tuple[Entry, Call, _Turn]] = {}
        self._used_ids: set[str] = set()
        self._alone: dict[BoxId, list[Part]] = defaultdict(list)
        self._new_ids: dict[BoxId, dict[str, str]] = defaultdict(dict)
        entries: Iterable[Entry] = transcript.entries.values()
        self._arrange(entries if until is None else (e for e in entries if e.box_id <= until))
        for waiting in self._waiting.values():
            self._give_up(*waiting)
        if self._alone or self._new_ids:
            self._mend()

    def entries(self) -> Iterator[Entry]:
        """Go through what is sent. A result that has no box of its own has the box ID 0."""
        for turn in self._turns:
            yield from turn.entries
            yield from turn.results

    def messages(self) -> list[Item]:
        """Give the messages, as copies."""
        format, messages = self.format, []
        for turn in self._turns:
            reply = [item for entry in turn.entries for item in rendition(entry, format).items]
            if reply and (turn.results or len(reply) > 1):
                results = [item for e in turn.results for item in rendition(e, format).items]
                converted = all(entry.format not in (format, None) for entry in turn.entries)
                reply = DIALECTS[format].join(reply, results, converted)
            messages += reply
        copies: list[Item] = marshal.loads(marshal.dumps(messages))
        return copies

    def _arrange(self, entries: Iterable[Entry]) -> None:
        turns, reply = self._turns, None
        for entry in entries:
            reading = entry.reading
            if reading.role == "assistant":
                if reply is None:
                    turns.append(reply := _Turn([]))
                reply.entries.append(entry)
                for part in reading.parts:
                    if type(part) is Call:
                        self._open(entry, part, reply)
                continue
            reply = None
            results = [part for part in reading.parts if type(part) is Result]
            asked = self._close(entry, results) if results else None
            # Only the Responses API lets anything come between a call and its result.
            if asked and self.format != "openai-responses":
                asked.results.append(entry)
            else:
                turns.append(_Turn([entry]))

    def _open(self, entry: Entry, call: Call, turn: _Turn) -> None:
        key = (call.id, call.portable)
        if earlier := self._waiting.get(key):
            self._give_up(*earlier)
        self._waiting[key] = (entry, call, turn)

    def _close(self, entry: Entry, results: list[Result]) -> _Turn | None:
        """Match a message's results to the calls of one reply, and give that reply."""
        asked = None
        for result in results:
            waiting = self._waiting.get(key := (result.id, result.portable))
            if waiting is None or (asked or waiting[2]) is not waiting[2]:
                self._alone[entry.box_id].append(result)
                continue
            caller, _, asked = self._waiting.pop(key)
            if not result.portable:
                self.partners |= {caller.box_id: entry.box_id, entry.box_id: caller.box_id}
            elif (new_id := self._unique_id(caller, result.id)) != result.id:
                self._new_ids[entry.box_id][result.id] = new_id
        return asked

    def _give_up(self, entry: Entry, call: Call, turn: _Turn) -> None:
        """Deal with a call that no message answers: an event may have, as repair does."""
        outcome = self._outcomes.get((entry.box_id, call.id))
        # The older function calls of Chat Completions take no tool message.
        if outcome and call.portable and call.path != ("function_call",):
            outcome = replace(outcome, id=self._unique_id(entry, call.id))
            turn.results.append(Entry(0, Reading("tool", [outcome])))
        else:
            self._alone[entry.box_id].append(call)

    def _unique_id(self, caller: Entry, call_id: str) -> str:
        """Some models use an ID again in each turn. Converted calls get one each."""
        if call_id in self._used_ids and caller.format != self.format:
            self._new_ids[caller.box_id][call_id] = call_id = f"{call_id}_{caller.box_id}"
        self._used_ids.add(call_id)
        return call_id

    def _mend(self) -> None:
        """Take out the halves that are alone, and the reasoning that led only to them."""
        previous: list[Entry] = []
        for turn in self._turns:
            kept, lost = [], False
            for entry in turn.entries:
                if mended := self._mended(entry):
                    kept.append(mended)
                lost = mended is None
            for entries in (kept, previous) if lost and not kept else (kept,) if lost else ():
                while entries and entries[-1].is_reasoning:
                    entries.pop()
            turn.entries = previous = kept
            turn.results = [mended for entry in turn.results if (mended := self._mended(entry))]

    def _mended(self, entry: Entry) -> Entry | None:
        alone, new_ids = self._alone.get(entry.box_id, ()), self._new_ids.get(entry.box_id, {})
        if not alone and not new_ids:
            return entry
        gone = set(map(id, alone))
        parts = [part for part in entry.reading.parts if id(part) not in gone]
        if all(part is REASONING or (type(part) is Text and not part.text) for part in parts):
            return None
        if entry.format == self.format and not new_ids:
            item = _without(entry.item, alone)
            return Entry(entry.box_id, DIALECTS[self.format].read(item), self.format, item)
        parts = [
            replace(part, id=new_ids.get(part.id, part.id))
            if isinstance(part, Call | Result)
            else part
            for part in parts
        ]
        return Entry(entry.box_id, Reading(entry.reading.role, parts), "converted")


def request(messages: list[Item], format: str) -> dict[str, Any]:
    """Put messages under the keywords that a provider's SDK takes them by."""
    if format != "anthropic":
        return {"input" if format == "openai-responses" else "messages": messages}
    system: list[Item] = []
    count = next((n for n, m in enumerate(messages) if m.get("role") != "system"), len(messages))
    for content in (message.get("content") for message in messages[:count]):
        system += content if isinstance(content, list) else [{"type": "text", "text": content}]
    return ({"system": system} if system else {}) | {"messages": messages[count:]}


def _without(item: Item, parts: Iterable[Part]) -> Item:
    rest: Item = thaw(item)
    paths = [part.path for part in parts if isinstance(part, Call | Result)]
    for path in sorted(paths, reverse=True):
        del holder(rest, path)[path[-1]]
    if rest.get("tool_calls") == []:
        del rest["tool_calls"]
    return rest
