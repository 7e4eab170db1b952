"""Saves a ledger's live state as JSON, so that its old events need be neither read nor kept.

The state is a few named sections. One is the ledger's own, one belongs to each view, and the rest
are *attachments*: the boxes or the messages that are shown, for whoever last read them.
"""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

from typing_extensions import TypedDict

from kcode_session_history.domain.chatend.approvals import ApprovalStatuses
from kcode_session_history.domain.chatend.box_table import SavedBoxes
from kcode_session_history.domain.chatend.event_list import PAGE, EventList, EventSource
from kcode_session_history.domain.chatend.events import PendingKind
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId, PendingId
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.chatend.views.folds import Folds
from kcode_session_history.domain.chatend.views.notes import NoteIndex
from kcode_session_history.domain.chatend.views.rendered_text import RenderedText
from kcode_session_history.domain.chatend.views.spending import Spending
from kcode_session_history.domain.chatend.views.written_batches import WrittenBatches
from kcode_session_history.domain.checks import adapter
from kcode_session_history.domain.messages.added_messages import AddedMessages
from kcode_session_history.domain.messages.pins import Pins
from kcode_session_history.domain.messages.streamed_replies import StreamedText
from kcode_session_history.domain.messages.transcript import Transcript

_VIEWS: tuple[type[View], ...] = (
    ApprovalStatuses,
    Folds,
    NoteIndex,
    Pins,
    RenderedText,
    Spending,
    StreamedText,
    Transcript,
    WrittenBatches,
)
_WithAttachments: TypeAlias = RenderedText | Transcript | AddedMessages
_KEPT_PAGES = 32
_LEDGER = "Ledger"


class _SavedLedger(TypedDict):
    boxes: SavedBoxes
    stale: set[BoxId]
    pending: dict[PendingId, PendingKind]
    tool_boxes: dict[str, list[BoxId]]
    layouts: dict[str, list[BoxId]]
    in_force: list[EventId]


def save(ledger: Ledger) -> dict[str, bytes]:
    """Return the sections of a ledger as it is now. Hold its lock."""
    _save_views(ledger)
    sections = {_LEDGER: adapter(_SavedLedger).dump_json(_own_state(ledger)), **ledger.saved}
    for name, attached in _attachments(ledger).items():
        sections.update((f"{name}/{key}", section) for key, section in attached.items())
    return sections


def restore(
    ledger: Ledger, length: int, sections: Mapping[str, bytes], source: EventSource
) -> Ledger:
    """Bring an empty ledger to the state after some events. It may raise `ValidationError`."""
    own: _SavedLedger = adapter(_SavedLedger).validate_json(sections[_LEDGER])
    ledger.length = ledger.saved_at = length
    ledger.events = EventList().unloaded(length, source)
    ledger.boxes.restore(ledger.events, own["boxes"])
    ledger.stale, ledger.pending = own["stale"], own["pending"]
    ledger.tool_boxes, ledger.layouts = own["tool_boxes"], own["layouts"]
    ledger.put_in_force(own["in_force"])
    ledger.saved = {kind.__name__: sections[kind.__name__] for kind in _VIEWS}
    for name, section in sections.items():
        view, _, key = name.partition("/")
        if key:
            ledger.attachments.setdefault(view, {})[key] = section
    _set_base(ledger, sections[_LEDGER], source)
    return ledger


def has_dead_weight(ledger: Ledger) -> bool:
    """Tell whether much of what a ledger has in memory is no longer shown."""
    shown = len(ledger.view(Folds).shown)
    dead_boxes = len(ledger.boxes.in_memory) - shown
    return dead_boxes > max(128, shown // 2) or ledger.events.in_memory > 4096 + 8 * shown


def unload(ledger: Ledger, source: EventSource) -> None:
    """Drop the old events, and the boxes that are not shown, from memory. Hold the lock."""
    _save_views(ledger)
    own = _own_state(ledger)
    # The next fit works on what follows the summary, so a little of that stays.
    _, last_folded = ledger.view(Folds).place
    count = min(max(last_folded - PAGE, ledger.length - _KEPT_PAGES * PAGE), ledger.length - PAGE)
    events = ledger.events.unloaded(max(count, ledger.events.old_count), source)
    ledger.boxes.restore(events, own["boxes"], kept=ledger.view(Folds).shown)
    ledger.events = events
    _set_base(ledger, adapter(_SavedLedger).dump_json(own), source)


def _set_base(ledger: Ledger, own: bytes, source: EventSource) -> None:
    blank = partial(Ledger, ledger.initial_metadata, ledger.pricing, ledger.objects)
    length, sections = ledger.length, {_LEDGER: own, **ledger.saved}
    ledger.base = length, lambda: restore(blank(), length, sections, source)


def _save_views(ledger: Ledger) -> None:
    kinds = {*_VIEWS, *ledger.views}
    if AddedMessages.__name__ in ledger.attachments:  # It starts from the old `saved_at`.
        kinds.add(AddedMessages)
    # All catch up before any is saved.
    views: dict[type, View] = {kind: ledger.view(kind) for kind in kinds}
    saved = {kind.__name__: views[kind].save() for kind in _VIEWS}
    ledger.saved, ledger.saved_at = saved, ledger.length


def _own_state(ledger: Ledger) -> _SavedLedger:
    return _SavedLedger(
        boxes=ledger.boxes.save(ledger.view(Folds).shown),
        stale=ledger.stale,
        pending=ledger.pending,
        tool_boxes=ledger.tool_boxes,
        layouts=ledger.layouts,
        in_force=sorted([*ledger.in_force.values(), *ledger.calls.event_ids()]),
    )


def _attachments(ledger: Ledger) -> dict[str, dict[str, bytes]]:
    """Attach what was read. Failing that, attach what the last snapshot had, or else guess."""
    views: list[_WithAttachments] = [ledger.view(RenderedText), ledger.view(Transcript)]
    if AddedMessages in ledger.views:
        views.append(ledger.view(AddedMessages))
    chosen = [view for view in views if view.was_read]
    if not chosen:
        restored = {type(view).__name__: view.attachments(only_restored=True) for view in views}
        if any(restored.values()):
            return restored
        chosen = _likely_to_be_read(ledger)
    return {type(view).__name__: view.attachments() for view in chosen}


def _likely_to_be_read(ledger: Ledger) -> list[_WithAttachments]:
    if ledger.view(Transcript).newest_format() is None:
        return [ledger.view(RenderedText)]
    if ledger.view(Folds).folded_count:  # The added messages are then far more than is shown.
        return [ledger.view(Transcript)]
    return [ledger.view(Transcript), ledger.view(AddedMessages)]
