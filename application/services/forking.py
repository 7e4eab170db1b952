"""Starts a new session from another's past."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from eventsourcing.persistence import StoredEvent

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.object_data import ObjectSource, drain
from kcode_session_history.application.repositories.finder import (
    FoundSession,
    LiveSession,
    SessionFinder,
)
from kcode_session_history.application.repositories.log_cache import LogCache
from kcode_session_history.application.services.creation import CreationService
from kcode_session_history.application.session import Session
from kcode_session_history.domain import fork_point
from kcode_session_history.domain.chatend.events import PendingKind
from kcode_session_history.domain.chatend.identifiers import EventId, PendingId
from kcode_session_history.domain.chatend.metadata import SessionMetadata, type_of
from kcode_session_history.domain.checks import require_count, validating
from kcode_session_history.domain.control import checkpoints
from kcode_session_history.domain.errors import DAMAGE, ConflictError, NotFoundError
from kcode_session_history.domain.values import unchecked

_trusted_metadata = unchecked(SessionMetadata)


@dataclass(frozen=True)
class ForkService:
    """Forks sessions in any phase."""

    _backend: Backend
    _finder: SessionFinder
    _creation: CreationService
    _logs: LogCache

    @validating
    def fork(self, id: str, *, at: EventId | None = None) -> Session:
        """Make an independent, active session with events 1 to `at`, and their objects.

        By default it takes the whole conversation, but not its ingress. `at` moves forward over a
        message's tool events and media, so that they stay together.

        It has no commands or stops. In every phase, its record's `state["forkedFrom"]` has the
        source's `sessionId` and the last `eventId` that they share.
        """
        self._backend.require_writable()
        if at is not None:
            require_count(at, "at")
        return self._finder.read(id, partial(self._fork, at=at))

    def _fork(self, source: FoundSession, at: EventId | None) -> Session:
        backend, stored, original = self._backend, source.stored_events(), source.metadata
        if stored is None or original is None:
            reason = "was archived elsewhere" if stored is None else "has no chatendMetadata"
            raise ConflictError(f"cannot fork session {source.record.id}: it {reason}")
        if at is not None and at > len(stored):
            raise NotFoundError(f"session {original.session_id} has no event {at}")
        decode = backend.codecs.log.to_domain_event
        if at is None:
            events = list(map(decode, stored))
            del events[fork_point.before_ingress(events, source.last_record) :]
        else:
            events = list(map(decode, islice(stored, at)))
            with suppress(*DAMAGE):  # The events that are not copied need not be readable.
                events.extend(
                    fork_point.belonging(events[:], map(decode, islice(stored, at, None)))
                )
        # What the source was given need not pass today's rules for new values.
        metadata = _trusted_metadata(
            backend.new_id(),
            original.kind,
            backend.time_text(None),
            original.effective_context_tokens,
            original.channel,
        )
        # The events are copied as they are stored, so that keys unknown to us come too.
        copies = [
            StoredEvent(metadata.session_id, position, "event", event.state)
            for position, event in enumerate(islice(stored, len(events)), 1)
        ]
        # Everything is checked first, so that a damaged source leaves nothing behind.
        ledger = self._logs.new_ledger(metadata).apply(events)
        staged = (name for name, kind in ledger.pending.items() if kind is PendingKind.OBJECT)
        objects = {name.number: self._object(source, name) for name in staged}
        for read, _ in objects.values():
            drain(read())
        state = checkpoints.first_state(
            metadata,
            source.record.session_type or type_of(original.kind),
            {},
            forkedFrom={"sessionId": original.session_id, "eventId": len(copies)},
        )
        self._creation.create("start", metadata, state, copies, objects)
        return self._creation.open(metadata, ledger)

    def _object(self, source: FoundSession, name: PendingId) -> ObjectSource:
        """Find an object, in a way that still reads it if its session completes meanwhile."""

        def begin(found: FoundSession) -> Iterator[bytes]:
            chunks = found.object(name).read()
            return chain([next(chunks, b"")], chunks)

        stored = source.object(name)
        if isinstance(source, LiveSession):
            return ObjectSource(partial(self._finder.read, source.record.id, begin), stored.info)
        return stored
