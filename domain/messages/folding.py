"""The two ends of a compaction: what the user's function is given, and the event that results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from kcode_session_history.domain.chatend import notices
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.views.folds import Compacted, Folds
from kcode_session_history.domain.messages import cutting
from kcode_session_history.domain.messages.export import Outgoing
from kcode_session_history.domain.messages.gauges import Gauge, cut_to_size
from kcode_session_history.domain.messages.transcript import Transcript

_INPUT_SHARE = 0.85
"""The rest of the limit is left for the prompt that asks for the summary."""
_SMALLEST_CUT = 400


@dataclass(frozen=True, slots=True)
class CompactorInput:
    """The messages for one call of the user's `compact`."""

    messages: Outgoing
    box_ids: frozenset[BoxId]
    """The boxes that are being folded."""
    unread: int
    """How many of them did not fit into the messages."""
    made_at: EventId

    def is_current(self, ledger: Ledger) -> bool:
        """Tell whether the boxes still say what they did, and nobody has folded any since."""
        boxes = [ledger.boxes[box_id] for box_id in self.box_ids]
        is_same = all(box.active and box.canonical_event <= self.made_at for box in boxes)
        return is_same and ledger.view(Folds).moved_at <= self.made_at


@dataclass(frozen=True, slots=True)
class NewSummary:
    """What the user's `compact` has said."""

    text: str
    about: CompactorInput


def compactor_input(
    ledger: Ledger, gauge: Gauge, exchanges: Sequence[Sequence[BoxId]], budget: int
) -> CompactorInput:
    """Return the previous summary and some exchanges, as they were last sent, within a budget.

    The largest boxes are cut. If that is not enough, the oldest exchanges are left out.
    """
    fold, space = ledger.view(Folds).current, int(_INPUT_SHARE * budget)
    summary = _cut_summary(fold.text if fold else "", space // 2, gauge.summary_size)
    space -= gauge.summary_size(summary)
    entries, box_ids = ledger.view(Transcript).entries, frozenset(chain.from_iterable(exchanges))
    # The provider's own block stands for what precedes it.
    sizes = {it: gauge.size(entries[it]) for it in box_ids if it >= gauge.block}
    cap = max(cutting.water_level(list(sizes.values()), space), _SMALLEST_CUT)
    bodies: dict[BoxId, str | None] = {}
    for exchange in reversed(exchanges):
        short: dict[BoxId, str | None] = {}
        for box in (ledger.boxes[it] for it in exchange if it in sizes):
            body = cut_to_size(ledger, gauge, box, cap) if sizes[box.id] > cap else None
            space -= sizes[box.id] if body is None else gauge.short_size(box, body)
            short[box.id] = body
        if space < 0:
            break
        bodies |= short
    messages = gauge.as_sent(dict(sorted(bodies.items())), summary)
    return CompactorInput(messages, box_ids, len(sizes) - len(bodies), ledger.length)


def compaction(
    ledger: Ledger, gauge: Gauge, exchanges: list[list[BoxId]], new: NewSummary | None, space: int
) -> tuple[Compacted, int]:
    """Return the event that folds some exchanges, and the size of its summary within a space."""
    folds, box_ids = ledger.view(Folds), list(chain.from_iterable(exchanges))
    old, all_folded = folds.current, folds.folded_count + len(box_ids)
    span = [*box_ids, old.first, old.last] if old else box_ids
    text = old.event.summary if old else ""
    left_out = old.event.left_out + len(box_ids) if old and text else all_folded
    if new:
        text, left_out = new.text, left_out - len(new.about.box_ids) + new.about.unread

    def size(text: str, left_out: int) -> int:
        return gauge.summary_size(notices.summary(text, left_out, min(span), max(span)))

    text = _cut_summary(text, space, lambda text: size(text, left_out))
    if not text:
        left_out = all_folded if size("", all_folded) <= space else 0
    return Compacted(exchanges=exchanges, summary=text, left_out=left_out), size(text, left_out)


def _cut_summary(text: str, space: int, measure: Callable[[str], int]) -> str:
    if not text or measure(text) <= space:
        return text
    return cutting.longest_cut(partial(notices.cut, text), len(text), space, measure)
