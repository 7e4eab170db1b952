"""Measures what is sent: the rendered text, or the messages in a format."""

from typing import Protocol

from kcode_session_history.domain.chatend.boxes import Dehydrated, Summarized
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Box, Ledger
from kcode_session_history.domain.chatend.projection import MARKER, SEPARATOR, item_text, shown_body
from kcode_session_history.domain.chatend.tokens import (
    ESTIMATED_BYTES_PER_TOKEN,
    byte_length,
    raw_tokens,
)
from kcode_session_history.domain.chatend.views.rendered_text import RenderedText
from kcode_session_history.domain.messages.export import Export
from kcode_session_history.domain.messages.transcript import Transcript

IMAGE_TOKENS = 1600
"""What an image, a file or a sound is taken to cost, unless the caller knows better."""

_HIDDEN = Dehydrated(0)
BRACKET = 1  # each message is counted with the comma, or the closing bracket, after it


class Gauge(Protocol):
    """The size of a context, and what each box adds to it. Make one under the ledger's lock."""

    partners: dict[BoxId, BoxId]
    """The boxes that can only be shortened together."""

    def tokens(self, saved: int = 0) -> int:
        """Estimate the context, were it `saved` bytes smaller."""

    def sizes(self) -> dict[BoxId, int]:
        """Give the bytes of each box that is sent."""

    def short_size(self, box: Box, summary: str | None) -> int:
        """Give a box's bytes with a summary, or else dehydrated."""


class TextGauge:
    """Measures the rendered text."""

    def __init__(self, ledger: Ledger, now: str) -> None:
        self.partners: dict[BoxId, BoxId] = {}
        self._ledger, self._now = ledger, now

    def tokens(self, saved: int = 0) -> int:
        """Estimate the text, were it `saved` bytes shorter."""
        with self._ledger.lock:
            return self._ledger.view(RenderedText).footer(self._now, -saved).estimated_tokens

    def sizes(self) -> dict[BoxId, int]:
        """Give the bytes of each active box."""
        boxes = self._ledger.boxes.values()
        return {box.id: byte_length(item_text(box)) for box in boxes if box.phase != "retired"}

    def short_size(self, box: Box, summary: str | None) -> int:
        """Give a shortened box's bytes, with those of the marker that it leaves behind."""
        return byte_length(item_text(_shortened(box, summary))) + len(MARKER + SEPARATOR)


class MessageGauge:
    """Measures the messages in a format."""

    def __init__(self, ledger: Ledger, format: str, image_tokens: int) -> None:
        transcript = ledger.view(Transcript)
        export = Export(transcript, format)
        self._entries = transcript.entries.copy()
        self.partners = export.partners
        self._format, self._export = format, export
        self._image_size = image_tokens * ESTIMATED_BYTES_PER_TOKEN
        self._hidden_bodies: dict[int, str] = {}
        self._sizes: dict[BoxId, int] = {}
        self._total = BRACKET
        for entry in export.entries():
            size, media = entry.size(format)
            self._sizes[entry.box_id] = size = size + media * self._image_size
            self._total += size
        self._sizes.pop(0, None)
        self._counted = 0
        # The provider's last count holds what no message does, such as the tools' definitions.
        anchor = ledger.anchor
        match anchor and anchor.provider_data:
            case {"sent": {"format": sent_as, "bytes": int(size), "media": int(media)}} if (
                anchor and sent_as == format
            ):
                self._counted = anchor.input_tokens or 0
                self._total -= size + media * self._image_size

    def tokens(self, saved: int = 0) -> int:
        """Estimate the messages, were they `saved` bytes smaller."""
        return max(0, self._counted + raw_tokens(self._total - saved))

    def sizes(self) -> dict[BoxId, int]:
        """Give the bytes of each box that is sent."""
        return self._sizes

    def short_size(self, box: Box, summary: str | None) -> int:
        """Give a shortened box's bytes."""
        entry, body = self._entries[box.id], summary or self._hidden_body(box)
        if box.id in self._export.new_ids:
            size, media = self._export.renamed(entry.shortened(body)).size(self._format)
        else:
            size, media = entry.short_size(self._format, body)
        return size + media * self._image_size

    def _hidden_body(self, box: Box) -> str:
        """Give a text as long as a dehydrated box's. Only the digits of the ID make it vary."""
        if (body := self._hidden_bodies.get(digits := len(str(box.id)))) is None:
            body = self._hidden_bodies[digits] = shown_body(_shortened(box, None))
        return body


def _shortened(box: Box, summary: str | None) -> Box:
    compact = _HIDDEN if summary is None else Summarized(0, summary)
    return Box(box.id, box.name, box.owner, box.created_time, box.content, 0, [], "", compact)
