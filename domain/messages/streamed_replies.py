"""A reply that is still being streamed. Its text is stored in pieces, each of them once."""

from collections.abc import Callable, Container
from typing import Any, ClassVar

from kcode_session_history.domain.chatend import approvals
from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import Event, Note, box_named_in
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
    """The streamed text is dropped. The messages that take its place follow in the same batch."""


_STARTS_OR_ENDS = (ReplyStarted.event_label, ReplyEnded.event_label)


class StreamedText(View):
    """The reply that is being streamed, if there is one."""

    SAVED: ClassVar = {"started_at": EventId}

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.start: ReplyStarted | None = None
        self.started_at: EventId = 0

    def restore(self, state: bytes, attachments: dict[str, bytes]) -> None:
        """Take the state, and read the event that it names."""
        super().restore(state, attachments)
        if self.started_at:
            self.start = ReplyStarted.found_in(self.ledger.events.of(self.started_at).kind)

    def apply(self, events: list[Event]) -> None:
        """Follow the new events. The pieces are read only if somebody asks for the text."""
        for event in events:
            if type(kind := event.kind) is Note and kind.label in _STARTS_OR_ENDS:
                self.start = ReplyStarted.found_in(kind)
                self.started_at = event.id if self.start else 0

    @property
    def text(self) -> str | None:
        """The stored text so far."""
        if self.start is None:
            return None
        pieces = (ReplyContinued.found_in(it.kind) for it in self.ledger.events[self.started_at :])
        return "".join(piece.text for piece in pieces if piece)


def end_reply(draft: Draft, items: list[Any], needs_approval: Container[str] = ()) -> list[BoxId]:
    """End the streamed reply with its messages, whose calls to some tools await approval."""
    start = draft.view(StreamedText).start
    assert start is not None
    # This comes first, so that no fork and no past state has both the text and the messages.
    draft.add(ReplyEnded())
    box_ids = add_messages(draft, items, start.format)
    for call_id, call in draft.calls.identified.items():
        if call.tool_name in needs_approval and box_named_in(call.arguments) in box_ids:
            approvals.move(draft, call_id, "request_approval")
    return box_ids


def keep_text(draft: Draft, text: str | None = None) -> list[BoxId]:
    """End the streamed reply with a text as its message, by default the text that is stored."""
    text = text or draft.result().view(StreamedText).text or ""
    return end_reply(draft, [{"role": "assistant", "content": text}] if text.strip() else [])


def repair(
    draft: Draft, is_streaming: Callable[[ReplyStarted, EventId], bool] | None
) -> list[EventId]:
    """Close what a crash left open. With no `is_streaming`, the session ends and nothing waits."""
    first = draft.next_id
    approvals.repair(draft, is_final=is_streaming is None)
    keep_abandoned_text(draft, is_streaming)
    return list(range(first, draft.next_id))


def keep_abandoned_text(
    draft: Draft, is_streaming: Callable[[ReplyStarted, EventId], bool] | None
) -> None:
    """Make a message of the streamed text, if its writer is no longer at work."""
    streamed = draft.view(StreamedText)
    if streamed.start and not (is_streaming and is_streaming(streamed.start, streamed.started_at)):
        keep_text(draft)
