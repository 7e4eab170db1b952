"""A message as a box's content.

The box's text has the words, tool arguments and results. Its metadata has all the rest, with a
hole where each of those was, and the spans of the text that fill the holes:

    {"providerMessage": {"format": "openai-chat",
                         "shape": {"role": "user", "content": null},
                         "spans": [[0, 5, "content"]]}}

A hole is `null` for text, and `{}` for an object that the text spells as JSON.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from kcode_session_history.domain.chatend.boxes import BoxContent
from kcode_session_history.domain.json_values import thaw
from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Other,
    Path,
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
Record: TypeAlias = dict[str, Any]


def pack(item: Any, format: str, reading: Reading) -> tuple[str, Record]:
    """Split a message into a box's text and its record."""
    shape, spans, lines, length = thaw(item), [], [], 0
    for label, value, path in _lines(reading):
        lines.append(label + (value if isinstance(value, str) else json_text(value)))
        if path:
            holder(shape, path)[path[-1]] = None if isinstance(value, str) else {}
            spans.append([length + len(label), length + len(lines[-1]), *path])
        length += len(lines[-1]) + 1
    return "\n".join(lines), {"format": format, "shape": shape, "spans": spans}


def record_of(content: BoxContent) -> Record | None:
    """Get the record of a message's content, or `None` for any other content."""
    metadata = content.metadata
    record = metadata.get(KEY) if isinstance(metadata, dict) else None
    return record if isinstance(record, dict) and isinstance(record.get("format"), str) else None


def unpack(text: str, record: Record) -> Any:
    """Put a message together again. A record that was not made by `pack` is a `ValueError`."""
    try:
        item = thaw(record["shape"])
        for start, end, *path, key in record["spans"]:
            parent = item
            for step in path:
                parent = parent[step]
            parent[key] = text[start:end] if parent[key] is None else json.loads(text[start:end])
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError("not a message") from error
    return item


def unpack_edited(text: str, original: str, record: Record) -> Any | None:
    """Put a message together from an edited text, or give `None` if its labels are gone."""
    spans: Sequence[Sequence[Any]] = record["spans"]
    if not spans or not text.startswith(original[: spans[0][0]]):
        return None
    tail = original[spans[-1][1] :]
    if not text[spans[0][0] :].endswith(tail):
        return None
    moved, start, stop = [], spans[0][0], len(text) - len(tail)
    for span, following in zip(spans, [*spans[1:], None], strict=True):
        between = original[span[1] : following[0]] if following else ""
        end = text.find(between, start, stop) if following else stop
        is_object = holder(record["shape"], span[2:])[span[-1]] is not None
        if end < 0 or (is_object and parse_object(text[start:end]) is None):
            return None
        moved.append([start, end, *span[2:]])
        start = end + len(between)
    return unpack(text, {**record, "spans": moved})


def _lines(reading: Reading) -> Iterator[tuple[str, str | Item, Path]]:
    """Give each line of the text as a label, a value, and the path that the value came from."""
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
        elif not isinstance(part, Other):
            yield words(part), "", ()
        elif part is not REASONING or not several:
            yield f"[{part.label}]", "", ()
