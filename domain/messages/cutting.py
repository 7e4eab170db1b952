"""Cuts a box to the head and the tail of its text.

Each text of a message is cut apart, so that every result keeps its own head and tail. The box's
short body is the text of the message that this gives. To read it back, we find the length from a
notice in it and cut the message again, so no output can pass for another part of the message.
"""

from collections.abc import Callable, Iterator

from kcode_session_history.domain.chatend import notices
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.messages import packing
from kcode_session_history.domain.messages.entries import Entry, Message
from kcode_session_history.domain.messages.parts import (
    Call,
    Path,
    Text,
    flattened,
    json_text,
    replaced,
)

SHORTEST = 50
"""Fewer characters than this are not worth keeping."""


def cut_body(
    box_id: BoxId, text: str, message: Entry | None, size: int, measure: Callable[[str], int]
) -> str:
    """Return the longest short body that measures no more than a size, or else hide the box."""
    if not isinstance(message, Message):
        cuts = [lambda length: notices.cut(text, length, box_id)]
    else:
        # Where media or a provider's own blocks are what is large, only the text can stay.
        cuts = [
            lambda length: _text_of(_cut_message(message, length)),
            lambda length: notices.cut(f"{notices.hidden(box_id)}\n{text}", length),
        ]
    for cut in cuts:
        body = longest_cut(cut, len(text), size, measure)
        if body and body != text:
            return body
    return notices.hidden(box_id)


def longest_cut(
    cut: Callable[[int], str], length: int, size: int, measure: Callable[[str], int]
) -> str:
    """Try shorter and shorter lengths until a cut measures no more than a size, or return ""."""
    length = min(max(length, SHORTEST), size)
    while length >= SHORTEST:
        if (found := measure(text := cut(length))) <= size:
            return text
        length = int(length * min(0.95, size / found))
    return ""


def read_cut(message: Entry, body: str) -> Message | None:
    """Return the cut message whose text is a short body, or `None` if the body is no such text."""
    if not isinstance(message, Message):
        return None
    for left_out in notices.cut_counts(body, message.box_id):
        lengths = [len(piece) for _, piece, _ in _pieces(message)]
        for longest in {length - left_out for length in lengths if length >= left_out}:
            if _text_of(cut := _with_longest(message, longest)) == body:
                return cut
    return None


def water_level(sizes: list[int], total: int) -> int:
    """Return the largest cap under which some sizes add up to no more than a total."""
    left = len(sizes)
    for size in sorted(sizes):
        if size * left > total:
            return max(total // left, 0)
        total, left = total - size, left - 1
    return max(sizes, default=0)


def _cut_message(message: Message, length: int) -> Message:
    """Cut the longest texts of a message, so that they all add up to about a length."""
    lengths = [len(piece) for _, piece, _ in _pieces(message)]
    return _with_longest(message, water_level(lengths, length))


def _with_longest(message: Message, longest: int) -> Message:
    item = message.item
    for path, piece, is_object in _pieces(message):
        if (short := notices.cut(piece, longest, message.box_id)) != piece:
            item = replaced(item, path, {"input": short} if is_object else short)
    return message if item is message.item else message.with_item(item)


def _pieces(message: Message) -> Iterator[tuple[Path, str, bool]]:
    """Yield each text that can be cut, with its path, and whether it spells an object."""
    # Words beside a result are the user's.
    parts = [it for it in message.parts if message.role != "tool" or type(it) is not Text]
    for part in flattened(parts):
        if isinstance(part, Text):
            yield part.path, part.text, False
        elif isinstance(part, Call) and part.arguments_path:
            given = part.arguments
            text = given if isinstance(given, str) else json_text(given)
            yield part.arguments_path, text, not isinstance(given, str)


def _text_of(message: Message) -> str:
    return packing.text_of(message.reading)
