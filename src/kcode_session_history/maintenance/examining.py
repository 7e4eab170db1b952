"""Reads a whole session to find how much of it is intact, for both `verify` and `salvage`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from eventsourcing.persistence import StoredEvent

from kcode_session_history.application.object_data import drain
from kcode_session_history.application.ports.store import Store
from kcode_session_history.domain.chatend.events import allocates_object
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.checks import require_filled
from kcode_session_history.domain.control.state import SNAPSHOT, Control
from kcode_session_history.domain.errors import (
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    StorageError,
)
from kcode_session_history.infrastructure.codecs import CODECS
from kcode_session_history.infrastructure.files.file_store import FileStore
from kcode_session_history.maintenance import sound_prefix
from kcode_session_history.maintenance.findings import Finding, FindingKind
from kcode_session_history.maintenance.sound_prefix import SoundPrefix
from kcode_session_history.wiring import open_store

Location: TypeAlias = str | os.PathLike[str] | Store
Progress: TypeAlias = Callable[[list[str], str], Iterable[str]]
"""A callback that takes one stage's IDs and a label, and yields the IDs one by one."""

_decode_record = CODECS.journal.to_domain_event


@dataclass(slots=True)
class Examination:
    """The result of examining a session. `control` and `objects` come from its intact records."""

    id: str
    log: SoundPrefix
    journal: SoundPrefix
    control: Control
    objects: list[EventId] = field(default_factory=list)
    bad_objects: dict[EventId, Finding] = field(default_factory=dict)

    def findings(self) -> list[Finding]:
        """List everything that is wrong with the session."""
        found = [*self._findings_in(self.log), *self._findings_in(self.journal)]
        if self.control.exists or self.journal.error or not self.log.payloads:
            return [*found, *self.bad_objects.values()]
        message = f"the log has {len(self.log.payloads)} event(s), but no lifecycle record"
        if self.bad_objects:  # as when a fork was interrupted
            message += f", and {len(self.bad_objects)} of its objects cannot be read"
        return [*found, Finding(FindingKind.ORPHAN, message, self.id, self.log.path)]

    def _findings_in(self, records: SoundPrefix) -> Iterator[Finding]:
        if records.error:
            offset = records.end if records.path else None
            yield Finding.of(records.error, self.id, records.path, offset)
        elif len(records.data) > records.end:
            yield Finding.torn_tail(self.id, records.path, records.end, len(records.data))


@contextmanager
def reading(location: Location) -> Iterator[Store]:
    """Open a store that exists, read-only. One that is already open is used as it is."""
    if isinstance(location, Store):
        yield location
    else:
        with closing(open_store(location, read_only=True)) as store:
            yield store


def resolve(prefix: str, names: Mapping[str, str]) -> str:
    """Return the value of the one name that starts with `prefix`. An exact match wins."""
    if require_filled(prefix, "id") in names:
        return names[prefix]
    matches = {meant for name, meant in names.items() if name.startswith(prefix)}
    if not matches:
        raise NotFoundError(f"no session starts with {prefix!r:.80}")
    if len(matches) > 1:
        raise InvalidInputError(f"{len(matches)} sessions start with {prefix!r:.80}")
    return matches.pop()


def examine(store: Store, session_id: str) -> Examination:
    """Read and replay a session's journal and log, and hash its objects."""
    with store.lock(session_id):
        if isinstance(store, FileStore):
            log = sound_prefix.read_log(store.files, store.layout.log(session_id), session_id)
            journal = sound_prefix.read_journal(store.files, store.layout.journal(session_id))
        else:
            log, journal = _read_through_ports(store, session_id)
        found = Examination(session_id, log, journal, Control(session_id))
        _replay(session_id, journal, lambda stored: found.control.evolve([_decode_record(stored)]))
        if not journal.error:
            try:
                store.check_catalog(found.control)
            except StorageError as error:
                journal.error = error
    if not log.found and (journal.payloads or journal.error):
        log.error = CorruptionError("the log is missing")

    metadata = found.control.record.metadata if found.control.exists else None
    metadata = metadata or SessionMetadata(session_id, SessionKind.CONVERSATION, "", 0)
    ledger, decode_event = Ledger(metadata), CODECS.log.to_domain_event
    _replay(session_id, log, lambda stored: ledger.apply([decode_event(stored)]))

    events = ledger.events[: len(log.payloads)]
    found.objects = [event.id for event in events if allocates_object(event.kind)]
    for event_id in found.objects:
        try:
            drain(store.objects.read(session_id, event_id))
        except StorageError as error:
            layout = store.layout if isinstance(store, FileStore) else None
            path = layout.object(session_id, event_id) if layout else None
            found.bad_objects[event_id] = Finding.of(error, session_id, path)
    return found


def _replay(session_id: str, records: SoundPrefix, apply: Callable[[StoredEvent], object]) -> None:
    for index, payload in enumerate(records.payloads):
        try:
            apply(StoredEvent(session_id, index + 1, "", payload))
        except StorageError as error:
            sound_prefix.reject(records, index, error)
            return


def _read_through_ports(store: Store, session_id: str) -> tuple[SoundPrefix, SoundPrefix]:
    log, journal = SoundPrefix(), SoundPrefix()
    try:
        log.header = store.logs.info(session_id).header
    except NotFoundError:
        log.found = False
    except StorageError as error:
        log.error = error
    for records, recorder in ((log, store.logs), (journal, store.journals)):
        try:
            stored = recorder.select_events(session_id)
            records.payloads = [event.state for event in stored]
            # Only compaction drops a journal's first records.
            starts_late = stored and stored[0].originator_version > 1
            if starts_late and _decode_record(stored[0]).name != SNAPSHOT:
                raise CorruptionError("the first control records are missing")
        except StorageError as error:
            records.error = error
    return log, journal


def check_feed(store: Store) -> None:
    """Read the whole feed, and raise `CorruptionError` if any of it is damaged or lost."""
    head = 0
    for entry in store.feed.entries() if store.feed else ():
        if entry.end not in (0, head := head + len(entry.names)):
            raise CorruptionError(f"the feed has lost an entry before position {entry.end}")
