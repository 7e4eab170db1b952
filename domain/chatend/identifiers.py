"""The identifiers of events, boxes and pending resources."""

import re
from typing import Any, Self, TypeAlias

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from kcode_session_history.domain.checks import require_count, require_text
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.values import MAX_COUNT

EventId: TypeAlias = int
"""An event's position in its log, from 1."""

BoxId: TypeAlias = int
"""The ID of the event that created the box."""

_PENDING = re.compile(r"pending:([1-9][0-9]{0,19})")


class PendingId(str):
    """`pending:N`, the temporary name of the node or object that event N allocated."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        """Refuse every other form."""
        match = _PENDING.fullmatch(text := require_text(text, "a pending ID"))
        if match is None or int(match[1]) > MAX_COUNT:
            raise InvalidInputError(f"a pending ID is 'pending:N' with N from 1, not {text!r:.80}")
        return super().__new__(cls, text)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `pending:N`."""
        return cls(text)

    @classmethod
    def from_event(cls, event_id: EventId) -> Self:
        """Name what an event allocates."""
        return cls(f"pending:{require_count(event_id, 'event_id', 1)}")

    @property
    def number(self) -> EventId:
        """The N of `pending:N`."""
        return int(self.removeprefix("pending:"))

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, __: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(
            cls, core_schema.str_schema(strict=True)
        )
