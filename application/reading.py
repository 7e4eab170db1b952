"""Reads one session: cheaply, or whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from kcode_session_history.application import archives
from kcode_session_history.application.final_records import read_final_records
from kcode_session_history.application.service import Service
from kcode_session_history.domain.chatend.aggregate import Aggregate
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.projection import ContextProjection
from kcode_session_history.domain.chatend.state import Chatend, detach
from kcode_session_history.domain.control import checkpoints, receipts
from kcode_session_history.domain.control.records import CompletionReceipt, SessionRecord
from kcode_session_history.domain.errors import InvalidInputError, NotFoundError


@dataclass(frozen=True)
class SessionView:
    """A session, whole, as it was when it was read."""

    record: SessionRecord
    events: Sequence[Event] = field(default=(), repr=False)
    state: Chatend | None = None
    """The replayed state, or `None` if the metadata for replay is not known."""
    context: ContextProjection | None = field(default=None, repr=False)
    """The exact model input, or `None` with `state`. It is never made up from anything else."""


class Reading(Service):
    """Reads by a session's ID, or by its archive's."""

    def get(self, id: str) -> SessionRecord:
        """Get a session's record, without reading its log."""
        return self._live_or_completed(id, lambda record: record, receipts.as_record)

    def read(self, id: str) -> SessionView:
        """Get a session's record, its events and its exact context, after completion too."""
        return self._live_or_completed(id, self._read_live, self._read_completed)

    def stored_events(self, id: str) -> list[dict[str, Any]]:
        """List a session's events as they are stored: each has a `role` and a `text`."""
        return [*map(from_json, self._stored_json(id))]

    def _stored_json(self, id: str) -> list[bytes]:
        def live(record: SessionRecord) -> list[bytes]:
            with self._store.lock(record.id):
                self._store.logs.info(record.id)
                return [event.state for event in self._store.logs.select_events(record.id)]

        def completed(receipt: CompletionReceipt) -> list[bytes]:
            archive = self._archive_of(receipt)
            return [*map(to_json, archive["events"])] if archive else []

        return self._live_or_completed(id, live, completed)

    def _read_live(self, record: SessionRecord) -> SessionView:
        with self._borrow_log(record) as log:
            events = tuple(log.aggregate.ledger.events)
            if checkpoints.stored_metadata(record) is None:
                return SessionView(record, events)
            state = Chatend(log.aggregate, self._backend.clock_text)
            context = state.projection()
            detach(state)
        return SessionView(record, events, state, context)

    def _read_completed(self, receipt: CompletionReceipt) -> SessionView:
        record, archive = receipts.as_record(receipt), self._archive_of(receipt)
        if archive is None:
            return SessionView(record)
        events = tuple(archives.archived_events(archive, self._backend.log_codec))
        # The archive has the final metadata; the records have the first, which `at` needs.
        final = read_final_records(self._backend.archive, receipt)
        first = checkpoints.stored_metadata(final.lifecycle) if final else None
        metadata = first or archives.archived_metadata(archive)
        if metadata is None:
            return SessionView(record, events)
        state = Chatend(Aggregate(metadata, self._backend.pricing).apply(events))
        return SessionView(record, events, state, state.projection())

    def _archive_of(self, receipt: CompletionReceipt) -> Mapping[str, Any] | None:
        try:
            data = b"".join(self._backend.archive.read(receipt.session_object_id))
        except (NotFoundError, InvalidInputError):
            if receipt.control_object_id is None:
                return None  # it went to an archive of the caller's own
            raise
        return archives.parse_archive(data)
