"""What is sent to a provider: the conversation in one format, with all that it would refuse mended.

Each turn is worked out once, and again only if a later message changes it.
"""

import marshal
import sys
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.objects import ObjectAccess
from kcode_session_history.domain.messages import media
from kcode_session_history.domain.messages.conversation import Conversation
from kcode_session_history.domain.messages.entries import (
    Entry,
    Weight,
    is_instruction,
    total,
    weigh,
)
from kcode_session_history.domain.messages.formats.dialects import DIALECTS
from kcode_session_history.domain.messages.parts import Item
from kcode_session_history.domain.messages.turn_export import EXPORTS, SentTurn


@dataclass(slots=True)
class Outgoing:
    """Copies of some messages, whose media is yet to be read. Hold no lock while you use it."""

    items: list[Item]
    format: str | None = None
    with_media: list[Item] = field(default_factory=list)
    """Those of the items that may have placeholders."""
    starts_as_added: bool = False
    """Whether the first message was added in this format."""

    def messages(self, objects: ObjectAccess | None) -> list[Item]:
        """Return the messages, with their media."""
        media.restore(self.with_media, objects)
        return DIALECTS[self.format].finish(self.items) if self.format else self.items

    def request(self, objects: ObjectAccess | None) -> dict[str, Any]:
        """Return the messages as keywords for the provider's SDK."""
        assert self.format is not None
        dialect = DIALECTS[self.format]
        return dialect.request(self.messages(objects), starts_as_added=self.starts_as_added)


class Export:
    """A conversation in one format. Hold its ledger's lock while you use it."""

    def __init__(self, conversation: Conversation, format: str) -> None:
        self._format = format
        self.block = conversation.blocks.get(format)
        """The message with the provider's own newest compaction block."""
        self.turns: list[SentTurn] = conversation.exports.setdefault(format, [])
        for turn in conversation.turns[len(self.turns) :]:
            self.turns.append(EXPORTS[format](conversation, self.turns, turn).sent())

    def outgoing(self) -> Outgoing:
        """Return copies of the messages."""
        shared = list(chain.from_iterable(sent.items for sent in self.turns))
        copies: list[Item] = marshal.loads(marshal.dumps(shared, 2))
        with_media, start = [], 0
        for sent in self.turns:
            if sent.has_media:
                with_media += copies[start : start + len(sent.items)]
            start += len(sent.items)
        entries = (it for sent in self.turns for it in chain(sent.turn.reply, sent.turn.after))
        first = next(entries, None)
        return Outgoing(
            copies, self._format, with_media, bool(first and first.format == self._format)
        )

    def weight(self, until: EventId = sys.maxsize) -> Weight:
        """Measure what the provider counts: all of it, or what was there after an event."""
        block = self.block.box_id if self.block and self.block.box_id <= until else 0
        weights = [Weight(1)]  # The opening bracket.
        for sent in self.turns:
            if block <= sent.turn.first_box and sent.turn.last_box <= until:
                weights.append(self._weigh(sent))
                continue
            for entry in chain(sent.turn.reply, sent.turn.after):
                if entry.box_id <= until and is_counted(entry, block):
                    weights.append(entry.weight(self._format))
        return total(weights)

    def size_in_bytes(self) -> int:
        """Measure the whole request, with its media and all that precedes a compaction block."""
        whole = total([Weight(1), *map(self._weigh, self.turns)])
        return whole.size + whole.media_bytes

    def _weigh(self, sent: SentTurn) -> Weight:
        if sent.weight is None:
            sent.weight = weigh(sent.items, self._format, sent.has_media)
        return sent.weight


def is_counted(entry: Entry, block: BoxId) -> bool:
    """Tell whether a provider reads a message, or its compaction block stands for it."""
    return entry.box_id >= block or is_instruction(entry)
