"""Snapshots as files. Each is written in place, since its checksum shows a torn one."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from eventsourcing.persistence import StoredEvent

from kcode_session_history.application.ports.streams import SnapshotRecorder
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import Files
from kcode_session_history.infrastructure.stored_events import TailRecorder


class FileSnapshots(TailRecorder, SnapshotRecorder):
    """The snapshots of a directory. A snapshot states its own position, so each version is 1."""

    def __init__(self, files: Files, layout: Layout) -> None:
        self._files, self._layout = files, layout

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        for event in stored_events:
            self._files.overwrite(self._layout.snapshot(str(event.originator_id)), event.state)

    def read_after(self, originator_id: UUID | str, version: int) -> Sequence[StoredEvent]:
        state = self._files.read_file(self._layout.snapshot(str(originator_id)))
        return [StoredEvent(originator_id, 1, "snapshot", state)] if state and not version else []
