"""Measures what is sent: the rendered text, or the messages in a format."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Protocol

from kcode_session_history.domain.chatend import notices
from kcode_session_history.domain.chatend.boxes import Dehydrated, Summarized
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Box, Ledger
from kcode_session_history.domain.chatend.projection import (
    MARKER,
    SEPARATOR,
    item_text,
    summary_text,
)
from kcode_session_history.domain.chatend.tokens import (
    ESTIMATED_BYTES_PER_TOKEN,
    byte_length,
    raw_tokens,
)
from kcode_session_history.domain.chatend.views.rendered_text import RenderedText
from kcode_session_history.domain.messages.conversation import Conversation
from kcode_session_history.domain.messages.entries import Entry, Weight, Words
from kcode_session_history.domain.messages.export import Export, is_counted
from kcode_session_history.domain.messages.formats.dialects import DIALECTS
from kcode_session_history.domain.messages.parts import Item
from kcode_session_history.domain.messages.transcript import Transcript
from kcode_session_history.domain.messages.unpacking import entry_of

IMAGE_TOKENS = 1600
"""What an image, a file or a sound is taken to cost, unless the caller knows better."""

_BYTES_PERCENT = 94  # The rest of a request's bytes is left for the tools and the settings.


class Gauge(Protocol):
    """The size of a context and of its boxes, in bytes of text. Hold the ledger's lock."""

    block: BoxId
    """The box of the provider's own compaction block, or 0."""

    def tokens(self) -> int:
        """Estimate the whole context."""

    def excess(self, limit: int) -> int:
        """Return how much must go to meet a limit in tokens. It is 0 or less if all fits."""

    def budget(self, limit: int) -> int:
        """Return what the sizes of the boxes and the summary may add up to."""

    def size(self, entry: Entry) -> int:
        """Return the size of a box as it is shown."""

    def short_size(self, box: Box, body: str) -> int:
        """Return the size that a box would have with a short body."""

    def summary_size(self, text: str) -> int:
        """Return the size of a compaction's summary."""

    def as_sent(
        self, bodies: Mapping[BoxId, str | None], summary: str
    ) -> tuple[list[Item], list[Item]]:
        """Return a summary and some boxes as `Export.messages` would, some with a short body."""


class TextGauge:
    """Measures the rendered text."""

    block = 0

    def __init__(self, ledger: Ledger, now: str) -> None:
        self._ledger = ledger
        self._footer = ledger.view(RenderedText).footer(now)

    def tokens(self) -> int:
        return self._footer.estimated_tokens

    def excess(self, limit: int) -> int:
        return (self.tokens() - limit) * ESTIMATED_BYTES_PER_TOKEN

    def budget(self, limit: int) -> int:
        return self._footer.context_bytes - len(self._footer.text) - self.excess(limit)

    def size(self, entry: Entry) -> int:
        box = self._ledger.boxes[entry.box_id]
        return self._with_markers(box, len(box.occurrences) - 1)

    def short_size(self, box: Box, body: str) -> int:
        return self._with_markers(_showing(box, body), len(box.occurrences))

    def summary_size(self, text: str) -> int:
        return byte_length(summary_text(text) + SEPARATOR) if text else 0

    def as_sent(
        self, bodies: Mapping[BoxId, str | None], summary: str
    ) -> tuple[list[Item], list[Item]]:
        messages = [{"role": "user", "content": summary}] if summary else []
        for box_id, body in bodies.items():
            box = self._ledger.boxes[box_id]
            role = "assistant" if box.owner.kind == "kennedy" else "user"
            messages.append(
                {"role": role, "content": item_text(box if body is None else _showing(box, body))}
            )
        return messages, []

    def _with_markers(self, box: Box, markers: int) -> int:
        return byte_length(item_text(box)) + len(SEPARATOR) + markers * len(MARKER + SEPARATOR)


class MessageGauge:
    """Measures the messages in a format, against a limit in tokens and the provider's in bytes."""

    def __init__(self, ledger: Ledger, format: str, image_tokens: int, limit: int) -> None:
        self._ledger, self._format = ledger, format
        self._image_size = image_tokens * ESTIMATED_BYTES_PER_TOKEN
        export = Export(ledger.view(Transcript).conversation(), format)
        self.block = export.block.box_id if export.block else 0
        weight = export.weight()
        self._size = self._counted(weight)
        self._offset = self._calibration()
        # Where the bytes near their limit, a box's size is its larger share of the two limits.
        most = DIALECTS[format].MAX_REQUEST_BYTES * _BYTES_PERCENT // 100
        in_bytes = export.size_in_bytes() if self.block else weight.size + weight.media_bytes
        scale = max(self.budget(limit), 1) / most
        self._byte_excess = ceil((in_bytes - most) * scale)
        self._byte_scale = scale if 2 * in_bytes > most else 0

    def tokens(self) -> int:
        return max(0, raw_tokens(self._size + self._offset))

    def excess(self, limit: int) -> int:
        return max((self.tokens() - limit) * ESTIMATED_BYTES_PER_TOKEN, self._byte_excess)

    def budget(self, limit: int) -> int:
        return limit * ESTIMATED_BYTES_PER_TOKEN - self._offset - 1

    def size(self, entry: Entry) -> int:
        # Anthropic's thinking is left out once a fit has changed something before it.
        weight = entry.weight(
            self._format, self._format != "anthropic" or entry.role != "assistant"
        )
        counted = self._counted(weight) if not self.block or is_counted(entry, self.block) else 0
        if self._byte_scale:
            return max(counted, ceil((weight.size + weight.media_bytes) * self._byte_scale))
        return counted

    def short_size(self, box: Box, body: str) -> int:
        return self.size(entry_of(self._ledger, box, body))

    def summary_size(self, text: str) -> int:
        return Words(0, "user", text).weight(self._format).size

    def as_sent(
        self, bodies: Mapping[BoxId, str | None], summary: str
    ) -> tuple[list[Item], list[Item]]:
        transcript = self._ledger.view(Transcript)
        conversation = Conversation(transcript.outcomes, lambda _: True)
        conversation.append(Words(0, "user", summary))
        for box_id, body in bodies.items():
            box = self._ledger.boxes[box_id]
            conversation.append(
                transcript.entries[box_id] if body is None else entry_of(self._ledger, box, body)
            )
        return Export(conversation, self._format).messages()

    def _counted(self, weight: Weight) -> int:
        return weight.size + weight.media * self._image_size

    def _calibration(self) -> int:
        """Return what the provider last counted beyond our estimate, such as tool definitions."""
        anchor = self._ledger.anchor
        match anchor and anchor.provider_data:
            case {
                "sent": {"format": self._format, "bytes": int(size), "media": int(media)} as sent
            } if anchor:
                # A count from before the provider's own compaction says nothing about now.
                if not self.block or sent.get("block") == self.block:
                    counted = (anchor.input_tokens or 0) * ESTIMATED_BYTES_PER_TOKEN
                    return counted - self._counted(Weight(size, media))
        return 0


def _showing(box: Box, body: str) -> Box:
    if body == notices.hidden(box.id):
        return replace(box, compact=Dehydrated(box.canonical_event), hidden_by_fit=True)
    return replace(box, compact=Summarized(box.canonical_event, body))
