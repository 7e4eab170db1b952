"""Decides how many of a session's events a fork takes."""

from collections.abc import Iterable, Sequence

from kcode_session_history.domain.chatend.events import (
    Event,
    HistoryIngressStarted,
    SourceTerminated,
    ToolCompleted,
    ToolInvoked,
)
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.views.written_batches import BatchEnded
from kcode_session_history.domain.control.records import Phase, SessionRecord
from kcode_session_history.domain.messages.transcript import TOOL_INSTANCE, box_named_in

_INGRESS_MARKS = (SourceTerminated, HistoryIngressStarted)


def extended(at: EventId, later: Iterable[Event]) -> EventId:
    """Move a fork point over what belongs to its event: tool events, and the end of a batch."""
    for event in later:
        kind = event.kind
        if isinstance(kind, ToolInvoked | ToolCompleted) and kind.tool_instance == TOOL_INSTANCE:
            pointer = kind.arguments if isinstance(kind, ToolInvoked) else kind.outcome
            if box_named_in(pointer) is None:
                break
        elif (batch := BatchEnded.found_in(kind)) is None or batch.first_event > at:
            break
        at = event.id
    return at


def before_ingress(events: Sequence[Event], record: SessionRecord | None) -> EventId:
    """Return the last event of the conversation itself, without what ingress has added."""
    if record and record.phase is Phase.ACTIVE:
        return len(events)
    length = record.source_length if record else None
    if length is None:
        # Older records do not say. The marks that a fork inherited are not of its own ingress.
        inherited = record.inherited_events if record else 0
        starts = (it.id - 1 for it in events[inherited:] if type(it.kind) is HistoryIngressStarted)
        length = next(starts, len(events))
    length = min(length, len(events))
    while length and isinstance(events[length - 1].kind, _INGRESS_MARKS):
        length -= 1
    return length
