"""Chooses what to cut, hide and fold so that a context meets a budget.

The *room* is the budget less all that must stay whole. Each box is measured once, and the plan is
then arithmetic on those sizes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from itertools import chain
from typing import Self

from kcode_session_history.domain.chatend import notices
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import BoxSummarized
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Box, Ledger
from kcode_session_history.domain.chatend.projection import hydrated_body
from kcode_session_history.domain.chatend.views.folds import Compacted, Folds
from kcode_session_history.domain.messages import packing
from kcode_session_history.domain.messages.entries import Entry
from kcode_session_history.domain.messages.exchanges import Exchange, Outline
from kcode_session_history.domain.messages.gauges import Gauge
from kcode_session_history.domain.messages.parts import Call, Item, Text
from kcode_session_history.domain.messages.transcript import Transcript
from kcode_session_history.domain.messages.unpacking import added_message, short_body

# Shares of the room.
_RECENT = 0.5
"""Whole recent messages get at least this."""
_TARGET = 0.7
"""A fit goes down to this, so that the next turns need none and the prompt cache holds."""
_CROWDED = 0.85
"""Above this, hiding is not enough, and no further recent exchange is kept whole."""
_SUMMARY_RESERVE = 0.1
_SUMMARY_LIMIT = 0.25

_MOST_OF_BUDGET = 0.8
_LARGE_BOX = 1000
_MOST_SUMMARIES = 8
_LEAST_CUT = 200


@dataclass(slots=True)
class Answers:
    """What the user's functions have said, and about which state."""

    expects_summary: bool = False
    summaries: dict[tuple[BoxId, EventId], str] = field(default_factory=dict)
    """Summaries by box, and by the event that set the content which they describe."""
    summary: str | None = None
    summarized: list[list[BoxId]] = field(default_factory=list)
    """The exchanges that were being folded when `summary` was asked for."""
    unread: int = 0
    """How many of their boxes did not fit into that request."""
    asked_at: EventId = 0


class Plan:
    """One way to shorten a context."""

    def __init__(self, ledger: Ledger, gauge: Gauge, answers: Answers) -> None:
        self.bodies: dict[BoxId, str] = {}
        """The short body of each box that changes."""
        self.compaction: Compacted | None = None
        self._ledger, self._gauge, self._answers = ledger, gauge, answers
        self._outline = Outline(ledger, gauge.block)
        self._fold = ledger.view(Folds).current
        entries = ledger.view(Transcript).entries
        self._sizes = {box_id: gauge.size(entry) for box_id, entry in entries.items()}
        self._summary_size = gauge.summary_size(self._fold.text if self._fold else "")

    def fit(self, budget: int, excess: int) -> Self:
        """Plan a fit. `excess` is how much must go at the least."""
        outline, before = self._outline, self._total()
        kept = [it for exchange in outline.exchanges if exchange.stays for it in exchange.entries]
        fresh = [it for it in outline.fresh if it.box_id not in outline.whole]
        old_results = self._stubs(it for it in kept if it not in fresh)
        fixed = self._sum(it for it in kept if it not in fresh) - self._saving(old_results)
        room = max(budget - fixed, 0)

        self._cut(fresh, room)
        if before - self._total() >= excess:
            return self

        older, recent = [it for it in outline.exchanges if not it.stays], self._sum(fresh)
        while older and recent < _RECENT * room:
            recent += self._sum(older[-1].entries)
            if recent > _CROWDED * room:
                break
            older.pop()
        stubs = self._stubs(it for exchange in older for it in exchange.entries) | old_results
        target = max(min(fixed + _TARGET * room, _MOST_OF_BUDGET * budget), fixed + _RECENT * room)
        if self._total() - self._saving(stubs) > fixed + _CROWDED * room or self._is_answered(
            older
        ):
            self._fold_oldest(older, stubs, room, budget, target)
        self._hide(stubs, target)
        self._use_summaries(budget)
        return self

    def compact(self, keep: int, room: int) -> Self:
        """Plan to fold all but the newest exchanges, which add up to no more than `keep`."""
        older = self._outline.exchanges.copy()
        while older and (keep := keep - self._sum(older[-1].entries)) >= 0:
            older.pop()
        if older := [it for it in older if not it.stays]:
            answered = self._is_answered(older)
            self._compact(
                older[: len(self._answers.summarized)] if answered else older,
                int(_SUMMARY_LIMIT * room),
            )
        return self

    def add_to(self, draft: Draft) -> None:
        """Add the plan's events."""
        draft.dehydrate_boxes(self.hidden(), by_fit=True)
        for box_id in self.summarized():
            draft.add(BoxSummarized(box_id=box_id, text=self.bodies[box_id]))
        if self.compaction:
            draft.add(self.compaction)

    def hidden(self) -> list[BoxId]:
        """List the boxes that are hidden."""
        return sorted(it for it, body in self.bodies.items() if body == notices.hidden(it))

    def summarized(self) -> list[BoxId]:
        """List the boxes that show a summary, or a part of their text."""
        return sorted(it for it, body in self.bodies.items() if body != notices.hidden(it))

    def folded(self) -> list[BoxId]:
        """List the boxes that are folded."""
        return sorted(chain.from_iterable(self.compaction.exchanges if self.compaction else ()))

    def worth_summarizing(self) -> list[Box]:
        """List the largest of the boxes that would be hidden."""
        boxes = [self._ledger.boxes[it] for it in self.hidden()]
        large = [
            it
            for it in boxes
            if len(it.content.text) >= _LARGE_BOX
            and (
                it.compact is None or it.stale or notices.cut_mark(it.id) in (short_body(it) or "")
            )
        ]
        largest = nlargest(_MOST_SUMMARIES, large, key=lambda box: len(box.content.text))
        return sorted(largest, key=lambda box: box.id)

    def to_summarize(self, budget: int) -> tuple[tuple[list[Item], list[Item]], int]:
        """Return what is being folded as messages within a budget, and count the boxes left out."""
        entries, boxes = self._ledger.view(Transcript).entries, self._ledger.boxes
        summary = self._fold.text if self._fold else ""
        budget = int(_CROWDED * budget) - self._gauge.summary_size(summary)
        sizes = {
            it: self._gauge.size(entries[it]) for it in self.folded() if it >= self._gauge.block
        }
        cap = max(_water_level(list(sizes.values()), budget), 2 * _LEAST_CUT)
        bodies: dict[BoxId, str | None] = {}
        unread = len(sizes)
        for exchange in reversed(self.compaction.exchanges if self.compaction else ()):
            short = {
                it: self._cut_body(boxes[it], cap) if sizes[it] > cap else None
                for it in exchange
                if it in sizes
            }
            budget -= sum(
                self._gauge.short_size(boxes[it], body) if body else sizes[it]
                for it, body in short.items()
            )
            if budget < 0:
                break
            bodies |= short
        return self._gauge.as_sent(dict(sorted(bodies.items())), summary), unread - len(bodies)

    def _total(self) -> int:
        return sum(self._sizes.values()) + self._summary_size

    def _sum(self, entries: Iterable[Entry]) -> int:
        return sum(self._sizes[entry.box_id] for entry in entries)

    def _set(self, box_id: BoxId, body: str, size: int | None = None) -> None:
        size = self._gauge.short_size(self._ledger.boxes[box_id], body) if size is None else size
        if size < self._sizes[box_id]:
            self.bodies[box_id], self._sizes[box_id] = body, size

    def _cut(self, fresh: list[Entry], room: int) -> None:
        """Cut the results that the model has yet to see, if they are too large for the room."""
        outline, boxes, share = self._outline, self._ledger.boxes, int(_RECENT * room)
        if self._sum(fresh) > room:
            cap = _water_level([self._sizes[it.box_id] for it in fresh], share)
            too_large = [it.box_id for it in fresh if self._sizes[it.box_id] > cap]
            for box_id in too_large:
                self._set(box_id, self._cut_body(boxes[box_id], cap))
        for exchange in outline.exchanges:
            box_id = exchange.entries[0].box_id
            is_new = box_id > outline.newest_reply and not exchange.stays
            if is_new and _is_result(boxes[box_id]) and self._sizes[box_id] > _CROWDED * room:
                self._set(box_id, self._cut_body(boxes[box_id], share))

    def _cut_body(self, box: Box, size: int) -> str:
        """Return the longest head and tail of a box that come to no more than a size."""
        text, record = hydrated_body(box), packing.record_of(box.content)
        is_message = record is not None and added_message(box.id, box.content) is not None

        def by_piece(length: int) -> str:
            def edit(pieces: list[str]) -> list[str]:
                cap = _water_level(list(map(len, pieces)), length)
                return [notices.cut(piece, cap, box.id) for piece in pieces]

            return packing.with_pieces(text, record or "", edit)

        def without_media(length: int) -> str:
            return notices.cut(f"{notices.hidden(box.id)}\n{text}", length)

        for cut in (
            (by_piece, without_media)
            if is_message
            else (partial(notices.cut, text, box_id=box.id),)
        ):
            length = min(size, len(text))
            while length >= _LEAST_CUT // 4:
                body = cut(length)
                if (found := self._gauge.short_size(box, body)) <= size and body != text:
                    return body
                length = int(length * min(0.95, size / found))
        return notices.hidden(box.id)

    def _stubs(self, entries: Iterable[Entry]) -> dict[BoxId, tuple[str, int]]:
        """Return the body and the size that each result, or box with media, has once hidden."""
        stubs = {}
        for entry in entries:
            box = self._ledger.boxes[entry.box_id]
            if box.id in self._outline.whole or box.phase == "dehydrated":
                continue
            if _is_result(box) or entry.role == "tool":
                body = notices.hidden(box.id)
            elif entry.has_media and not any(type(part) is Call for part in entry.parts):
                words = "\n".join(part.text for part in entry.parts if type(part) is Text)
                body = (
                    f"{words}\n{notices.hidden(box.id)}"
                    if words.strip()
                    else notices.hidden(box.id)
                )
            else:
                continue
            if (size := self._gauge.short_size(box, body)) < self._sizes[box.id]:
                stubs[box.id] = body, size
        return stubs

    def _saving(self, stubs: Mapping[BoxId, tuple[str, int]]) -> int:
        return sum(self._sizes[box_id] - size for box_id, (_, size) in stubs.items())

    def _hide(self, stubs: Mapping[BoxId, tuple[str, int]], target: float) -> None:
        total = self._total()
        for box_id, (body, size) in sorted(stubs.items()):
            if total <= target:
                return
            total -= self._sizes[box_id] - size
            self._set(box_id, body, size)

    def _use_summaries(self, budget: int) -> None:
        """Show a summary in place of a hidden box, as long as some headroom is left."""
        spare = (budget - self._total()) // 2
        for box in map(
            self._ledger.boxes.__getitem__,
            reversed(self.hidden()) if self._answers.summaries else (),
        ):
            if summary := self._answers.summaries.get((box.id, box.canonical_event)):
                growth = self._gauge.short_size(box, summary) - self._sizes[box.id]
                if growth <= spare and len(summary) < len(box.content.text):
                    self.bodies[box.id] = summary
                    spare -= growth

    def _is_answered(self, older: list[Exchange]) -> bool:
        """Tell whether the summary that we have is still about the oldest exchanges."""
        answers, boxes = self._answers, self._ledger.boxes
        oldest = [_box_ids(exchange) for exchange in older[: len(answers.summarized)]]
        return (
            answers.summary is not None
            and oldest == answers.summarized
            and not self._ledger.view(Folds).moved_after(answers.asked_at)
            and all(
                boxes[it].canonical_event <= answers.asked_at for it in chain.from_iterable(oldest)
            )
        )

    def _fold_oldest(
        self,
        older: list[Exchange],
        stubs: dict[BoxId, tuple[str, int]],
        room: int,
        budget: int,
        target: float,
    ) -> None:
        reserve = max(
            self._summary_size, _SUMMARY_RESERVE * room if self._answers.expects_summary else 0
        )
        reserve = min(max(reserve, _LEAST_CUT), _SUMMARY_LIMIT * room)
        rest, count = self._total() - self._summary_size - self._saving(stubs), 0
        # What has come since the summary was asked for is folded only if it has to be.
        least, goal = (
            (len(self._answers.summarized), budget) if self._is_answered(older) else (0, target)
        )
        while count < len(older) and (count < least or rest + reserve > goal):
            for box_id in _box_ids(older[count]):
                rest -= stubs.pop(box_id)[1] if box_id in stubs else self._sizes[box_id]
                self.bodies.pop(box_id, None)
            count += 1
        space = int(min(max(_SUMMARY_LIMIT * room, _LEAST_CUT), _CROWDED * (budget - rest)))
        if count or self._summary_size > space:
            self._compact(older[:count], space)

    def _compact(self, exchanges: list[Exchange], space: int) -> None:
        folded, answers, old = [*map(_box_ids, exchanges)], self._answers, self._fold
        span = [*chain.from_iterable(folded), *((old.first, old.last) if old else ())]
        text, left_out = (old.event.summary, old.event.left_out) if old else ("", 0)
        left_out += sum(map(len, folded))
        if self._is_answered(exchanges):
            text = answers.summary or ""
            left_out -= sum(map(len, answers.summarized)) - answers.unread

        def size(summary: str) -> int:
            return self._gauge.summary_size(
                notices.summary(summary, left_out, min(span), max(span))
            )

        whole, length = text, len(text)
        while text and size(text) > space:
            length = int(length * min(0.95, max(space, 0) / size(text)))
            text = notices.cut(whole, length) if length >= _LEAST_CUT // 4 else ""
            left_out = (
                left_out
                if text
                else len(self._ledger.view(Folds).exchanges) + sum(map(len, folded))
            )
        left_out *= size(text) <= space
        self.compaction, self._summary_size = (
            Compacted(exchanges=folded, summary=text, left_out=left_out),
            size(text),
        )
        for box_id in chain.from_iterable(folded):
            del self._sizes[box_id]


def _box_ids(exchange: Exchange) -> list[BoxId]:
    return sorted(entry.box_id for entry in exchange.entries)


def _is_result(box: Box) -> bool:
    return box.owner.kind in ("tool", "controller")


def _water_level(sizes: list[int], total: int) -> int:
    """Return the largest cap under which some sizes add up to no more than a total."""
    left = len(sizes)
    for size in sorted(sizes):
        if size * left > total:
            return max(total // left, 0)
        total, left = total - size, left - 1
    return max(sizes, default=0)
