"""A log's notes, by label."""

from bisect import bisect_right
from operator import itemgetter
from typing import Self

from kcode_session_history.domain.chatend.events import Event, Note
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View


class NoteIndex(View):
    """Finds the notes that have a label, without a pass over the other events."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._notes: dict[str, list[tuple[EventId, Note]]] = {}

    def apply(self, events: list[Event]) -> None:
        """File the new notes."""
        for event in events:
            if type(event.kind) is Note:
                self._notes.setdefault(event.kind.label, []).append((event.id, event.kind))

    def branch(self, ledger: Ledger) -> Self:
        """Begin again, because the lists cannot be shared."""
        return type(self)(ledger)

    def after(self, label: str, event_id: EventId) -> list[Note]:
        """List the notes that follow an event, oldest first."""
        notes = self._notes.get(label, [])
        return [note for _, note in notes[bisect_right(notes, event_id, key=itemgetter(0)) :]]

    def last(self, label: str) -> Note | None:
        """Return the newest note."""
        return self._notes[label][-1][1] if label in self._notes else None
