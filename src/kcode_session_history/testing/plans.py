"""A session in any phase, as a value that can be printed, shrunk, and made in any store."""

from collections.abc import Sequence
from dataclasses import dataclass

from kcode_session_history import Phase, SessionHistory
from kcode_session_history.chatend import Event, SessionKind
from kcode_session_history.domain.defaults import DEFAULT_CONTEXT_TOKENS


@dataclass(frozen=True)
class SessionPlan:
    """What a session should hold. Each of `messages` becomes a `message` command."""

    phase: Phase = Phase.ACTIVE
    kind: SessionKind = SessionKind.CONVERSATION
    events: Sequence[Event] = ()
    objects: Sequence[bytes] = ()
    messages: Sequence[str] = ()

    def create_in(self, history: SessionHistory) -> str:
        """Create the session and return its ID. Phases past `ingress_pending` need a free lane."""
        phase = Phase(self.phase)
        with history.create_session(
            effective_context_tokens=DEFAULT_CONTEXT_TOKENS, kind=self.kind
        ) as session:
            if self.events:
                session.commit_events(self.events)
            for data in self.objects:
                session.stage_object(data, media_type="application/octet-stream")
        for number, text in enumerate(self.messages):
            history.enqueue_command(
                session.id, idempotency_id=str(number), kind="message", payload={"text": text}
            )
        if phase is not Phase.ACTIVE:
            history.request_ingress(session.id)
        if phase not in (Phase.ACTIVE, Phase.INGRESS_PENDING):
            history.start_ingress(session.id)
        if phase is Phase.INGRESS_FAILED:
            history.fail_ingress(session.id, stage="commit", message="refused", retryable=False)
        if phase is Phase.COMPLETE:
            history.complete(session.id)
        return session.id
