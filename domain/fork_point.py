"""Decides how many of a session's events a fork takes."""

from collections.abc import Iterable, Iterator, Sequence

from kcode_session_history.domain.chatend.events import (
    BoxCreated,
    Event,
    HistoryIngressStarted,
    SourceTerminated,
    ToolCompleted,
    ToolInvoked,
    box_named_in,
)
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.tool_calls import MESSAGE_TOOL
from kcode_session_history.domain.chatend.views.written_batches import BatchEnded
from kcode_session_history.domain.control.records import Phase, SessionRecord
from kcode_session_history.domain.messages import media

_INGRESS_MARKS = (SourceTerminated, HistoryIngressStarted)


def belonging(taken: Sequence[Event], later: Iterable[Event]) -> Iterator[Event]:
    """Yield the later events that belong to some taken ones, such as a message's media."""
    needed = max(map(_last_object, taken), default=0)
    for event in later:
        if event.id > needed and not _follows_on(event):
            return
        needed = max(needed, _last_object(event))
        yield event


def _last_object(event: Event) -> EventId:
    if type(kind := event.kind) is not BoxCreated or kind.content.metadata is None:
        return 0
    return max((name.number for name, *_ in media.references(kind.content)), default=0)


def _follows_on(event: Event) -> bool:
    """Tell whether an event is a message's tool event, or the end of its batch."""
    kind = event.kind
    if isinstance(kind, ToolInvoked | ToolCompleted) and kind.tool_instance == MESSAGE_TOOL:
        pointer = kind.arguments if isinstance(kind, ToolInvoked) else kind.outcome
        return box_named_in(pointer) is not None
    batch = BatchEnded.found_in(kind)
    return batch is not None and batch.first_event < event.id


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
