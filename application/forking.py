"""Starts a new session from another's past."""

from eventsourcing.persistence import StoredEvent
from pydantic_core import to_json

from kcode_session_history.application.creation import Creation
from kcode_session_history.application.objects import Objects
from kcode_session_history.application.reading import Reading
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.events import allocates_object
from kcode_session_history.domain.chatend.identifiers import EventId, PendingId
from kcode_session_history.domain.checks import validating
from kcode_session_history.domain.control import checkpoints
from kcode_session_history.domain.errors import ConflictError


class Forking(Creation, Reading, Objects):
    """Forks of sessions in any phase."""

    @validating
    def fork(self, id: str, *, at: EventId | None = None) -> Session:
        """Make an independent, active session with events 1 to `at`, or all, and their objects.

        It has no commands or stops. Its checkpoint has `forkedFrom`: `{"sessionId", "eventId"}`.
        """
        self._backend.require_writable()
        source = self.read(id).state
        if source is None:
            raise ConflictError(f"session {id} cannot be replayed, so it cannot be forked")
        past = source.events if at is None else source.at(at).events
        first = source.at(0).metadata
        metadata = self._new_metadata(
            first.kind, first.effective_context_tokens, first.channel, None
        )
        # The stored form is copied, so that the keys that this version does not know survive.
        events = [
            StoredEvent(metadata.session_id, position, "event", to_json(stored))
            for position, stored in enumerate(self.stored_events(id)[: len(past)], 1)
        ]

        def copy_objects() -> None:
            for event_id in (event.id for event in past if allocates_object(event.kind)):
                with (
                    self.open_object(id, PendingId.from_event(event_id)) as data,
                    self._store.objects.stage(
                        metadata.session_id, data.chunks(), data.file_name, data.media_type
                    ) as staged,
                ):
                    staged.place(event_id, data.file_name)

        origin = {"forkedFrom": {"sessionId": first.session_id, "eventId": len(past)}}
        state = checkpoints.first_state(metadata, checkpoints.type_of(first.kind), origin)
        self._create("start", metadata, state, events, copy_objects)
        return self._open(metadata)
