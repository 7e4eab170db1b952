"""`fit` and `compact`: asks the user's functions, tries plans, and adds the one that fits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import CapacityError
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.tokens import ESTIMATED_BYTES_PER_TOKEN, context_limit
from kcode_session_history.domain.chatend.views.folds import CompactionUndone, Folds
from kcode_session_history.domain.checks import require_count, require_text
from kcode_session_history.domain.errors import CapacityExceededError
from kcode_session_history.domain.messages.folding import (
    CompactorInput,
    NewSummary,
    compactor_input,
)
from kcode_session_history.domain.messages.formats.dialects import require_format
from kcode_session_history.domain.messages.gauges import Gauge, MessageGauge, TextGauge
from kcode_session_history.domain.messages.planning import Answers, Plan

Summarizer: TypeAlias = Callable[[BoxState], str | None]
"""Returns a short text to show in place of a box. With `None` the box is hidden instead."""

Compactor: TypeAlias = Callable[[list[Any]], str | None]
"""Returns a summary of the messages that are being folded. The previous summary comes first."""

# A plan's sizes are close, not exact. If its result is over the limit, less of the room is used.
_ROOM_SHARES = (1, 0.75, 0.5, 0.25, 0)


@dataclass(frozen=True, slots=True)
class FitResult:
    """What `fit` or `compact` did. The sizes are in tokens, and the boxes in ascending order."""

    limit: int
    tokens_before: int
    tokens_after: int
    dehydrated: tuple[BoxId, ...] = ()
    summarized: tuple[BoxId, ...] = ()
    """The boxes that now show a summary, or the head and the tail of their text."""
    compacted: tuple[BoxId, ...] = ()
    """The boxes that were folded."""

    @property
    def changed(self) -> bool:
        """Whether the model input has changed."""
        has_boxes = bool(self.dehydrated or self.summarized or self.compacted)
        return has_boxes or self.tokens_after != self.tokens_before


class _Trial(NamedTuple):
    plan: Plan | None
    result: FitResult
    fits: bool


class Fitting:
    """One request to fit a context, or with `keep_tokens` to compact it."""

    def __init__(
        self,
        now: str,
        limit: int | None,
        format: str | None,
        image_tokens: int,
        keep_tokens: int | None = None,
    ) -> None:
        self._now, self._keep_tokens, self._answers = now, keep_tokens, Answers()
        self._limit = None if limit is None else require_count(limit, "limit")
        self._format = None if format is None else require_format(format)
        self._image_tokens = require_count(image_tokens, "image_tokens")

    def has_work(self, ledger: Ledger) -> bool:
        """Tell whether the context may have to change."""
        with ledger.lock:
            return (
                self._keep_tokens is not None
                or self._gauge(ledger).excess(self._limit_of(ledger)) > 0
            )

    def ask(self, ledger: Ledger, summarize: Summarizer | None, compact: Compactor | None) -> None:
        """Ask for the summaries that `decide` will want. The user's code runs under no lock."""
        self._answers.expects_summary = compact is not None
        with ledger.lock:
            plan, _, fits = self._try(ledger)
            # A summary costs the user a model call, so none is made for a fit that must fail.
            if plan is None or not fits:
                return
            boxes = [box.snapshot() for box in plan.worth_summarizing()]
            asked = self._compactor_input(ledger, plan) if compact else None
        for box in boxes:
            if summarize and (text := _summary(summarize(box))):
                self._answers.box_summaries[box.id, box.canonical.event_id] = text
        if (
            compact
            and asked
            and (text := _summary(compact(asked.messages.messages(ledger.objects))))
        ):
            self._answers.summary = NewSummary(text, asked)

    def decide(self, draft: Draft) -> FitResult | CapacityExceededError:
        """Add the events of a fit. If nothing fits, add only a capacity error, and return it."""
        with (ledger := draft.result()).lock:
            plan, result, fits = self._try(ledger)
        if fits:
            if plan:
                plan.add_to(draft)
            return result
        needed, limit = result.tokens_after, result.limit
        draft.add(
            CapacityError(attempted_operation="fit", projected_tokens=needed, limit_tokens=limit)
        )
        if needed <= limit:
            return CapacityExceededError(
                "the media that must stay is over the provider's limit in bytes"
            )
        return CapacityExceededError(
            f"the context needs at least {needed} tokens, and the limit is {limit}"
        )

    def _compactor_input(self, ledger: Ledger, plan: Plan) -> CompactorInput | None:
        if plan.compaction is None or not plan.compaction.exchanges:
            return None
        gauge = self._gauge(ledger)
        budget = gauge.budget(self._limit_of(ledger))
        asked = compactor_input(ledger, gauge, plan.compaction.exchanges, budget)
        return asked if asked.messages.items else None

    def _try(self, ledger: Ledger) -> _Trial:
        gauge, limit = self._gauge(ledger), self._limit_of(ledger)
        before, budget, excess = gauge.tokens(), gauge.budget(limit), gauge.excess(limit)
        if self._keep_tokens is not None:
            keep = self._keep_tokens * ESTIMATED_BYTES_PER_TOKEN
            plan = Plan(ledger, gauge, self._answers).compact(keep, budget)
            return self._trial(ledger, plan, before)._replace(fits=True)
        trial = _Trial(None, FitResult(limit, before, before), excess <= 0)
        for share in _ROOM_SHARES:
            if trial.fits:
                break
            plan = Plan(ledger, gauge, self._answers).fit(budget, excess, share)
            trial = self._trial(ledger, plan, before)
        return trial

    def _trial(self, ledger: Ledger, plan: Plan, before: int) -> _Trial:
        """Measure exactly what a plan would lead to."""
        plan.add_to(draft := Draft(ledger, self._now))
        after, limit = self._gauge(draft.result()), self._limit_of(ledger)
        changes = map(tuple, (plan.hidden(), plan.summarized(), plan.folded()))
        return _Trial(
            plan, FitResult(limit, before, after.tokens(), *changes), after.excess(limit) <= 0
        )

    def _limit_of(self, ledger: Ledger) -> int:
        return context_limit(ledger.metadata) if self._limit is None else self._limit

    def _gauge(self, ledger: Ledger) -> Gauge:
        if self._format is None:
            return TextGauge(ledger, self._now, self._limit_of(ledger))
        return MessageGauge(ledger, self._format, self._image_tokens, self._limit_of(ledger))


def undo_compaction(draft: Draft) -> EventId | None:
    """Add the event that takes the newest compaction back, if there is one."""
    return draft.add(CompactionUndone()) if draft.result().view(Folds).current else None


def _summary(answer: object) -> str | None:
    text = "" if answer is None else require_text(answer, "a summary")
    return text if text.strip() else None
