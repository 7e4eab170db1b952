"""What every recorder of positional streams needs."""

from collections.abc import Sequence

from eventsourcing.persistence import IntegrityError, StoredEvent


def check_follows(events: Sequence[StoredEvent], version: int) -> None:
    """Refuse a batch that is not the next events of one stream."""
    for expected, event in enumerate(events, version + 1):
        if event.originator_version != expected or event.originator_id != events[0].originator_id:
            raise IntegrityError(f"the next version of {events[0].originator_id} is {expected}")


def narrow(
    events: Sequence[StoredEvent], lte: int | None, desc: bool, limit: int | None
) -> Sequence[StoredEvent]:
    """Apply the rest of a `select_events` query."""
    if lte is not None:
        events = [event for event in events if event.originator_version <= lte]
    if desc:
        events = events[::-1]
    return events if limit is None else events[:limit]
