"""What is sent to a provider: every entry in one format, and each call with its result."""

import marshal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.json_values import thaw
from kcode_session_history.domain.messages.entries import Entry, Message
from kcode_session_history.domain.messages.formats import dialects
from kcode_session_history.domain.messages.formats.dialects import DIALECTS
from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Part,
    Reading,
    Result,
    Text,
    holder,
)
from kcode_session_history.domain.messages.transcript import Transcript

_Turn: TypeAlias = int
"""The index of a message, or of the messages of one reply."""


class Export:
    """The entries that are sent in a format, up to a box if one is given."""

    def __init__(self, transcript: Transcript, format: str, until: BoxId | None = None) -> None:
        self.format = format
        self.partners: dict[BoxId, BoxId] = {}
        """The two halves of each call to a built-in tool, which lose their kind when shortened."""
        self._turns: list[list[Entry]] = []
        self._results: dict[_Turn, list[Entry]] = defaultdict(list)
        """The results that must come right after a turn."""
        self._outcomes = transcript.outcomes
        self._waiting: dict[tuple[str, bool], tuple[Entry, Call, _Turn]] = {}
        self._used_ids: set[str] = set()
        self._alone: dict[BoxId, list[Part]] = defaultdict(list)
        self.new_ids: dict[BoxId, dict[str, str]] = defaultdict(dict)
        """The call IDs that are sent under another name, by box."""
        entries: Iterable[Entry] = transcript.entries.values()
        self._arrange(entries if until is None else (e for e in entries if e.box_id <= until))
        for waiting in self._waiting.values():
            self._give_up(*waiting)
        if self._alone or self.new_ids:
            self._mend()

    def entries(self) -> Iterator[Entry]:
        """Go through what is sent, in any order. A result with no box of its own has the ID 0."""
        return chain.from_iterable(chain(self._turns, self._results.values()))

    def messages(self) -> list[Item]:
        """Give the messages, as copies."""
        format, messages = self.format, []
        for turn, entries in enumerate(self._turns):
            reply = [item for entry in entries for item in entry.sent_as(format)]
            answers = self._results.get(turn, ())
            if reply and (answers or len(reply) > 1):
                results = [item for entry in answers for item in entry.sent_as(format)]
                converted = all(entry.format not in (format, None) for entry in entries)
                reply = DIALECTS[format].join(reply, results, converted)
            messages += reply
        copies: list[Item] = marshal.loads(marshal.dumps(messages))
        return copies

    def renamed(self, entry: Entry) -> Entry:
        """Give an entry with the call IDs that it is sent with."""
        if not (new_ids := self.new_ids.get(entry.box_id)) or not isinstance(entry, Message):
            return entry
        parts = [
            replace(part, id=new_ids.get(part.id, part.id))
            if isinstance(part, Call | Result)
            else part
            for part in entry.reading.parts
        ]
        return Message(entry.box_id, Reading(entry.role, parts), "converted")

    def _arrange(self, entries: Iterable[Entry]) -> None:
        turns, in_reply = self._turns, False
        for entry in entries:
            if entry.role == "assistant":
                if in_reply:
                    turns[-1].append(entry)
                else:
                    turns.append([entry])
                in_reply = True
                for part in entry.halves:
                    if type(part) is Call:
                        self._open(entry, part, len(turns) - 1)
                continue
            in_reply = False
            asked = self._close(entry) if entry.halves else None
            # Only the Responses API lets anything come between a call and its result.
            if asked is not None and self.format != "openai-responses":
                self._results[asked].append(entry)
            else:
                turns.append([entry])

    def _open(self, entry: Entry, call: Call, turn: _Turn) -> None:
        key = (call.id, call.portable)
        if earlier := self._waiting.get(key):
            # Of one reply's calls with one ID, the first result is the first call's.
            if earlier[2] == turn and (earlier[0].box_id, call.id) not in self._outcomes:
                self._alone[entry.box_id].append(call)
                return
            self._give_up(*earlier)
        self._waiting[key] = (entry, call, turn)

    def _close(self, entry: Entry) -> _Turn | None:
        """Match a message's results to the calls of one reply, and give that reply."""
        asked = None
        for result in entry.halves:
            waiting = self._waiting.get(key := (result.id, result.portable))
            if waiting is None or asked not in (None, waiting[2]):
                self._alone[entry.box_id].append(result)
                continue
            caller, _, asked = self._waiting.pop(key)
            if not result.portable:
                self.partners |= {caller.box_id: entry.box_id, entry.box_id: caller.box_id}
            elif (new_id := self._unique_id(caller, result.id)) != result.id:
                self.new_ids[entry.box_id][result.id] = new_id
        return asked

    def _give_up(self, entry: Entry, call: Call, turn: _Turn) -> None:
        """Deal with a call that no message answers: an event may have, as repair does."""
        outcome = self._outcomes.get((entry.box_id, call.id))
        # The older function calls of Chat Completions take no tool message.
        if outcome and call.portable and call.path != ("function_call",):
            outcome = replace(outcome, id=self._unique_id(entry, call.id))
            self._results[turn].append(Message(0, Reading("tool", [outcome])))
        else:
            self._alone[entry.box_id].append(call)

    def _unique_id(self, caller: Entry, call_id: str) -> str:
        """Give a converted call an ID that the API takes. Some models use one in every turn."""
        sent = call_id
        if caller.format != self.format:
            sent = dialects.call_id(call_id, self.format)
            if sent in self._used_ids:
                sent = dialects.call_id(f"{call_id}_{caller.box_id}", self.format)
            if sent != call_id:
                self.new_ids[caller.box_id][call_id] = sent
        self._used_ids.add(sent)
        return sent

    def _mend(self) -> None:
        """Take out the halves that are alone, and the reasoning that led only to them."""
        previous: list[Entry] = []
        for turn, originals in enumerate(self._turns):
            kept, lost = [], False
            for entry in originals:
                if mended := self._mended(entry):
                    kept.append(mended)
                lost = mended is None
            for entries in (kept, previous) if lost and not kept else (kept,) if lost else ():
                while entries and entries[-1].is_reasoning:
                    entries.pop()
            self._turns[turn] = previous = kept
        for results in self._results.values():
            results[:] = filter(None, map(self._mended, results))

    def _mended(self, entry: Entry) -> Entry | None:
        if not (alone := self._alone.get(entry.box_id)) or not isinstance(entry, Message):
            return self.renamed(entry)
        gone = set(map(id, alone))
        parts = [part for part in entry.reading.parts if id(part) not in gone]
        if all(part is REASONING or (type(part) is Text and not part.text) for part in parts):
            return None
        if entry.format == self.format and entry.box_id not in self.new_ids:
            item = _without(entry.item, alone)
            return Message(entry.box_id, DIALECTS[self.format].read(item), self.format, item)
        return self.renamed(Message(entry.box_id, Reading(entry.role, parts), "converted"))


def request(messages: list[Item], format: str) -> dict[str, Any]:
    """Put messages under the keywords that a provider's SDK takes them by."""
    if format != "anthropic":
        return {"input" if format == "openai-responses" else "messages": messages}
    system: list[Item] = []
    count = next((n for n, m in enumerate(messages) if m.get("role") != "system"), len(messages))
    for content in (message.get("content") for message in messages[:count]):
        if isinstance(content, list):
            system += content
        elif isinstance(content, str) and content.strip():  # the API refuses a blank block
            system.append({"type": "text", "text": content})
    return ({"system": system} if system else {}) | {"messages": messages[count:]}


def _without(item: Item, parts: Iterable[Part]) -> Item:
    rest: Item = thaw(item)
    paths = [part.path for part in parts if isinstance(part, Call | Result)]
    for path in sorted(paths, reverse=True):
        del holder(rest, path)[path[-1]]
    if rest.get("tool_calls") == []:
        del rest["tool_calls"]
    return rest
