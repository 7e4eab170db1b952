"""The tool with which the model reads what is hidden, cut or folded."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.projection import hydrated_body
from kcode_session_history.domain.chatend.tokens import ESTIMATED_BYTES_PER_TOKEN, context_limit
from kcode_session_history.domain.chatend.views.folds import Folds
from kcode_session_history.domain.messages.parts import parse_object

NAME = "recall"

_DESCRIPTION = (
    "Read earlier parts of this conversation that are hidden, cut or left out. Pass `box` to read "
    "the box with that number, or `query` to find the boxes that have all of some words."
)
_PREFIX = "[recalled"
# The tool's own calls, and its answers up to the next result of their message.
_OWN_TEXT = re.compile(
    rf"^\[call {NAME}\][^\n]*|^{re.escape(_PREFIX)} .*?(?=^\[result of |\Z)",
    re.MULTILINE | re.DOTALL,
)
_MOST_CHARACTERS = 6000
_SNIPPET = 200


def tool_definition(format: str) -> dict[str, Any]:
    """Return the tool's definition for a provider."""
    schema = {
        "type": "object",
        "properties": {
            "box": {"type": "integer", "description": "The number of a box to read."},
            "query": {"type": "string", "description": "Words to search for."},
            "offset": {"type": "integer", "description": "Where to go on, as an answer said."},
        },
    }
    about = {"name": NAME, "description": _DESCRIPTION}
    if format == "anthropic":
        return about | {"input_schema": schema}
    if format == "openai-chat":
        return {"type": "function", "function": about | {"parameters": schema}}
    return {"type": "function", **about, "parameters": schema, "strict": False}


def recall(ledger: Ledger, arguments: object) -> str:
    """Answer a call of the tool. A mistake in the model's arguments is told, not raised."""
    given = parse_object(arguments) if isinstance(arguments, str) else arguments
    given = given if isinstance(given, Mapping) else {}
    offset, query = _number(given.get("offset")) or 0, given.get("query")
    if box_id := _number(given.get("box")):
        return _read(ledger, box_id, offset, _answer_length(ledger))
    if isinstance(query, str) and query.strip():
        return _search(ledger, query, offset, _answer_length(ledger))
    return 'Pass either "box", the number of a box, or "query", some words to search for.'


def _answer_length(ledger: Ledger) -> int:
    """Return the characters that an answer may have: at most about a tenth of the context."""
    tenth = context_limit(ledger.metadata) * ESTIMATED_BYTES_PER_TOKEN // 10
    return max(min(_MOST_CHARACTERS, tenth), 2 * _SNIPPET)


def _number(given: object) -> int | None:
    """Read a count, which a model may write as text."""
    if isinstance(given, str) and re.fullmatch("[0-9]{1,18}", given):
        return int(given)
    return given if type(given) is int and 0 <= given < 10**18 else None


def _read(ledger: Ledger, box_id: BoxId, offset: int, length: int) -> str:
    box = ledger.boxes.get(box_id)
    if box is None or not box.active:
        return f"There is no box {box_id}. Box numbers have gaps, so search with a query instead."
    text = hydrated_body(box)
    end = min(offset + length, len(text))
    more = f"\n[There is more: pass offset {end}]" if end < len(text) else ""
    heading = f"{_PREFIX} box {box_id}, {box.name[:_SNIPPET]}, of {len(text)} characters]"
    return f"{heading}\n{text[offset:end]}{more}"


def _search(ledger: Ledger, query: str, offset: int, length: int) -> str:
    """Search the boxes. What the model cannot see comes first, and then the newest."""
    words, shown = query.casefold().split(), ledger.view(Folds).shown
    hits = []
    for box in reversed([*ledger.boxes.values()]):
        text = _OWN_TEXT.sub("", box.content.text).casefold() if box.active else ""
        if all(word in text for word in words):
            hits.append(box)
    hits.sort(key=lambda box: box.compact is None and box.id in shown)
    listed = hits[offset : offset + length // (_SNIPPET + 100)]
    lines = [f"{_PREFIX} {len(hits)} box(es) with those words]"]
    for box in listed:
        start = max(_place_of(words[0], box.content.text) - _SNIPPET // 3, 0)
        snippet = " ".join(box.content.text[start : start + _SNIPPET].split())
        lines.append(f"box {box.id}, {box.name[:40]}, near offset {start}: {snippet}")
    if (end := offset + len(listed)) < len(hits):
        lines.append(f"[There are more: pass offset {end}]")
    return "\n".join(lines)


def _place_of(word: str, text: str) -> int:
    """Find a folded word in a text. Folding makes some letters longer, such as the German ß."""
    folded = text.casefold().find(word)
    return bisect_left(range(len(text)), folded, key=lambda end: len(text[:end].casefold()))
