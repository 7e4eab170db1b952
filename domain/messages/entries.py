"""One box as a message: what it holds, how it is sent in each format, and how large that is."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from pydantic_core import to_json

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.messages.formats.dialects import DIALECTS
from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Media,
    Reading,
    Result,
    Text,
    flattened,
)

Size: TypeAlias = tuple[int, int]
"""The bytes of messages as JSON, with a comma each, and the media whose bytes are left out."""

_AROUND_WORDS = len('{"role":"","content":},')


class Message:
    """A box as it is shown now. `item` is never changed, and only copies are handed out."""

    __slots__ = (
        "_converted",
        "_size",
        "box_id",
        "format",
        "halves",
        "hides_reasoning",
        "item",
        "reading",
        "role",
        "unlinked",
    )

    def __init__(
        self, box_id: BoxId, reading: Reading, format: str | None = None, item: Any = None
    ) -> None:
        self.box_id, self.reading, self.format, self.item = box_id, reading, format, item
        self.role = reading.role
        self.halves: tuple[Call | Result, ...] = ()
        """Its calls and results."""
        if len(parts := reading.parts) != 1:
            self.halves = tuple(part for part in parts if isinstance(part, Call | Result))
        elif type(part := parts[0]) is Call or type(part) is Result:
            self.halves = (part,)
        self.hides_reasoning = False
        """Whether this stands in for a reasoning item."""
        self.unlinked = False
        """Whether this came with a reasoning item that is now hidden."""
        self._converted: tuple[str, list[Item]] | None = None
        self._size: tuple[str, int, int] | None = None

    @property
    def is_reasoning(self) -> bool:
        """Whether this is a reasoning item of the Responses API."""
        parts = self.reading.parts
        return self.format == "openai-responses" and bool(parts) and parts[0] is REASONING

    def shortened(self, body: str) -> "Message":
        """Give this message as it would be with a short body."""
        dialect = DIALECTS.get(self.format or "")
        if dialect is None or not isinstance(self.item, dict):
            return self
        item = dialect.shorten(self.item, self.reading, body)
        short = Message(self.box_id, dialect.read(item), self.format, item)
        short.hides_reasoning = self.is_reasoning
        return short

    def sent_as(self, format: str) -> list[Item]:
        """Give this message in a format, where it may be several or none."""
        if format == self.format:
            return [self.item] if isinstance(self.item, dict) else []
        if self._converted is None or self._converted[0] != format:
            self._converted = format, DIALECTS[format].write(self.reading)
        return self._converted[1]

    def size(self, format: str) -> Size:
        """Measure what `sent_as` gives."""
        if self._size is None or self._size[0] != format:
            items = self.sent_as(format)
            size, media = len(to_json(items)) - 1 if items else 0, 0
            if _has_media(self.reading.parts):
                for item in items:
                    for part in flattened(DIALECTS[format].read(item).parts):
                        if isinstance(part, Media):
                            size -= len(part.data or part.url)
                            media += 1
            self._size = format, size, media
        return self._size[1:]

    def short_size(self, format: str, body: str) -> Size:
        """Measure this message as it would be with a short body."""
        if format == self.format and isinstance(self.item, dict):
            return len(to_json(DIALECTS[format].shorten(self.item, self.reading, body))) + 1, 0
        return self.shortened(body).size(format)


class Words:
    """A role and a text, and nothing else: a plain box, or the commonest kind of message.

    It does what a `Message` does with one object instead of five, which halves a first read.
    """

    __slots__ = ("_size", "box_id", "format", "heading", "role", "text")

    halves: tuple[Call | Result, ...] = ()
    hides_reasoning = unlinked = is_reasoning = False

    def __init__(
        self, box_id: BoxId, role: str, text: str, format: str | None = None, heading: str = ""
    ) -> None:
        """Take no `format` for a plain box. Its `heading` stays when its text is shortened."""
        self.box_id, self.role, self.format = box_id, role, format
        self.heading, self.text = heading, heading + text
        self._size = 0

    @property
    def item(self) -> Item:
        """The message, which is the same in each format."""
        return {"role": self.role, "content": self.text}

    def shortened(self, body: str) -> "Words":
        """Give these words as they would be with a short body."""
        return Words(self.box_id, self.role, body, self.format, self.heading)

    def sent_as(self, format: str) -> list[Item]:
        """Give these words in a format. Each has its own rule for blank ones."""
        if format == self.format or (self.text and not self.text.isspace()):
            return [self.item]
        return DIALECTS[format].write(Reading(self.role, [Text(self.text)]))

    def size(self, format: str) -> Size:
        """Measure what `sent_as` gives."""
        if not self._size:
            if (not self.text or self.text.isspace()) and not self.sent_as(format):
                return 0, 0
            self._size = _AROUND_WORDS + len(self.role) + len(to_json(self.text))
        return self._size, 0

    def short_size(self, format: str, body: str) -> Size:
        """Measure these words as they would be with a short body, which is never blank."""
        return _AROUND_WORDS + len(self.role) + len(to_json(self.heading + body)), 0


Entry: TypeAlias = Message | Words


def _has_media(parts: Sequence[object]) -> bool:
    for part in parts:
        if type(part) is Media or (type(part) is Result and _has_media(part.parts)):
            return True
    return False
