"""Groups messages into turns, and links each part to the earlier one that it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.messages.entries import Entry, Words
from kcode_session_history.domain.messages.formats import openai_chat
from kcode_session_history.domain.messages.parts import Call, Other, Part, ProviderSummary, Result


class EventResult(NamedTuple):
    """The result of a call that an event closed, as repair or a denial does, with no message."""

    event_id: EventId
    result: Result


@dataclass(slots=True, eq=False)
class ModelTurn:
    """One reply of the model, and what follows it until the next. The first may have no reply."""

    number: int
    first_box: BoxId
    last_box: BoxId = 0
    reply: list[Entry] = field(default_factory=list)
    after: list[Entry] = field(default_factory=list)
    answers: list[Entry] = field(default_factory=list)
    """The messages with the results of its calls. A late one is in a later turn's `after`."""
    links: list["Link"] = field(default_factory=list)
    tied_to: "ModelTurn | None" = None
    """The oldest turn that a part of this one needs."""
    thinking_is_stale: bool = False
    """Whether an earlier turn has gained a result since this reply was made."""


@dataclass(slots=True, eq=False)
class Link:
    """A call, by a client's tool or by the server's own, and what answers it."""

    turn: ModelTurn
    caller: Entry
    part: Call | Other
    is_repeat: bool = False
    """Whether an earlier call has the same ID."""
    is_twin: bool = False
    """Whether an earlier call of the same turn has."""
    answer: Entry | None = None
    outcome: EventResult | None = None
    is_needed: bool = False
    """Whether a later part refers to it."""


class Conversation:
    """A transcript's turns. It only grows; after any other change, a new one is made."""

    def __init__(
        self,
        outcomes: Mapping[tuple[BoxId, str], EventResult],
        changed_before: Callable[[BoxId], bool],
    ) -> None:
        self.turns: list[ModelTurn] = []
        self.links: dict[int, Link] = {}
        """The link of each call, and of each result that has one, by the part's `id()`."""
        self.needs: dict[int, Link] = {}
        """The link that each dependent part, or later result of a running call, refers to."""
        self.answered_turn: dict[Entry, ModelTurn] = {}
        """For each message with results, the turn that they answer."""
        self.repeated_items: set[BoxId] = set()
        """The Responses items whose ID an earlier item has."""
        self.traits: set[str] = set()
        self.provider_summaries: dict[str, tuple[ModelTurn, Entry, ProviderSummary]] = {}
        """The newest compaction block of each format."""
        self.exports: dict[str, list[Any]] = {}
        """What `Export` keeps of each turn, by format. It is cut back when a turn changes."""
        self.changed_before = changed_before
        self._outcomes = outcomes
        self._waiting: dict[tuple[str, bool], Link] = {}
        self._by_id: dict[str, Link] = {}
        self._running: dict[str, Link] = {}
        self._item_ids: set[str] = set()
        self._last_outcome = 0

    def append(self, entry: Entry) -> None:
        """Add the next message."""
        turn = self._turn_for(entry)
        (turn.reply if entry.role == "assistant" else turn.after).append(entry)
        turn.last_box = max(turn.last_box, entry.box_id)
        if self.exports:
            self._invalidate(turn)
        if type(entry) is Words:
            return
        for part in entry.parts:
            if type(part) is Result:
                self._answer(entry, part, turn)
            elif type(part) is ProviderSummary and entry.format:
                self.provider_summaries[entry.format] = turn, entry, part
                self._invalidate(self.turns[0])
            elif type(part) is Call or type(part) is Other:
                self._link(entry, part, turn)
        self._note_item(entry)

    def _turn_for(self, entry: Entry) -> ModelTurn:
        turn = self.turns[-1] if self.turns else None
        # A call that an event closed has a result between its reply and the next.
        if turn is None or (
            entry.role == "assistant" and (turn.after or _closed_before(turn, entry))
        ):
            if turn:
                self._invalidate(turn)
            turn = ModelTurn(
                len(self.turns), entry.box_id, thinking_is_stale=entry.box_id < self._last_outcome
            )
            self.turns.append(turn)
        return turn

    def _link(self, entry: Entry, part: Call | Other, turn: ModelTurn) -> None:
        if part.needs is not None and (needed := self._by_id.get(part.needs)):
            self._depend(part, needed, turn)
        if (name := part.id if isinstance(part, Call) else part.gives) is None:
            return
        earlier = self._by_id.get(name)
        link = Link(turn, entry, part, bool(earlier), bool(earlier and earlier.turn is turn))
        self.links[id(part)] = self._by_id[name] = link
        turn.links.append(link)
        if isinstance(part, Call):
            waiting = self._waiting.get(key := (name, part.portable))
            # Of one reply's open calls with one ID, only the first is tracked and can be answered.
            if not (waiting and waiting.turn is turn):
                link.outcome = self._outcomes.get((entry.box_id, name))
                self._waiting[key] = link
            if link.outcome:
                self._last_outcome = max(self._last_outcome, link.outcome.event_id)

    def _answer(self, entry: Entry, result: Result, turn: ModelTurn) -> None:
        link = self._waiting.get(key := (result.id, result.portable))
        if link is None:
            if running := self._running.pop(result.id, None):
                self._depend(result, running, turn)
                if result.running:
                    self._running[result.id] = running
            return
        # A message is sent in one place, so it can answer only one turn.
        if self.answered_turn.setdefault(entry, link.turn) is not link.turn:
            return
        del self._waiting[key]
        # A result that comes after repair has closed its call takes the place of the error.
        self.links[id(result)], link.answer, link.outcome = link, entry, None
        if not link.turn.answers or link.turn.answers[-1] is not entry:
            link.turn.answers.append(entry)
        if result.running:
            self._running[result.id] = link
        if link.turn is not turn:
            self._invalidate(link.turn)
            for later in self.turns[link.turn.number + 1 :]:
                later.thinking_is_stale = True

    def _depend(self, part: Part, needed: Link, turn: ModelTurn) -> None:
        self.needs[id(part)], needed.is_needed = needed, True
        self._invalidate(needed.turn)
        if needed.turn is not turn and needed.turn.number < (turn.tied_to or turn).number:
            turn.tied_to = needed.turn

    def _note_item(self, entry: Entry) -> None:
        if not isinstance(item := entry.item, dict):
            return
        if entry.format == "openai-responses" and isinstance(item_id := item.get("id"), str):
            if item_id in self._item_ids and item.get("type") != "local_shell_call_output":
                self.repeated_items.add(entry.box_id)
            self._item_ids.add(item_id)
        elif entry.format == "openai-chat" and (
            new := {*openai_chat.traits_of(item)} - self.traits
        ):
            self.traits |= new
            self._invalidate(self.turns[0])

    def _invalidate(self, turn: ModelTurn) -> None:
        for exported in self.exports.values():
            del exported[turn.number :]


def _closed_before(turn: ModelTurn, entry: Entry) -> bool:
    return any(link.outcome and link.outcome.event_id < entry.box_id for link in turn.links)
