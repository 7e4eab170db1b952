"""Lookups for the adapters, which must find their session before every read and write."""

from kcode_session_history.application.creation import Creation
from kcode_session_history.application.ports import Position
from kcode_session_history.application.service import Service
from kcode_session_history.domain.control.records import SessionRecord
from kcode_session_history.domain.control.state import Key


def started(service: Creation, idempotency_id: str) -> SessionRecord | None:
    """Get the session that `start` made for an idempotency ID, without making one."""
    return service._replayed(Key("start", idempotency_id))


def is_unmoved(service: Service, record: SessionRecord) -> bool:
    """Tell that the catalog still lists a session where it did. If not, `get` says what changed.

    Unlike `get`, it takes no lock and reads no journal.
    """
    age, session_id = Position.of(record.updated_at, record.id)
    just_before = Position(age, session_id[:-1])
    found = service._controls.catalog().page(record.phase, just_before, 1)
    return bool(found) and found[0].id == session_id
