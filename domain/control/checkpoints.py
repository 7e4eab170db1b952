"""A checkpoint: the caller's state, and the keys in it that the library owns."""

from collections.abc import Mapping
from typing import Any

from kcode_session_history.domain.chatend.metadata import SessionMetadata
from kcode_session_history.domain.checks import adapter, require_mapping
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
    """Return the next checkpoint: the caller's keys from `given`, the library's from `current`."""
    state = freeze(require_mapping(given, "state"), "state")
    if snapshots := _snapshots_in(state):
        raise InvalidInputError(
            f"state must not hold {min(snapshots)!r}: it is rebuilt from the log on every read"
        )
    theirs = {key: item for key, item in state.items() if key not in OWNED_KEYS}
    return FrozenDict(theirs | {key: item for key, item in current.items() if key in OWNED_KEYS})


def without_snapshots(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drop the presentation snapshots. If there are none, return the same object."""
    if not _snapshots_in(state):
        return state
    kept = _strip(state)
    if isinstance(ingress := kept.get("historyIngress"), Mapping):
        return FrozenDict(kept, historyIngress=_strip(ingress))
    return kept


def _strip(state: Mapping[str, Any]) -> FrozenDict:
    return FrozenDict({key: item for key, item in state.items() if key not in SNAPSHOT_KEYS})


def _snapshots_in(state: Mapping[str, Any]) -> frozenset[str]:
    ingress = state.get("historyIngress")
    return SNAPSHOT_KEYS.intersection([*state, *(ingress if isinstance(ingress, Mapping) else ())])
