"""A message as a box's content.

The box's text has the words, tool arguments and results. Its metadata has a record of all the
rest: the format, the message with a hole where each of those was, and then for each hole the
start and end of the text that fills it, and its path:

    ["openai-chat", {"role": "user", "content": null}, [0, null, "content"]]

A hole is `null` for text, and `{}` for an object that the text spells as JSON. An end of `null` is
the end of the text. The record is kept as JSON text, so replay spends nothing on it, and no other
program's JSON library can reorder its keys.
"""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from kcode_session_history.domain.chatend.boxes import BoxContent
from kcode_session_history.domain.json_values import thaw
from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Other,
    Path,
    ProviderSummary,
    Reading,
    Result,
    Text,
    flattened,
    holder,
    json_text,
    parse_object,
    words,
)

KEY = "providerMessage"


def pack(item: Any, format: str, reading: Reading) -> tuple[str, str]:
    """Split a message into a box's text and its record."""
    shape, lines, length = thaw(item), [], 0
    spans: list[list[Any]] = []
    for label, value, path in _lines(reading):
        lines.append(_line(label, value))
        if path:
            holder(shape, path)[path[-1]] = None if isinstance(value, str) else {}
            spans.append([length + len(label), length + len(lines[-1]), *path])
        length += len(lines[-1]) + 1
    if spans and spans[-1][1] == length - 1:
        spans[-1][1] = None
    return "\n".join(lines), to_json([format, shape, *spans]).decode()


def text_of(reading: Reading) -> str:
    """Return the text that `pack` makes of a message."""
    return "\n".join(_line(label, value) for label, value, _ in _lines(reading))


def record_of(content: BoxContent) -> str | None:
    """Return the record of a message's content, or `None` for any other content."""
    metadata = content.metadata
    record = metadata.get(KEY) if isinstance(metadata, dict) else None
    return record if isinstance(record, str) else None


def unpack(text: str, record: str) -> tuple[str, Any]:
    """Return a message's format, and the message. A record not made by `pack` is a `ValueError`."""
    try:
        format, item, *spans = from_json(record, allow_inf_nan=False, cache_strings="keys")
        if not isinstance(format, str):
            raise TypeError(format)
        return format, _filled(item, spans, text)
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError("not a message") from error


def unpack_edited(text: str, original: str, record: str) -> Any | None:
    """Put a message together from an edited text, or return `None` if its labels are gone."""
    _, shape, *spans = from_json(record)
    if not spans or not text.startswith(original[: spans[0][0]]):
        return None
    tail = "" if spans[-1][1] is None else original[spans[-1][1] :]
    if not text[spans[0][0] :].endswith(tail):
        return None
    moved, start, stop = [], spans[0][0], len(text) - len(tail)
    for span, following in zip(spans, [*spans[1:], None], strict=True):
        between = original[span[1] : following[0]] if following else ""
        end = text.find(between, start, stop) if following else stop
        is_object = holder(shape, span[2:])[span[-1]] is not None
        if end < 0 or (is_object and parse_object(text[start:end]) is None):
            return None
        moved.append([start, end, *span[2:]])
        start = end + len(between)
    return _filled(shape, moved, text)


def _filled(shape: Any, spans: list[Any], text: str) -> Any:
    for start, end, *path, key in spans:
        parent = shape
        for step in path:
            parent = parent[step]
        parent[key] = text[start:end] if parent[key] is None else json.loads(text[start:end])
    return shape


def _line(label: str, value: str | Item) -> str:
    return label + (value if isinstance(value, str) else json_text(value))


def _lines(reading: Reading) -> Iterator[tuple[str, str | Item, Path]]:
    """Return each line of the text as a label, a value, and the path that the value came from."""
    several = len(reading.parts) > 1
    for part in flattened(reading.parts):
        if isinstance(part, Text):
            yield "", part.text, part.path
        elif isinstance(part, Call) and part.arguments is not None:
            yield f"[call {part.name}] ", part.arguments, part.arguments_path
        elif isinstance(part, Call):
            yield f"[call {part.name}]", "", ()
        elif isinstance(part, Result):
            if several:
                yield f"[result of {part.id}]", "", ()
        elif isinstance(part, ProviderSummary):
            yield "[compaction]", "", ()
        elif not isinstance(part, Other):
            yield words(part), "", ()
        elif part is not REASONING or not several:
            yield f"[{part.label}]", "", ()
