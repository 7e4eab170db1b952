"""Divides a context into exchanges, the units in which it is folded, and finds what must stay."""

from dataclasses import dataclass
from operator import attrgetter

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.messages.conversation import ModelTurn
from kcode_session_history.domain.messages.entries import Entry
from kcode_session_history.domain.messages.export import is_instruction
from kcode_session_history.domain.messages.parts import ProviderSummary
from kcode_session_history.domain.messages.pins import Pins
from kcode_session_history.domain.messages.transcript import Transcript


@dataclass(slots=True, eq=False)
class Exchange:
    """A reply with its results and the user's message that led to it, or a box on its own."""

    entries: list[Entry]
    stays: bool = False
    """Whether it is never folded."""
    has_reply: bool = False

    @property
    def last_box(self) -> BoxId:
        """Its newest box."""
        return max(entry.box_id for entry in self.entries)


class Outline:
    """A context's exchanges, oldest first."""

    def __init__(self, ledger: Ledger, block: BoxId) -> None:
        """`block` is the box of the provider's own compaction block, or 0."""
        transcript = ledger.view(Transcript)
        turns = transcript.conversation().turns
        boxes, entries = ledger.boxes, transcript.entries.values()
        users = [
            it.box_id
            for it in entries
            if it.role == "user" and boxes[it.box_id].owner.kind == "user"
        ]
        self.whole = {box_id for box_id in (*users[:1], *users[-1:]) if box_id > block}
        """The boxes that are never shortened."""
        self.whole |= {block, *ledger.view(Pins).pinned}
        self.whole.update(
            it.box_id for it in entries if it.role != "user" and _is_protected(it, block)
        )
        newest = turns[-1] if turns and turns[-1].reply else None
        self.newest_reply = newest.reply[-1].box_id if newest else 0
        self.fresh: list[Entry] = []
        """The newest reply's results, which cannot be folded without it."""

        of_turn: dict[ModelTurn, Exchange] = {}
        units: list[Exchange] = []
        conversation = transcript.conversation()
        for turn in turns:
            if turn.reply:
                own = [*turn.reply, *turn.answers]
                if turn.tied_to is None:
                    units.append(of_turn.setdefault(turn, Exchange(own, has_reply=True)))
                else:
                    of_turn.setdefault(turn, of_turn[turn.tied_to]).entries.extend(own)
            for entry in turn.after:
                if entry in conversation.answered_turn or entry is transcript.summary:
                    continue
                if turn.reply and any(id(part) in conversation.needs for part in entry.parts):
                    of_turn[turn].entries.append(entry)
                else:
                    units.append(Exchange([entry]))
        if newest and self.newest_reply >= block:
            of_turn[newest].stays = True
            self.fresh = [
                it
                for it in of_turn[newest].entries
                if it.role == "tool" and it.box_id > self.newest_reply
            ]
        self.exchanges: list[Exchange] = []
        leader = None
        for unit in sorted(units, key=attrgetter("last_box")):
            unit.stays = unit.stays or any(it.box_id in self.whole for it in unit.entries)
            if leader and unit.has_reply and not unit.stays:
                unit.entries[:0] = self.exchanges.pop().entries
            is_question = not unit.has_reply and boxes[unit.entries[0].box_id].owner.kind == "user"
            leader = unit if is_question and not unit.stays else None
            self.exchanges.append(unit)


def _is_protected(entry: Entry, block: BoxId) -> bool:
    has_summary = any(type(part) is ProviderSummary for part in entry.parts)
    return entry.box_id >= block if has_summary else is_instruction(entry)
