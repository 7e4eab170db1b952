"""A list of JSON values that is handed out again and again, as a request's messages are."""

import gc
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import call, getitem, setitem
from typing import Any

from pydantic_core import from_json, to_json

from kcode_session_history.domain.json_values import freeze_parsed, thaw


class JsonList:
    """Keeps values that nobody changes, and makes copies of all of them quickly.

    Its first values may still be JSON text. The first copy is then the parse itself.
    """

    def __init__(self, text: bytes = b"[]", count: int = 0) -> None:
        self._text, self._unparsed = text, count
        self._values: list[Any] = []
        self._frozen: list[Any] = []
        self._copier = _Copier()
        self._was_copied = False

    def __len__(self) -> int:
        return self._unparsed + len(self._values)

    def copy(self) -> "JsonList":
        """Return a list with the same values, which changes on its own."""
        twin = JsonList(self._text, self._unparsed)
        twin.extend(self._values)
        return twin

    def extend(self, values: Iterable[Any]) -> None:
        """Add values to the end."""
        self._values += values

    def cut(self, length: int) -> list[Any]:
        """Remove and return the values after the first few."""
        if length < self._unparsed:
            self._parse()
        rest = self._values[length - self._unparsed :]
        del self._values[length - self._unparsed :], self._frozen[length:]
        self._copier.cut(length)
        return rest

    def copies(self) -> list[Any]:
        """Return a deep copy of every value."""
        was_copied, self._was_copied = self._was_copied, True
        if not was_copied:  # Preparing for further copies may never pay.
            copies: list[Any] = _parsed(self._text)
            copies += map(thaw, self._values)
            return copies
        self._parse()
        return self._copier.copy(self._values)

    def last(self, count: int) -> list[Any]:
        """Return a deep copy of the last few values."""
        if count > len(self._values):
            self._parse()
        return [thaw(value) for value in self._values[max(len(self._values) - count, 0) :]]

    def shared(self) -> list[Any]:
        """Return a new list of read-only values, which every caller shares."""
        self._parse()
        self._frozen += (freeze_parsed(thaw(it)) for it in self._values[len(self._frozen) :])
        return self._frozen.copy()

    def to_json(self, length: int) -> bytes:
        """Encode the first few values."""
        if length < self._unparsed:
            self._parse()
        rest = self._values[: length - self._unparsed]
        if not (rest and self._unparsed):
            return to_json(rest) if rest else self._text
        return b"".join([memoryview(self._text)[:-1], b",", memoryview(to_json(rest))[1:]])

    def _parse(self) -> None:
        if self._unparsed:
            self._values[:0] = _parsed(self._text)
            self._text, self._unparsed = b"[]", 0


class _Copier:
    """Copies many values with no Python code for each.

    Every dict and list in them is numbered. All are copied in one pass, each without its members,
    and a second pass puts each inner copy into its outer one.
    """

    def __init__(self) -> None:
        self._copy: list[Callable[[], Any]] = []
        self._roots: list[int] = []
        self._outer: list[int] = []
        self._keys: list[Any] = []
        self._inner: list[int] = []

    def copy(self, values: list[Any]) -> list[Any]:
        for value in values[len(self._roots) :]:
            self._roots.append(len(self._copy))
            self._add(value)
        get = _call_all(self._copy).__getitem__
        deque(map(setitem, map(get, self._outer), self._keys, map(get, self._inner)), maxlen=0)
        return list(map(get, self._roots))

    def cut(self, length: int) -> None:
        if length < len(self._roots):
            count = self._roots[length]
            inner = count - length
            del self._copy[count:], self._roots[length:]
            del self._outer[inner:], self._keys[inner:], self._inner[inner:]

    def _add(self, value: Any) -> None:
        if not isinstance(value, dict | list):
            self._copy.append(partial(getitem, (value,), 0))
            return
        number = len(self._copy)
        self._copy.append(value.copy)
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(member, (dict, list)):
                self._outer.append(number)
                self._keys.append(key)
                self._inner.append(len(self._copy))
                self._add(member)


def _parsed(text: bytes) -> Any:
    return _call_all([partial(from_json, text, cache_strings="keys")])[0]


def _call_all(functions: list[Callable[[], Any]]) -> list[Any]:
    """Call functions that are written in C, and hold the garbage collector off meanwhile.

    They make no garbage, yet Python 3.11 would search for some again and again, which triples
    their time. No Python code runs during the pause, so no thread or signal handler can see it.
    """
    if not gc.isenabled():
        return list(map(call, functions))
    try:
        return list(map(call, chain([gc.disable], functions, [gc.enable])))[1:-1]
    except BaseException:
        gc.enable()
        raise
