"""Wildcards, for the values that the code under test makes up."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.events import EventKind

ANY: Any = "<any value>"
"""Matches any value. It goes wherever text or JSON does, and into `Step` and `Like` anywhere."""


@dataclass(frozen=True, init=False)
class Like:
    """Matches an event of a class that has these fields, whatever its others are."""

    kind: type
    fields: dict[str, Any]

    def __init__(self, kind: type, /, **fields: Any) -> None:
        vars(self).update(kind=kind, fields=fields)

    def resolved(self, actual: EventKind | None) -> Any:
        """Return the event if it matches, and otherwise a description for the failure."""
        is_custom = issubclass(self.kind, CustomEvent)
        event = self.kind.found_in(actual) if is_custom and actual else actual  # type: ignore[attr-defined]
        if isinstance(event, self.kind):
            found = to_jsonable_python({name: getattr(event, name) for name in self.fields})
            if filled_in(to_jsonable_python(self.fields), found) == found:
                return actual
        return {self.kind.__name__: self.fields}


def filled_in(expected: Any, actual: Any) -> Any:
    """Return expected JSON with the actual value in place of each wildcard."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {key: filled_in(it, actual.get(key, ANY)) for key, it in expected.items()}
    if isinstance(expected, list) and isinstance(actual, list):
        return [*map(filled_in, expected, actual), *expected[len(actual) :]]
    return actual if expected == ANY else expected
