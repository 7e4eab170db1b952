"""Finds the events that a command was asked about: in a store, or in one log file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
from eventsourcing.persistence import StoredEvent

from kcode_session_history.cli._options import open_history, resolve_id
from kcode_session_history.cli._output import one_line
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.metadata import SessionMetadata, kind_of
from kcode_session_history.domain.control.records import Phase, SessionRecord
from kcode_session_history.domain.control.state import Control
from kcode_session_history.domain.errors import NotFoundError, StorageError
from kcode_session_history.infrastructure.codecs import CODECS, frames, journal_lines
from kcode_session_history.infrastructure.files.layout import JOURNAL, LOG


@dataclass(frozen=True)
class Source:
    """A log's events, with its state if the metadata for replay is known."""

    session_id: str
    created_at: str
    events: Sequence[Event]
    record: SessionRecord | None
    state: Chatend | None

    def replay(self, context_tokens: int, session_type: str | None) -> Chatend:
        """Replay the log, using the user's options in place of the missing metadata."""
        stored_type = self.record.session_type if self.record else None
        kind = kind_of(session_type or stored_type or "conversation")
        metadata = SessionMetadata(self.session_id, kind, self.created_at, context_tokens)
        return _replay(metadata, self.events)


def find_source(target: str, data: str | None) -> Source:
    """Read a log file, or else the session whose ID starts with `target`. Nothing is written."""
    if target.endswith(LOG) or (data is None and Path(target).is_file()):
        return _from_file(Path(target))
    with open_history(data) as history:
        view = history.read(resolve_id(history, target))
    record = view.record
    if record.phase is Phase.COMPLETE and not (view.events or view.state):
        raise NotFoundError(f"the archive {record.id} is not kept in this store")
    return Source(record.id, record.started_at, view.events, record, view.state)


def _from_file(path: Path) -> Source:
    # Decode the bytes directly: a store requires the log's original name, and copies get renamed.
    data = path.read_bytes()
    header, start = frames.decode_header(data, str(path))
    found = frames.scan(data, start, 0, str(path))
    if found.damage:
        raise found.damage
    events = [*map(CODECS.log.to_domain_event, _numbered(header.session_id, found.payloads))]
    record = _record_beside(path, header.session_id)
    metadata = record.metadata if record else None
    state = _replay(metadata, events) if metadata else None
    return Source(header.session_id, header.created_at, events, record, state)


def _record_beside(log: Path, session_id: str) -> SessionRecord | None:
    path = log.with_suffix(JOURNAL)
    try:
        found = journal_lines.scan(path.read_bytes(), 0, str(path))
        if found.damage:
            raise found.damage
        events = map(CODECS.journal.to_domain_event, _numbered(session_id, found.records))
        control = Control(session_id).evolve([*events])
    except FileNotFoundError:
        return None
    except StorageError as error:
        click.echo(one_line(f"Warning: the control file is left aside: {error}"), err=True)
        return None
    return control.record if control.exists else None


def _numbered(session_id: str, payloads: Sequence[bytes]) -> list[StoredEvent]:
    return [StoredEvent(session_id, number, "", it) for number, it in enumerate(payloads, 1)]


def _replay(metadata: SessionMetadata, events: Sequence[Event]) -> Chatend:
    return Chatend(Ledger(metadata).apply(events))
