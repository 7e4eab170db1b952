"""Copies a whole store. It uses only the ports, so it works between any two kinds of store."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

from eventsourcing.persistence import StoredEvent

from kcode_session_history.application.object_data import drain
from kcode_session_history.application.ports.catalog import Listing
from kcode_session_history.application.ports.store import Store
from kcode_session_history.application.ports.streams import LogHeader
from kcode_session_history.domain.chatend.events import allocates_object
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.checks import is_plain_id
from kcode_session_history.domain.control.records import CompletionReceipt
from kcode_session_history.domain.control.state import Control, Key
from kcode_session_history.domain.errors import ConflictError, CorruptionError, NotFoundError
from kcode_session_history.infrastructure.codecs import CODECS
from kcode_session_history.wiring import open_store

__all__ = ["CopyReport", "copy_store"]

Progress = Callable[[Sequence[Any], str], Iterable[Any]]

_decode_event = CODECS.log.to_domain_event
_decode_record = CODECS.journal.to_domain_event


@dataclass(slots=True)
class CopyReport:
    """What the target now holds, all of it read back and compared with the source."""

    sessions: int = 0
    events: int = 0
    objects: int = 0
    receipts: int = 0
    archived: int = 0
    """How many archives and archived objects the receipts name."""
    elsewhere: list[str] = field(default_factory=list)
    """The archive IDs that receipts name in an external archive. They are not copied."""


def copy_store(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    progress: Progress = lambda items, _label: items,
) -> CopyReport:
    """Copy a store that nobody is using to a new one, and verify it. The source does not change.

    After an interruption, call it again. Nothing is ever overwritten: a target that holds anything
    but a part of the source raises `ConflictError`. `progress` wraps each step's list of work.
    """
    with (
        closing(open_store(source, read_only=True)) as old,
        closing(open_store(target)) as new,
    ):
        # Two locations can name the same store. If they do, `old` sees `new`'s claimant as alive.
        if old.holder(new.claimant()).alive:
            raise ConflictError("the source and the target are the same store")
        receipts, sessions = old.receipts.all(), _sessions_in_progress(old)
        listed = new.receipts.all()
        if listed != receipts[: len(listed)] or not {*new.session_ids()} <= {*old.session_ids()}:
            raise ConflictError("the target holds other sessions; copy to a new store")
        new.recover()

        report = CopyReport(sessions=len(sessions), receipts=len(receipts))
        for receipt in progress(receipts, "Copying receipts"):
            _copy_archived(old, new, receipt, report)
            new.receipts.append(receipt)
        for session_id in progress(sessions, "Copying sessions"):
            _copy_session(old, new, session_id)

        # Reread the source too, to detect a writer that was not stopped.
        for session_id in progress(sessions, "Verifying"):
            _verify_session(old, new, session_id, report)
        same_sessions = _sessions_in_progress(old) == _sessions_in_progress(new)
        if not same_sessions or old.receipts.all() != new.receipts.all():
            raise _differs("the list of sessions")
    return report


class _SessionParts(NamedTuple):
    """Everything in a session except its objects' data. A part that is not stored is empty."""

    header: LogHeader | None
    events: Sequence[StoredEvent]
    sealed: bool
    records: Sequence[StoredEvent]
    control: Control

    @classmethod
    def read(cls, store: Store, session_id: str) -> "_SessionParts":
        with store.lock(session_id):
            stored = store.journals.select_events(session_id)
            # A journal that was compacted need not start at 1.
            records = [
                StoredEvent(session_id, n, it.topic, it.state) for n, it in enumerate(stored, 1)
            ]
            control = Control(session_id).evolve(map(_decode_record, records))
            try:
                info = store.logs.info(session_id)
            except NotFoundError:
                if records:
                    raise CorruptionError(f"the log of session {session_id} is missing") from None
                return cls(None, [], False, records, control)
            return cls(
                info.header, store.logs.select_events(session_id), info.sealed, records, control
            )

    @property
    def log(self) -> object:
        return self.header, [event.state for event in self.events]

    @property
    def state(self) -> object:
        """The state that the journal replays to, which compaction does not change."""
        return self.control.snapshot() if self.control.exists else self.control.foreign

    def objects(self) -> list[EventId]:
        events = map(_decode_event, self.events)
        return [event.id for event in events if allocates_object(event.kind)]


def _sessions_in_progress(store: Store) -> list[str]:
    # A crash may have left a completed session's files behind.
    return sorted(it for it in store.session_ids() if not store.receipts.find(Key("session", it)))


def _copy_archived(old: Store, new: Store, receipt: CompletionReceipt, report: CopyReport) -> None:
    named = [receipt.session_object_id, receipt.control_object_id, *receipt.object_ids.values()]
    required = {name: _is_archived(old, name) for name in named if isinstance(name, str)}
    missing = [name for name, held in required.items() if not held]
    # Completion put all of these in one archive, so finding only some means data was lost.
    if receipt.control_object_id and missing and any(required.values()):
        raise CorruptionError(f"the archive has lost {missing[0]}, of session {receipt.session_id}")
    nodes = [name for name in receipt.node_ids.values() if _is_archived(old, name)]
    for archive_id in chain(filter(required.get, required), nodes):
        try:
            drain(new.archive.read(archive_id))
        except (NotFoundError, CorruptionError):
            new.archive.put(old.archive.read(archive_id))
            drain(new.archive.read(archive_id))  # an ID is its data's hash, which reading checks
        report.archived += 1
    report.elsewhere += missing


def _is_archived(store: Store, archive_id: object) -> bool:
    if not isinstance(archive_id, str) or not is_plain_id(archive_id):
        return False
    try:
        next(store.archive.read(archive_id), None)
    except NotFoundError:
        return False
    return True


def _copy_session(old: Store, new: Store, session_id: str) -> None:
    """Copy the missing parts. The journal goes last, because it makes the session visible."""
    wanted, found = _SessionParts.read(old, session_id), _SessionParts.read(new, session_id)
    if wanted.header is None or (found.header and found.log != wanted.log):
        raise _differs(f"session {session_id}")
    if found.records:
        return
    with new.transaction():
        if found.header is None:
            new.logs.create(wanted.header, wanted.events)
        for event_id in wanted.objects():
            name, media_type, *_ = old.objects.describe(session_id, event_id)
            data = old.objects.read(session_id, event_id)
            with new.objects.stage(session_id, data, name, media_type) as it, new.lock(session_id):
                it.place(event_id, name)
        with new.lock(session_id):
            if wanted.sealed:
                new.logs.seal(session_id, len(wanted.events))
            new.journals.insert_events(wanted.records)
            if wanted.control.exists:
                new.catalog.put(Listing.of(wanted.control), wanted.control.new_keys)


def _verify_session(old: Store, new: Store, session_id: str, report: CopyReport) -> None:
    wanted, found = _SessionParts.read(old, session_id), _SessionParts.read(new, session_id)
    if (found.log, found.sealed, found.state) != (wanted.log, wanted.sealed, wanted.state):
        raise _differs(f"session {session_id}")
    for event_id in wanted.objects():
        if _fingerprint(old, session_id, event_id) != _fingerprint(new, session_id, event_id):
            raise _differs(f"object {event_id} of session {session_id}")
        report.objects += 1
    report.events += len(wanted.events)


def _fingerprint(store: Store, session_id: str, event_id: EventId) -> object:
    info, hasher = store.objects.describe(session_id, event_id), sha256()
    for chunk in store.objects.read(session_id, event_id):
        hasher.update(chunk)
    return info.file_name, info.media_type, hasher.digest()


def _differs(what: str) -> ConflictError:
    return ConflictError(
        f"{what} differs between the two stores, so one of them has been in use; "
        "stop every writer, and copy to a new store"
    )
