"""Compares values as they are stored, and shows how they differ."""

import json
from difflib import ndiff

from pydantic_core import to_jsonable_python

from kcode_session_history.testing.wildcards import filled_in


def require_same(subject: str, actual: object, expected: object) -> None:
    """Fail with a diff unless two values have the same JSON. `1`, `1.0` and `True` differ."""
    __tracebackhide__ = True
    got = to_jsonable_python(actual)
    wanted = filled_in(to_jsonable_python(expected), got)
    if json.dumps(got) != json.dumps(wanted):
        lines = (line for line in ndiff(_lines(wanted), _lines(got)) if not line.startswith("?"))
        raise AssertionError("\n".join([f"{subject} (- expected, + actual):", *lines]))


def require_error(
    actual: Exception | None, expected: type[Exception], match: str, events: object
) -> None:
    """Fail unless `actual` has this type and contains `match`. With no error, show `events`."""
    __tracebackhide__ = True
    wanted = expected.__name__ + (f" with {match!r}" if match else "")
    if actual is None:
        raise AssertionError("\n".join([f"expected {wanted}, but got:", *_lines(events)]))
    if not isinstance(actual, expected) or match not in str(actual):
        raise AssertionError(f"expected {wanted}, but got {actual!r}") from actual


def _lines(value: object) -> list[str]:
    return json.dumps(to_jsonable_python(value), indent=2, ensure_ascii=False).split("\n")
