"""Decides, before a JSON body is parsed, whether handling it would take too much memory.

Two bytes of JSON can become two hundred bytes of Python objects, so a limit on size is not enough.
This pass builds no values and does not validate: malformed JSON is left for the parser to refuse.
"""

import re
from collections.abc import Collection

from kcode_session_history.domain.json_values import MAX_DEPTH
from kcode_session_history.http._answers import RequestRefusedError

_MEMORY_PER_BYTE = 10
_MIN_BUDGET = 20 * 1024 * 1024

# The most memory that each part takes, in bytes, with the copies that storing and answering make.
_OBJECT_COST = 480
_ARRAY_COST = 240
_SCALAR_COST = 120
_ASCII_BYTE_COST = 7
_WIDE_BYTE_COST = 9  # One emoji makes Python store every character of its string in four bytes.

# The closing quote is optional and nothing backtracks, so any input is scanned in linear time.
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_TOKEN = re.compile(
    rb'(?P<string>%b)(?P<colon>\s*+:)?|(?P<open>[\[{])|(?P<close>[\]}])|[^\s"\[\]{},:]++' % _STRING,
    re.DOTALL,
)
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%b)*+(?:(?P<open>[\[{])|[\]}])' % _STRING, re.DOTALL)
_PLAIN_ASCII = re.compile(rb"(?:[^\\\x80-\xff]++|\\[^u])*+")


def fit_to_budget(data: bytearray, unused_state_keys: Collection[str] = ()) -> None:
    """Blank out the unused members of the body's `state`, and refuse it if the rest costs too much.

    Clients send a whole session back with a retry. What is dropped from it anyway is never parsed,
    so it may hold any number of values.
    """
    if len(data) * _OBJECT_COST <= _MIN_BUDGET:
        return
    unused = {f'"{key}"'.encode() for key in unused_state_keys}
    budget = max(_MEMORY_PER_BYTE * len(data), _MIN_BUDGET)
    position = depth = 0
    in_state = is_unused = False
    while token := _TOKEN.search(data, position):
        start, position = token.span()
        kind = token.lastgroup
        if is_unused and kind in ("open", "string"):
            if kind == "open":
                position = _end_of_container(data, position)
            data[start:position] = b"0".ljust(position - start)
        elif kind == "open":
            depth += 1
            budget -= _OBJECT_COST if token[0] == b"{" else _ARRAY_COST
        elif kind == "close":
            depth -= 1
        else:
            budget -= _scalar_cost(data, start, position)
        if kind == "colon" and depth == 1:
            in_state = token["string"] == b'"state"'
        is_unused = kind == "colon" and depth == 2 and in_state and token["string"] in unused
        if depth > 2 * MAX_DEPTH:
            raise RequestRefusedError(400, "the body is nested too deeply")
        if budget < 0:
            raise RequestRefusedError(413, "the body has too many JSON values for its size")
        if depth <= 0:
            return  # The parser reads no further than the first value.


def _scalar_cost(data: bytearray, start: int, end: int) -> int:
    is_ascii = _PLAIN_ASCII.fullmatch(data, start, end)
    return _SCALAR_COST + (end - start) * (_ASCII_BYTE_COST if is_ascii else _WIDE_BYTE_COST)


def _end_of_container(data: bytearray, position: int) -> int:
    """Return the end of the array or object whose contents start at a position."""
    depth = 1
    while depth and (bracket := _TO_BRACKET.match(data, position)):
        position = bracket.end()
        depth += 1 if bracket.lastgroup else -1
    if depth:
        raise RequestRefusedError(400, "the body is not valid JSON: a bracket is never closed")
    return position
