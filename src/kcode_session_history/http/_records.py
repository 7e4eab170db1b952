"""Puts the presentation keys into a record that a client reads, and takes them out again."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import with_config
from typing_extensions import TypedDict

from kcode_session_history._reports import SUMMARY_KEYS
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.events import BoxCreated, Event
from kcode_session_history.domain.chatend.projection import ContextProjection
from kcode_session_history.domain.checks import adapter
from kcode_session_history.domain.control import checkpoints
from kcode_session_history.domain.control.records import Phase
from kcode_session_history.wiring import SessionHistory


# These name only the parts that need a schema, so that all of it is written in one pass.
@with_config(extra="allow")
class _State(TypedDict, total=False):
    boxes: dict[int, BoxState]
    context: ContextProjection


@with_config(extra="allow")
class _Record(TypedDict):
    state: _State


def whole_record(history: SessionHistory, session_id: str) -> bytes:
    """Give a record with its events, its transcript and, if it can be replayed, its context."""
    view = history.read(session_id)
    record = view.record.to_dict()
    # An old journal may hold snapshots. They are out of date, so they are never passed on.
    state = record["state"] = dict(checkpoints.without_snapshots(record["state"]))
    archived_elsewhere = view.record.phase is Phase.COMPLETE and not (view.events or view.state)
    if not archived_elsewhere:
        # Cut, because the log may have grown since the view was read.
        state["events"] = history.stored_events(session_id)[: len(view.events)]
        state["transcript"] = _transcript(view.events)
    if view.state and view.context:
        state["boxes"] = dict(view.state.boxes)
        state["context"] = view.context
        state["chatendText"] = view.context.render()
    return adapter(_Record).dump_json(record)


def checkpoint_in(state: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Get the checkpoint out of a state that a client sent back. A summary's holds none."""
    if state is None or state.keys() >= SUMMARY_KEYS:
        return None
    return checkpoints.without_snapshots(state)


def _transcript(events: Iterable[Event]) -> list[dict[str, Any]]:
    entries = []
    for event in events:
        box = event.kind
        if isinstance(box, BoxCreated) and box.owner.kind in ("user", "kennedy"):
            content = box.content
            entry = {
                "boxId": event.id,
                "role": box.owner.kind,
                "content": content.text,
                "objects": content.objects,
            }
            if isinstance(content.metadata, dict) and "inputKind" in content.metadata:
                entry["inputKind"] = content.metadata["inputKind"]
            entries.append(entry)
    return entries
