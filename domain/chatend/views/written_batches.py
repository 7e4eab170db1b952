"""The batches that were written under an idempotency ID."""

from collections.abc import Sequence

from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.events import (
    BoxCreated,
    BoxDehydrated,
    BoxRehydrated,
    BoxSummarized,
    CapacityError,
    Event,
    EventKind,
    Note,
)
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.chatend.views.folds import Compacted, CompactionUndone

_RESHAPING = (BoxDehydrated, BoxSummarized, BoxRehydrated, CapacityError)
_RESHAPING_LABELS = (Compacted.event_label, CompactionUndone.event_label)


class BatchEnded(CustomEvent, label="session-history.batch"):
    """The last event of a batch that has an ID. So a fork has the ID only with the whole batch."""

    idempotency_id: str
    first_event: EventId


class WrittenBatches(View):
    """Knows where each batch with an ID began."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.starts: dict[str, EventId] = {}
        self._past: Ledger | None = None

    def apply(self, events: list[Event]) -> None:
        """Note the batches that the new events end."""
        for event in events:
            if ended := BatchEnded.found_in(event.kind):
                self.starts.setdefault(
                    ended.idempotency_id, max(1, min(ended.first_event, event.id))
                )

    def before(self, idempotency_id: str) -> Ledger:
        """Return the state that a batch was decided on. It is valid until the next call."""
        length, past = self.starts[idempotency_id] - 1, self._past
        # Repeated work goes through its batches in order, so each replay continues the last.
        if past is None or past.length > length:
            past = self.ledger.at(0)
        self._past = past.apply(self.ledger.events[past.length : length])
        return self._past


def only_reshapes(events: Sequence[Event]) -> bool:
    """Tell whether a batch adds no content: it hides, summarizes or restores boxes, or fails to."""
    if type(events[0].kind) is BoxCreated:  # The usual case is answered quickly.
        return False
    return all(_reshapes(it.kind) or BatchEnded.found_in(it.kind) for it in events)


def _reshapes(kind: EventKind) -> bool:
    return kind.label in _RESHAPING_LABELS if type(kind) is Note else isinstance(kind, _RESHAPING)
