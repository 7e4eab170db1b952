"""Reads a conversation that was saved as JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from kcode_session_history.application.batch import Batch
from kcode_session_history.domain.errors import ConflictError, InvalidInputError
from kcode_session_history.domain.messages.formats.dialects import detect_format
from kcode_session_history.domain.messages.parts import Path

_LISTS = ("messages", "input", "items")
_PROMPTS = ("system", "instructions")
_FORMAT_OF_KEY = {
    "system": "anthropic",
    "input": "openai-responses",
    "instructions": "openai-responses",
}
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_LINE_END = re.compile(r"\r\n?|\n")
_decode = json.JSONDecoder().raw_decode


class _Found(NamedTuple):
    """A message, the offset of the JSON value that holds it, and its path in that value."""

    message: Any
    offset: int
    path: Path = ()


@dataclass(frozen=True, slots=True)
class Document:
    """A file's messages, and their format."""

    format: str
    _text: str
    _found: list[_Found]

    def __len__(self) -> int:
        return len(self._found)

    def add_to(self, batch: Batch) -> None:
        """Add every message. A refusal names the line on which its message starts."""
        for number, found in enumerate(self._found, 1):
            try:
                batch.add_messages([found.message], format=self.format)
            except (InvalidInputError, ConflictError) as error:
                offset = _descend(self._text, found.offset, found.path)
                problem = (
                    str(error).removeprefix("messages[0]: ").replace("messages[0]", "its value", 1)
                )
                raise _bad(self._text, offset, f"message {number}: {problem}") from None


def read_document(data: bytes, format: str | None = None) -> Document:
    """Find the messages in a file: a list, an object that holds one, or one after another."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        problem = f"the text is not valid {error.encoding.upper()}; save the file as UTF-8"
        raise _bad(before, len(before), problem) from None
    values = list(_values(text))
    wholes = [found for found in values if isinstance(found.message, list) or _list_key(found)]
    if wholes and len(values) > 1:
        problem = "a second JSON value starts here; a file must hold one conversation"
        raise _bad(text, values[1].offset, problem)
    found = list(_members(text, values[0])) if wholes else values
    if not found:
        raise _bad(text, 0, "there are no messages")
    return Document(format or _format_of(found), text, found)


def _values(text: str) -> Iterator[_Found]:
    offset = 0
    while (offset := _skip(text, offset)) < len(text):
        try:
            value, end = _decode(text, offset)
        except json.JSONDecodeError as error:
            raise _bad(text, error.pos, f"not valid JSON: {_cause(text, error)}") from None
        except RecursionError:
            raise _bad(text, offset, "the JSON is nested too deeply") from None
        except ValueError:
            raise _bad(text, offset, "a number has too many digits") from None
        yield _Found(value, offset)
        offset = end


def _cause(text: str, error: json.JSONDecodeError) -> str:
    found = _LINE_END.split(text[error.pos : error.pos + 20])[0]
    if found.startswith(("]", "}")) and text[: error.pos].rstrip().endswith(","):
        return f"a comma comes before the closing {found[0]}"
    column = error.pos - max(text.rfind(end, 0, error.pos) for end in "\r\n")
    place = f"column {column}, before {found!r}" if found else "the end of the line"
    return f"{error.msg.removesuffix(' at')} at {place}"


def _list_key(found: _Found) -> str | None:
    """Find the key of a whole conversation's messages. An item can have an `input` too."""
    value = found.message
    if not isinstance(value, dict) or "role" in value:
        return None
    keys = _LISTS[:1] if "type" in value else _LISTS
    return next((key for key in keys if key in value), None)


def _members(text: str, whole: _Found) -> Iterator[_Found]:
    value, offset, path = whole
    if key := _list_key(whole):
        for name in _PROMPTS:
            match value.get(name):
                case [{"role": _}, *_] as items:  # as a response gives its instructions back
                    yield from (_Found(item, offset, (name, n)) for n, item in enumerate(items))
                case prompt if prompt:
                    yield _Found({"role": "system", "content": prompt}, offset, (name,))
        value, path = value[key], (key,)
        if key == "input" and isinstance(value, str):
            yield _Found({"role": "user", "content": value}, offset, path)
            return
    if not isinstance(value, list):
        raise _bad(text, _descend(text, offset, path), f"{key} must be a list")
    yield from (_Found(message, offset, (*path, index)) for index, message in enumerate(value))


def _format_of(found: list[_Found]) -> str:
    """Tell the format. Messages of plain text alone mean the same in all three."""
    messages = [each.message for each in found if isinstance(each.message, dict)]
    if sign := next(filter(None, map(detect_format, messages)), None):
        return sign[0]
    if found[0].path and found[0].path[0] in _FORMAT_OF_KEY:
        return _FORMAT_OF_KEY[str(found[0].path[0])]
    if any("stop_reason" in message for message in messages):
        return "anthropic"
    is_typed = any(message.get("type") == "message" for message in messages)
    return "openai-responses" if is_typed else "openai-chat"


def _descend(text: str, offset: int, path: Path) -> int:
    """Find where a member of a valid JSON value starts."""
    for step in path:
        offset = dict(_starts(text, offset))[step]
    return offset


def _starts(text: str, offset: int) -> Iterator[tuple[str | int, int]]:
    """Go through the keys or indexes of the container at an offset, with each member's start."""
    is_object = text[offset] == "{"
    for index in count():
        key, offset = index, _skip(text, offset + 1)
        if is_object:
            key, offset = _decode(text, offset)
            offset = _skip(text, text.index(":", offset) + 1)
        yield key, offset
        offset = _skip(text, _decode(text, offset)[1])
        if text[offset] != ",":
            return


def _skip(text: str, offset: int) -> int:
    """Pass over white space, and the byte order mark of a file that was appended to another."""
    match = _NOT_BLANK.search(text, offset)
    return match.start() if match else len(text)


def _bad(text: str, offset: int, problem: str) -> InvalidInputError:
    return InvalidInputError(f"line {len(_LINE_END.findall(text, 0, offset)) + 1}: {problem}")
