"""A reply that is still being streamed. Its text is stored in pieces, each of them once."""

from collections.abc import Callable
from typing import Any

from kcode_session_history.domain.chatend import approvals
from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import Event, Note
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.messages.adding import add_messages


class ReplyStarted(CustomEvent, label="session-history.reply-started"):
    """A reply began to stream. `writer` is the claimant of the history that streams it."""

    format: str
    session_id: str
    writer: str


class ReplyContinued(CustomEvent, label="session-history.reply-text"):
    """More of the reply's text arrived."""

    text: str


class ReplyEnded(CustomEvent, label="session-history.reply-ended"):
    """The messages just before this event took the place of the streamed text."""


class StreamedText(View):
    """The reply that is being streamed, if there is one."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.start: ReplyStarted | None = None
        self.started_at: EventId = 0
        self._pieces: list[Event] = []

    def apply(self, events: list[Event]) -> None:
        """Follow the new events. The pieces are read only if somebody asks for the text."""
        for event in events:
            if type(kind := event.kind) is not Note:
                continue
            if kind.label == ReplyContinued.event_label:
                self._pieces.append(event)
            elif kind.label in (ReplyStarted.event_label, ReplyEnded.event_label):
                self.start, self._pieces = ReplyStarted.found_in(kind), []
                self.started_at = event.id if self.start else 0

    @property
    def text(self) -> str | None:
        """The text so far."""
        pieces = (ReplyContinued.found_in(event.kind) for event in self._pieces)
        return "".join(piece.text for piece in pieces if piece) if self.start else None


def end_reply(draft: Draft, items: list[Any] | None = None, more_text: str = "") -> list[BoxId]:
    """End the streamed reply with its messages, or else with the text so far as a message."""
    streamed = draft.view(StreamedText)
    assert streamed.start is not None
    format = streamed.start.format
    if items is None:
        text = (streamed.text or "") + more_text
        items = [{"role": "assistant", "content": text}] if text.strip() else []
    box_ids = add_messages(draft, items, format)
    draft.add(ReplyEnded())
    return box_ids


def repair(
    draft: Draft, is_streaming: Callable[[ReplyStarted, EventId], bool] | None
) -> list[EventId]:
    """Close what a crash left open. With no `is_streaming`, the session ends and nothing waits."""
    first = draft.next_id
    approvals.repair(draft, is_final=is_streaming is None)
    streamed = draft.view(StreamedText)
    if streamed.start and not (is_streaming and is_streaming(streamed.start, streamed.started_at)):
        end_reply(draft)
    return list(range(first, draft.next_id))
