"""What is sent to a provider: the conversation in one format, with all that it would refuse mended.

Each turn is worked out once, and again only if a later message changes it.
"""

import marshal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.objects import ObjectAccess
from kcode_session_history.domain.json_values import thaw
from kcode_session_history.domain.messages import media
from kcode_session_history.domain.messages.conversation import Conversation, Link, ModelTurn
from kcode_session_history.domain.messages.entries import (
    Entry,
    Message,
    Weight,
    Words,
    total,
    weigh,
)
from kcode_session_history.domain.messages.formats import dialects, openai_chat, openai_responses
from kcode_session_history.domain.messages.formats.dialects import DIALECTS
from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Other,
    Part,
    ProviderSummary,
    Reading,
    Result,
    Text,
    TurnItems,
    all_words,
    holder,
)

_ID_KEYS = ("call_id", "tool_use_id", "tool_call_id", "id")
_INSTRUCTIONS = ("system", "developer")


@dataclass(slots=True)
class SentTurn:
    """One turn, as it is sent."""

    turn: ModelTurn
    items: list[Item]
    call_ids: dict[Link, str]
    """The calls that are sent, each with the ID that it is sent under."""
    has_media: bool
    has_begun: bool
    """Whether any message but a system one has been sent by the end of this turn."""
    weight: Weight | None = None


class Export:
    """A conversation in one format. Hold its ledger's lock while you use it."""

    def __init__(self, conversation: Conversation, format: str) -> None:
        self._conversation, self._format, self._dialect = conversation, format, DIALECTS[format]
        _, block, summary = conversation.provider_summaries.get(format, (None, None, None))
        self.block: Entry | None = block
        """The message with the provider's own newest compaction block."""
        self._first_sent = self.block.box_id if self.block and summary and summary.must_lead else 0
        self.turns: list[SentTurn] = conversation.exports.setdefault(format, [])
        for turn in conversation.turns[len(self.turns) :]:
            self.turns.append(self._export(turn))

    def messages(self) -> tuple[list[Item], list[Item]]:
        """Return copies of the messages, and those among them that may have placeholders."""
        shared = list(chain.from_iterable(sent.items for sent in self.turns))
        copies: list[Item] = marshal.loads(marshal.dumps(shared, 2))
        with_media, start = [], 0
        for sent in self.turns:
            if sent.has_media:
                with_media += copies[start : start + len(sent.items)]
            start += len(sent.items)
        return copies, with_media

    def weight(self, until: EventId = sys.maxsize) -> Weight:
        """Measure what the provider counts: all of it, or what was there after an event."""
        block = self.block.box_id if self.block and self.block.box_id <= until else 0
        weights = [Weight(1)]  # The opening bracket.
        for sent in self.turns:
            if block <= sent.turn.first_box and sent.turn.last_box <= until:
                weights.append(self._weigh(sent))
            else:
                entries = (
                    it for it in chain(sent.turn.reply, sent.turn.after) if it.box_id <= until
                )
                weights += (it.weight(self._format) for it in entries if is_counted(it, block))
        return total(weights)

    def size_in_bytes(self) -> int:
        """Measure the whole request, with its media and all that precedes a compaction block."""
        whole = total([Weight(1), *map(self._weigh, self.turns)])
        return whole.size + whole.media_bytes

    def _weigh(self, sent: SentTurn) -> Weight:
        if sent.weight is None:
            sent.weight = weigh(sent.items, self._format, sent.has_media)
        return sent.weight

    def _export(self, turn: ModelTurn) -> SentTurn:
        conversation, format = self._conversation, self._format
        is_first = not (self.turns and self.turns[-1].has_begun)
        sent = SentTurn(
            turn,
            [],
            {},
            any(it.has_media for it in chain(turn.reply, turn.answers, turn.after)),
            True,
        )
        for link in turn.links:
            if self._is_sendable(link, sent):
                sent.call_ids[link] = self._call_id(link)
        left_out = self._unlinked(sent) if format == "openai-responses" and turn.reply else {}
        reply = [item for entry in turn.reply for item in self._items(entry, sent, left_out)]
        # Only the Responses API lets anything come between a call and its result.
        if format == "openai-responses":
            answers, after = [], turn.after
        else:
            answers = turn.answers
            after = [it for it in turn.after if it not in conversation.answered_turn]
        results = [item for entry in answers for item in self._items(entry, sent, {})]
        for link, call_id in sent.call_ids.items():
            if link.outcome:
                result = replace(link.outcome.result, id=call_id)
                own = self._error_output(link, call_id)
                results += [own] if own else self._dialect.write(Reading("tool", [result]))
        rest: list[Item] = []
        for entry in after:
            items = self._items(entry, sent, {})
            # Older models refuse a later system message, so only the caller's own stays one.
            if (
                format == "anthropic"
                and entry.role in _INSTRUCTIONS
                and not entry.is_native(format)
            ):
                has_begun = not is_first or reply or any(it["role"] != "system" for it in rest)
                items = [{**item, "role": "user"} for item in items] if has_begun else items
            rest += items
        is_converted = bool(reply) and all(it.format not in (format, None) for it in turn.reply)
        is_last = turn is conversation.turns[-1]
        sent.items = self._dialect.lay_out(
            TurnItems(reply, results, rest, is_converted, is_first, is_last)
        )
        if conversation.traits and format == "openai-chat":
            sent.items = [openai_chat.with_traits(it, conversation.traits) for it in sent.items]
        if is_first:
            sent.has_begun = any(it.get("role") not in _INSTRUCTIONS for it in sent.items)
        return sent

    def _is_sendable(self, link: Link, sent: SentTurn) -> bool:
        part, is_native = link.part, link.caller.is_native(self._format)
        if link.caller.box_id < self._first_sent or (
            is_native and not self._has_needed(part, sent)
        ):
            return False
        if isinstance(part, Other):
            # The server may still be at work, unless somebody has spoken since.
            answered = self._conversation.answered_turn
            return link.is_needed or all(
                it in answered or is_instruction(it) for it in link.turn.after
            )
        if link.answer:
            # The older function calls of Chat Completions pair only with their own kind of result.
            is_legacy = part.path == ("function_call",)
            if is_legacy or not part.portable:
                return is_native == link.answer.is_native(self._format) and (
                    is_native or part.portable
                )
            return True
        if link.outcome:
            if not part.portable:
                return self._error_output(link, part.id) is not None
            return not (is_native and part.path == ("function_call",))
        return part.may_wait and is_native

    def _error_output(self, link: Link, call_id: str) -> Item | None:
        """Return the result that an event gave a Responses call with its own kind of output."""
        if link.outcome and self._format == "openai-responses" == link.caller.format:
            text = all_words(link.outcome.result.parts)
            return openai_responses.error_output(link.caller.item, call_id, text)
        return None

    def _has_needed(self, part: Call | Other, sent: SentTurn) -> bool:
        return (
            part.needs is None
            or self._id_of(self._conversation.needs.get(id(part)), sent) is not None
        )

    def _id_of(self, link: Link | None, sent: SentTurn) -> str | None:
        """Return the ID that a call is sent under, or `None` if it is left out."""
        if link is None:
            return None
        return (sent if link.turn is sent.turn else self.turns[link.turn.number]).call_ids.get(link)

    def _call_id(self, link: Link) -> str:
        part, is_converted = link.part, not link.caller.is_native(self._format)
        if isinstance(part, Other):
            return part.gives or ""
        is_legacy = part.path == ("function_call",) and not is_converted
        clashes = link.is_repeat if is_converted else link.is_twin
        if is_legacy or (
            not clashes and dialects.takes_call_id(part.id, self._format, is_converted=is_converted)
        ):
            return part.id
        return dialects.new_call_id(f"{link.caller.box_id} {part.path} {part.id}")

    def _unlinked(self, sent: SentTurn) -> dict[BoxId, bool]:
        """Keep each reasoning item only with the item that it led to, and the reverse.

        Return the boxes that cannot be sent as they are, each with whether it can be sent at all.
        """
        reply, repeated = sent.turn.reply, self._conversation.repeated_items
        if not any(it.after_reasoning or REASONING in it.parts for it in reply):
            return {}
        kept: set[BoxId] = set()
        for entry in reversed(reply):
            links = (self._conversation.links.get(id(part)) for part in entry.parts)
            is_whole = (
                entry.is_native(self._format)
                and entry.box_id not in repeated
                and not entry.is_stand_in
                and all(link is None or link in sent.call_ids for link in links)
                and all(self._has_needed(it, sent) for it in entry.parts if type(it) is Other)
                and (REASONING not in entry.parts or entry.box_id in kept)
            )
            if is_whole and entry.after_reasoning:
                kept.add(entry.after_reasoning)
        altered, is_loose, shown = {}, False, set()
        for entry in reply:
            if REASONING in entry.parts and entry.format == self._format:
                is_loose = entry.box_id not in kept or entry.box_id in repeated
                if is_loose:
                    altered[entry.box_id] = False
                else:
                    shown.add(entry.box_id)
            elif (
                is_loose := entry.after_reasoning not in shown
                if entry.after_reasoning
                else is_loose
            ):
                is_sent = (
                    not entry.is_native(self._format)
                    or openai_responses.without_id(entry.item) is not None
                )
                altered[entry.box_id] = is_sent
                for part in () if is_sent else entry.parts:
                    sent.call_ids.pop(self._conversation.links.get(id(part)), None)  # type: ignore[arg-type]
        for link in [*sent.call_ids]:
            if link.caller.is_native(self._format) and not self._has_needed(link.part, sent):
                del sent.call_ids[link]
        return altered

    def _items(self, entry: Entry, sent: SentTurn, altered: Mapping[BoxId, bool]) -> list[Item]:
        format, conversation = self._format, self._conversation
        if entry.box_id < self._first_sent and not is_instruction(entry):
            return []
        if isinstance(entry, Words):
            return entry.sent_as(format)
        if altered.get(entry.box_id) is False:
            return []
        is_stale = sent.turn.thinking_is_stale or conversation.changed_before(entry.box_id)
        keep_reasoning = format != "anthropic" or entry.role != "assistant" or not is_stale
        items = self._with_links(entry, sent).sent_as(format, keep_reasoning)
        if format == "openai-responses" and (
            entry.box_id in altered or entry.box_id in conversation.repeated_items
        ):
            return [*filter(None, map(openai_responses.without_id, items))]
        return items

    def _with_links(self, entry: Message, sent: SentTurn) -> Message:
        """Remove the parts whose other half is not sent, and rename the calls that need it."""
        conversation, is_native = self._conversation, entry.is_native(self._format)
        new_ids: dict[int, str | None] = {}
        for part in entry.parts:
            if isinstance(part, Call | Result):
                link = conversation.links.get(id(part))
                new_id = self._id_of(
                    link
                    or (
                        conversation.needs.get(id(part))
                        if is_native and type(part) is Result
                        else None
                    ),
                    sent,
                )
                if new_id != part.id:
                    new_ids[id(part)] = new_id
            elif type(part) is Other and is_native:
                link = conversation.links.get(id(part))
                if not self._has_needed(part, sent) or (link and link not in sent.call_ids):
                    new_ids[id(part)] = None
        if not new_ids:
            return entry
        if is_native:
            return _edited(entry, new_ids)
        parts = (self._converted(part, new_ids.get(id(part), "")) for part in entry.parts)
        return Message(entry.box_id, Reading(entry.role, [*filter(None, parts)]))

    def _converted(self, part: Part, new_id: str | None) -> Part | None:
        if new_id and isinstance(part, Call | Result):
            return replace(part, id=new_id)
        if new_id is None and isinstance(part, Result) and id(part) in self._conversation.needs:
            return Text(f"[a later result of the call {part.id}]\n{all_words(part.parts)}")
        return None if new_id is None else part


def is_instruction(entry: Entry) -> bool:
    """Tell whether a message is a system or developer one, and not a provider's compaction."""
    return entry.role in _INSTRUCTIONS and not any(
        type(it) is ProviderSummary for it in entry.parts
    )


def handed_out(messages: tuple[list[Item], list[Item]], objects: ObjectAccess | None) -> list[Item]:
    """Put the media into what `Export.messages` returned. It reads objects, so hold no lock."""
    media.restore(messages[1], objects)
    return messages[0]


def is_counted(entry: Entry, block: BoxId) -> bool:
    """Tell whether a provider reads a message, or its compaction block stands for it."""
    return entry.box_id >= block or is_instruction(entry)


def _edited(entry: Message, new_ids: Mapping[int, str | None]) -> Message:
    """Return a message in its own format with some parts removed or renamed."""
    item = thaw(entry.item)
    linked = [
        it for it in entry.parts if isinstance(it, Call | Result | Other) and id(it) in new_ids
    ]
    for part in sorted(linked, key=lambda it: it.path, reverse=True):
        if new_id := new_ids[id(part)]:
            place = holder(item, (*part.path, ""))
            place[next(filter(place.__contains__, _ID_KEYS))] = new_id
        elif part.path:
            del holder(item, part.path)[part.path[-1]]
        else:
            return Message(entry.box_id, Reading(entry.role, []))
    return Message.of(entry.box_id, item, entry.format or "")
