"""A checkpoint: the caller's state, and the keys in it that the library owns."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.checks import adapter, require_mapping
from kcode_session_history.domain.control.records import SessionRecord
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.json_values import FrozenDict, freeze, freeze_parsed

OWNED_KEYS = frozenset(
    {
        "sessionId",
        "sessionType",
        "startedAt",
        "startIdempotencyId",
        "ingressSource",
        "chatendMetadata",
        "forkedFrom",
    }
)
SNAPSHOT_KEYS = frozenset(
    {"boxes", "events", "context", "sessionStatus", "transcript", "chatendText"}
)

_KINDS = {
    "conversation": SessionKind.CONVERSATION,
    "telegram": SessionKind.TELEGRAM,
    "telegram-group": SessionKind.TELEGRAM_GROUP,
    "free-time": SessionKind.SELF_TIME,
    "audio": SessionKind.AUDIO_INGRESS,
    "history-ingress": SessionKind.HISTORY_INGRESS,
}
_TYPES = {kind: session_type for session_type, kind in _KINDS.items()}


def kind_of(session_type: str) -> SessionKind:
    """Give the Chatend kind that a session type stands for."""
    spelt_as_kind = (kind for kind in _TYPES if kind.name == session_type)
    return _KINDS.get(session_type) or next(spelt_as_kind, SessionKind.other(session_type))


def type_of(kind: SessionKind) -> str:
    """Give the session type that a Chatend kind stands for."""
    return _TYPES.get(kind, kind.name)


def first_state(
    metadata: SessionMetadata, session_type: str, given: Mapping[str, Any], **owned: Any
) -> FrozenDict:
    """Build the checkpoint of a new session."""
    owned |= {
        "sessionId": metadata.session_id,
        "sessionType": session_type,
        "startedAt": metadata.created_at,
        "chatendMetadata": adapter(SessionMetadata).dump_python(metadata, mode="json"),
    }
    return next_state(freeze_parsed(owned), given)


def next_state(current: Mapping[str, Any], given: Mapping[str, Any]) -> FrozenDict:
    """Replace the caller's keys, and carry the library's own."""
    state = freeze(require_mapping(given, "state"), "state")
    if snapshots := _snapshots_in(state):
        raise InvalidInputError(
            f"state must not hold {min(snapshots)!r}: it is rebuilt from the log on every read"
        )
    theirs = {key: item for key, item in state.items() if key not in OWNED_KEYS}
    return FrozenDict(theirs | {key: item for key, item in current.items() if key in OWNED_KEYS})


def without_snapshots(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drop the presentation snapshots. A state that has none is given back itself."""
    if not _snapshots_in(state):
        return state
    kept = _strip(state)
    if isinstance(ingress := kept.get("historyIngress"), Mapping):
        return FrozenDict(kept, historyIngress=_strip(ingress))
    return kept


def stored_metadata(record: SessionRecord) -> SessionMetadata | None:
    """Get the metadata for replay, if the record has any that can be read."""
    stored = record.state.get("chatendMetadata")
    try:
        metadata: SessionMetadata = adapter(SessionMetadata).validate_json(
            to_json(stored), extra="ignore"
        )
    except ValidationError:
        return None
    return metadata


def session_type(record: SessionRecord) -> str | None:
    """Get the session's type, if the record has one."""
    found = record.state.get("sessionType")
    return found if isinstance(found, str) else None


def kinds_of(record: SessionRecord) -> set[SessionKind]:
    """Give the kinds that the record's type and its metadata stand for."""
    kinds = {kind_of(session_type(record) or "conversation")}
    if metadata := stored_metadata(record):
        kinds.add(metadata.kind)
    return kinds


def _strip(state: Mapping[str, Any]) -> FrozenDict:
    return FrozenDict({key: item for key, item in state.items() if key not in SNAPSHOT_KEYS})


def _snapshots_in(state: Mapping[str, Any]) -> frozenset[str]:
    ingress = state.get("historyIngress")
    return SNAPSHOT_KEYS.intersection([*state, *(ingress if isinstance(ingress, Mapping) else ())])
