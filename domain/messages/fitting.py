"""Chooses the boxes to shorten so that a context fits its limit.

Each box is measured once, and the plan is then arithmetic on those sizes.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Box, Ledger
from kcode_session_history.domain.chatend.tokens import context_limit
from kcode_session_history.domain.checks import require_count, require_text
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.messages.formats.dialects import require_format
from kcode_session_history.domain.messages.gauges import Gauge, MessageGauge, TextGauge
from kcode_session_history.domain.messages.packing import has_words, record_of
from kcode_session_history.domain.messages.pins import Pins

Summarizer: TypeAlias = Callable[[BoxState], str | None]
"""Gives a short text to show in place of a box. With `None` the box is dehydrated instead."""

Summaries: TypeAlias = Mapping[tuple[BoxId, EventId], str | None]
"""Summaries by box, and by the event that set the content which they describe."""

TARGET_PERCENT = 80
"""How far under the limit a fit goes, so that the next turns need none and stay cached."""


@dataclass(frozen=True, slots=True)
class FitResult:
    """What `Session.fit` did. The sizes are in tokens, and the boxes in ascending order."""

    limit: int
    tokens_before: int
    tokens_after: int
    dehydrated: tuple[BoxId, ...] = ()
    summarized: tuple[BoxId, ...] = ()

    @property
    def changed(self) -> bool:
        """Whether any box was shortened."""
        return bool(self.dehydrated or self.summarized)


class Fitting:
    """One request to fit a context."""

    def __init__(
        self,
        now: str,
        limit: int | None,
        format: str | None,
        image_tokens: int,
    ) -> None:
        self._now = now
        self._limit = None if limit is None else require_count(limit, "limit")
        self._format = None if format is None else require_format(format)
        self._image_tokens = require_count(image_tokens, "image_tokens")

    def gather_summaries(self, ledger: Ledger, summarize: Summarizer) -> Summaries:
        """Ask for the summaries that `decide` will want. No lock is held meanwhile."""
        if not callable(summarize):
            raise InvalidInputError(f"summarize must be a function, not {type(summarize).__name__}")
        summaries: dict[tuple[BoxId, EventId], str | None] = {}

        def ask(box: Box) -> str | None:
            with ledger.lock:
                state = box.snapshot()
            answer = summarize(state)
            text = "" if answer is None else require_text(answer, "a summary")
            key = (box.id, state.canonical.event_id)
            return summaries.setdefault(key, text if text.strip() else None)

        plan = self._plan(ledger)
        # A summary costs the user a model call, so none is made for a fit that must fail.
        if plan.choose(None).tokens_after <= plan.limit:
            plan.choose(ask)
        return summaries

    def decide(self, draft: Draft, summaries: Summaries) -> FitResult:
        """Add the events of a fit. If its result is over the limit, add only a capacity error."""
        plan = self._plan(draft.result())
        known = (lambda box: summaries.get((box.id, box.canonical_event))) if summaries else None
        result = plan.choose(known)
        if result.tokens_after > result.limit:
            draft.add(
                kinds.CapacityError(
                    attempted_operation="fit",
                    projected_tokens=result.tokens_after,
                    limit_tokens=result.limit,
                )
            )
            return result
        draft.dehydrate_boxes(result.dehydrated)
        for box_id in result.summarized:
            draft.add(kinds.BoxSummarized(box_id=box_id, text=plan.summaries[box_id]))
        return result

    def _plan(self, ledger: Ledger) -> "_Plan":
        with ledger.lock:
            gauge: Gauge = (
                TextGauge(ledger, self._now)
                if self._format is None
                else MessageGauge(ledger, self._format, self._image_tokens)
            )
            limit = context_limit(ledger.metadata) if self._limit is None else self._limit
            return _Plan(ledger, gauge, limit)


class _Plan:
    """The boxes that may be shortened, in the order in which they are taken."""

    def __init__(self, ledger: Ledger, gauge: Gauge, limit: int) -> None:
        self.limit = limit
        self.summaries: dict[BoxId, str] = {}
        self._boxes, self._gauge = ledger.boxes, gauge
        self._before = gauge.tokens()
        self._sizes = gauge.sizes() if self._before > limit else {}
        self._tiers = _tiers(ledger, self._sizes, gauge.partners) if self._sizes else []
        self._short: dict[BoxId, int] = {}
        self._saved = 0

    def choose(self, summarize: Callable[[Box], str | None] | None) -> FitResult:
        """Work out a fit. If there is none, the result is the smallest context that there is."""
        self.summaries, self._short, self._saved = {}, {}, 0
        if self._before <= self.limit:
            return FitResult(self.limit, self._before, self._before)
        needed = self._saving_for(self.limit)
        # Room to spare is worth older boxes, but neither the newest nor a new summary.
        goal = self._saving_for(self.limit * TARGET_PERCENT // 100)
        for tier in self._tiers:
            if summarize:
                self._shorten(tier, goal, summarize)
            self._shorten((key for key in tier if key not in self._short), goal, None)
            self._shorten((key for key in tier if key in self.summaries), needed, None)
            goal = needed
        dehydrated = tuple(sorted(self._short.keys() - self.summaries.keys()))
        after = self._gauge.tokens(self._saved)
        return FitResult(self.limit, self._before, after, dehydrated, tuple(sorted(self.summaries)))

    def _saving_for(self, tokens: int) -> int:
        savings = range(sum(self._sizes.values()) + 1)
        return bisect_left(savings, True, key=lambda saved: self._gauge.tokens(saved) <= tokens)

    def _shorten(
        self, box_ids: Iterable[BoxId], goal: int, summarize: Callable[[Box], str | None] | None
    ) -> None:
        boxes, short_size, partners = self._boxes, self._gauge.short_size, self._gauge.partners
        for box_id in box_ids:
            if self._saved >= goal:
                return
            box = boxes[box_id]
            size, summary = short_size(box, None), None
            current = self._short.get(box_id, self._sizes[box_id])
            if summarize and size < current:
                if box.phase == "summarized" and not box.stale:
                    continue
                if has_words(box.content) and (summary := summarize(box)):
                    size = short_size(box, summary)
                    if size >= current:
                        size, summary = short_size(box, None), None
            saving = current - size
            if (other := partners.get(box_id)) and other not in self._short:
                other_size = short_size(boxes[other], None)
                if (saving := saving + self._sizes[other] - other_size) > 0:
                    self._short[other] = other_size
            if saving > 0:
                self._saved += saving
                self._short[box_id] = size
                if summary:
                    self.summaries[box_id] = summary
                else:
                    self.summaries.pop(box_id, None)


def _tiers(
    ledger: Ledger, sizes: dict[BoxId, int], partners: dict[BoxId, BoxId]
) -> list[list[BoxId]]:
    """Sort the boxes that may be shortened: older ones, the newest exchange, the last message."""
    boxes = ledger.boxes
    spared = ledger.view(Pins).pinned.union(
        key for key in sizes if boxes[key].owner.kind == "system"
    )
    spared.update([partners[key] for key in spared if key in partners])
    free = [key for key in sizes if key not in spared and boxes[key].phase != "dehydrated"]
    free.sort(key=sizes.__getitem__, reverse=True)
    newest = _newest_exchange(boxes[key] for key in sorted(sizes, reverse=True))
    last = set(newest[:1])
    recent = set(newest).union(partners[key] for key in newest if key in partners)
    return [
        [key for key in free if key not in recent],
        [key for key in free if key in recent and key not in last],
        [key for key in free if key in last],
    ]


def _newest_exchange(newest_first: Iterable[Box]) -> list[BoxId]:
    """List the last reply, the messages after it, and the user's last message, newest first."""
    found: list[BoxId] = []
    in_reply = past_reply = has_user = False
    for box in newest_first:
        owner = box.owner.kind
        if owner not in ("user", "kennedy") and (owner != "tool" or not record_of(box.content)):
            continue
        past_reply = past_reply or (in_reply and owner != "kennedy")
        in_reply = owner == "kennedy"
        if past_reply and has_user:
            break
        if not past_reply or owner == "user":
            found.append(box.id)
        has_user = has_user or owner == "user"
    return found
