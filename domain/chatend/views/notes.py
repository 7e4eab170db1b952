"""A log's notes, by label."""

from bisect import bisect_right
from typing import ClassVar, Self, cast

from kcode_session_history.domain.chatend.custom import LIBRARY_PREFIX
from kcode_session_history.domain.chatend.events import Event, Note
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View


class NoteIndex(View):
    """Finds the notes that have a label. The library's own are too many, and have their views."""

    SAVED: ClassVar = {"_event_ids": dict[str, list[EventId]]}

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._event_ids: dict[str, list[EventId]] = {}

    def apply(self, events: list[Event]) -> None:
        """File the new notes."""
        for event in events:
            if type(event.kind) is Note and not event.kind.label.startswith(LIBRARY_PREFIX):
                self._event_ids.setdefault(event.kind.label, []).append(event.id)

    def branch(self, ledger: Ledger) -> Self:
        """Copy the lists too."""
        twin = super().branch(ledger)
        vars(twin)["_event_ids"] = {label: ids.copy() for label, ids in self._event_ids.items()}
        return twin

    def after(self, label: str, event_id: EventId, last: int | None = None) -> list[Note]:
        """List the notes that follow an event, oldest first: all, or the last few."""
        events = self.ledger.events
        if label.startswith(LIBRARY_PREFIX):
            ids = [it.id for it in events if type(it.kind) is Note and it.kind.label == label]
        else:
            ids = self._event_ids.get(label, [])
        start = max(bisect_right(ids, event_id), len(ids) - last if last else 0)
        return [cast(Note, events.of(it).kind) for it in ids[start:]]
