"""Pins, which keep `fit` from shortening a box."""

from typing import ClassVar

from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import BoxCreated, CanonicalUpdated, Event
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.chatend.views.folds import BoxPinned
from kcode_session_history.domain.checks import require_count
from kcode_session_history.domain.errors import ConflictError, InvalidInputError


class Pins(View):
    """The pinned boxes. The newest `BoxPinned` event or `pinned` key in metadata decides."""

    SAVED: ClassVar = {"pinned": set[BoxId]}

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.pinned: set[BoxId] = set()

    def apply(self, events: list[Event]) -> None:
        """Follow the new events."""
        for event in events:
            kind = event.kind
            if type(kind) is BoxCreated or type(kind) is CanonicalUpdated:
                metadata = kind.content.metadata
                if isinstance(metadata, dict) and "pinned" in metadata:
                    self._set(kind.box_id, metadata["pinned"] is True)
            elif change := BoxPinned.found_in(kind):
                self._set(change.box_id, change.pinned)

    def _set(self, box_id: BoxId, pinned: bool) -> None:
        (self.pinned.add if pinned else self.pinned.discard)(box_id)


def pin(draft: Draft, box_id: BoxId, pinned: bool) -> EventId:
    """Add the event that pins or unpins a box."""
    if not isinstance(pinned, bool):
        raise InvalidInputError(f"pinned must be True or False, not {type(pinned).__name__}")
    if not draft.box(require_count(box_id, "box_id")).active:
        raise ConflictError(f"cannot pin box {box_id}: it is retired")
    return draft.add(BoxPinned(boxId=box_id, pinned=pinned))
