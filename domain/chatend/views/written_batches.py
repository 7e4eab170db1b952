"""The batches that were written under an idempotency ID."""

import re
from collections.abc import Sequence

from pydantic_core import to_json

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

_NUMBER = re.compile(rb"[0-9]+")
_RESHAPING = (BoxDehydrated, BoxSummarized, BoxRehydrated, CapacityError)
_RESHAPING_LABELS = (Compacted.event_label, CompactionUndone.event_label)


class BatchEnded(CustomEvent, label="session-history.batch"):
    """The last event of a batch that has an ID. So a fork has the ID only with the whole batch."""

    idempotency_id: str
    first_event: EventId


class WrittenBatches(View):
    """Knows where each batch with an ID began.

    The IDs grow without end, so the saved ones stay JSON text, which is searched. A tab comes
    before each, and JSON has no other.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._new: dict[str, EventId] = {}
        self._text = b"{}"
        self._past: Ledger | None = None

    def apply(self, events: list[Event]) -> None:
        """Note the batches that the new events end."""
        for event in events:
            if ended := BatchEnded.found_in(event.kind):
                self._new.setdefault(ended.idempotency_id, max(1, min(ended.first_event, event.id)))

    def start_of(self, idempotency_id: str) -> EventId | None:
        """Return the first event of the batch that has an ID."""
        key = b"\t%b:" % to_json(idempotency_id)
        if (at := self._text.find(key)) < 0:
            return self._new.get(idempotency_id)
        return int(_NUMBER.findall(self._text, at + len(key), at + len(key) + 21)[0])

    def save(self) -> bytes:
        """Return the IDs as a JSON object. Of two batches with one ID, the first stays first."""
        if self._new:
            members = [b"\t%b:%d" % (to_json(key), start) for key, start in self._new.items()]
            self._text = b"{%b}" % b",".join(filter(None, [self._text[1:-1], *members]))
            self._new = {}
        return self._text

    def restore(self, state: bytes, attachments: dict[str, bytes]) -> None:
        """Keep the text as it is."""
        self._text = state

    def before(self, idempotency_id: str) -> Ledger:
        """Return the state that a batch was decided on. It is valid until the next call."""
        length, past = (self.start_of(idempotency_id) or 1) - 1, self._past
        # Repeated work goes through its batches in order, so each replay continues the last.
        if past is None or past.length > length:
            past = self.ledger.at(length)
        self._past = past.apply(self.ledger.events[past.length : length])
        return self._past


def only_reshapes(events: Sequence[Event]) -> bool:
    """Tell whether a batch adds no content: it hides, summarizes or restores boxes, or fails to."""
    if type(events[0].kind) is BoxCreated:  # The usual case is answered quickly.
        return False
    return all(_reshapes(it.kind) or BatchEnded.found_in(it.kind) for it in events)


def _reshapes(kind: EventKind) -> bool:
    return kind.label in _RESHAPING_LABELS if type(kind) is Note else isinstance(kind, _RESHAPING)
