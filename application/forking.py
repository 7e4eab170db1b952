"""Starts a new session from another's past."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from eventsourcing.persistence import StoredEvent
from pydantic_core import to_json

from kcode_session_history.application import archives
from kcode_session_history.application.creation import Creation
from kcode_session_history.application.final_records import FinalRecords, read_final_records
from kcode_session_history.application.object_data import drain
from kcode_session_history.application.open_log import OpenLog
from kcode_session_history.application.ports import ObjectInfo
from kcode_session_history.application.reading import Reading
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.aggregate import Aggregate
from kcode_session_history.domain.chatend.events import allocates_object
from kcode_session_history.domain.chatend.identifiers import EventId, PendingId
from kcode_session_history.domain.chatend.metadata import SessionMetadata
from kcode_session_history.domain.checks import require_count, validating
from kcode_session_history.domain.control import checkpoints
from kcode_session_history.domain.control.records import CompletionReceipt, SessionRecord
from kcode_session_history.domain.errors import ConflictError, NotFoundError
from kcode_session_history.domain.values import unchecked

_trusted_metadata = unchecked(SessionMetadata)
_Object = tuple[ObjectInfo, Iterable[bytes]]


class _Past(NamedTuple):
    """How a session began, and its events as stored: so keys unknown to us are copied too."""

    metadata: SessionMetadata
    session_type: str | None
    events: Sequence[bytes]


class Forking(Creation, Reading):
    """Forks of sessions in any phase."""

    @validating
    def fork(self, id: str, *, at: EventId | None = None) -> Session:
        """Make an independent, active session with events 1 to `at`, or all, and their objects.

        It has no commands or stops. In every phase, its record's `state["forkedFrom"]` has the
        source's `sessionId` and the last `eventId` that they share.
        """
        self._backend.require_writable()
        if at is not None:
            require_count(at, "at")
        past = self._past(id, at)
        source = past.metadata
        # What the source was given need not pass today's rules for new values.
        metadata = _trusted_metadata(
            self._backend.new_id(),
            source.kind,
            self._backend.time_text(None),
            source.effective_context_tokens,
            source.channel,
        )
        stored = [
            StoredEvent(metadata.session_id, position, "event", state)
            for position, state in enumerate(past.events, 1)
        ]

        # All that is to be copied is checked first, so that a damaged source leaves nothing behind.
        events = list(map(self._backend.log_codec.to_domain_event, stored))
        replayed = Aggregate(metadata, self._backend.pricing).apply(events)
        objects = [event.id for event in events if allocates_object(event.kind)]
        read_object = self._object_reader(id)
        for event_id in objects:
            drain(read_object(event_id)[1])

        def copy_objects() -> None:
            for event_id in objects:
                about, chunks = read_object(event_id)
                with self._store.objects.stage(
                    metadata.session_id, chunks, about.file_name, about.media_type
                ) as staged:
                    staged.place(event_id, about.file_name)

        state = checkpoints.first_state(
            metadata,
            past.session_type or checkpoints.type_of(source.kind),
            {},
            forkedFrom={"sessionId": source.session_id, "eventId": len(events)},
        )
        self._create("start", metadata, state, stored, copy_objects)
        return Session(OpenLog(self._backend, metadata, replayed), self._logs.give_back)

    def _past(self, session_id: str, at: EventId | None) -> _Past:
        def known(metadata: SessionMetadata | None) -> SessionMetadata:
            if metadata is None:
                raise ConflictError(f"cannot fork session {session_id}: it has no chatendMetadata")
            return metadata

        def live(record: SessionRecord) -> _Past:
            metadata = known(checkpoints.stored_metadata(record))
            with self._store.lock(record.id):
                self._store.logs.info(record.id)  # or a missing log would read as an empty one
                stored = self._store.logs.select_events(record.id, lte=at and min(at, 2**62))
            events = [event.state for event in stored[:at]]
            return _Past(metadata, checkpoints.session_type(record), events)

        def completed(receipt: CompletionReceipt) -> _Past:
            archive = self._archive_of(receipt)
            if archive is None:
                raise ConflictError(f"cannot fork session {session_id}: it was archived elsewhere")
            # The archive has the metadata as it ended; the records have it as it began.
            final = read_final_records(self._backend.archive, receipt)
            first = checkpoints.stored_metadata(final.lifecycle) if final else None
            metadata = known(first or archives.archived_metadata(archive))
            return _Past(metadata, receipt.session_type, list(map(to_json, archive["events"][:at])))

        past = self._live_or_completed(session_id, live, completed)
        if at is not None and at > len(past.events):
            raise NotFoundError(f"session {session_id} has no event {at}")
        return past

    def _object_reader(self, session_id: str) -> Callable[[EventId], _Object]:
        """Read objects without replaying their session, even if it completes meanwhile."""
        final: dict[str, FinalRecords | None] = {}

        def read(event_id: EventId) -> _Object:
            def live(record: SessionRecord) -> _Object:
                about = self._store.objects.describe(record.id, event_id)
                return about, _begun(self._store.objects.read(record.id, event_id))

            def completed(receipt: CompletionReceipt) -> _Object:
                if session_id not in final:
                    final[session_id] = read_final_records(self._backend.archive, receipt)
                records, name = final[session_id], PendingId.from_event(event_id)
                if records is None or name not in records.objects:
                    raise NotFoundError(f"the archive has no object {name} of {session_id}")
                it, chunks = records.objects[name], self._backend.archive.read
                about = ObjectInfo(it.file_name, it.media_type, it.size)
                return about, chunks(receipt.object_ids[name])

            return self._live_or_completed(session_id, live, completed)

        return read


def _begun(chunks: Iterator[bytes]) -> Iterable[bytes]:
    """Open a stream now, while a failure can still be answered from the archive."""
    return chain([next(chunks, b"")], chunks)
