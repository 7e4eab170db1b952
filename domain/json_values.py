"""JSON values that can be stored exactly and that nobody can change afterwards."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from kcode_session_history.domain.errors import InvalidInputError

MAX_DEPTH = 100
MAX_DIGITS = 300
_INTEGER_BOUND = 10**MAX_DIGITS


def _read_only(*_: object, **__: object) -> NoReturn:
    raise TypeError("stored values are read-only; copy.deepcopy() gives one that you can change")


class FrozenDict(dict[str, Any]):
    """A JSON object that equals a `dict` but cannot be changed. Its copies are plain."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _read_only
    clear = pop = popitem = setdefault = update = _read_only

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: object) -> Any:
        return thaw(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    """A JSON array that equals a `list` but cannot be changed. Its copies are plain."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _read_only
    append = clear = extend = insert = pop = remove = reverse = sort = _read_only

    def __copy__(self) -> list[Any]:
        return list(self)

    def __deepcopy__(self, memo: object) -> Any:
        return thaw(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


def thaw(value: Any) -> Any:
    """Copy a JSON value into plain dicts and lists."""
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list):
        return [thaw(item) for item in value]
    return value


def freeze_parsed(value: Any) -> Any:
    """Freeze what a JSON parser has just built. Replay is tolerant, so nothing is checked."""
    kind = type(value)
    if kind is dict:
        return FrozenDict({key: freeze_parsed(item) for key, item in value.items()})
    if kind is list:
        return FrozenList(map(freeze_parsed, value))
    return value


def freeze(value: object, field: str = "value") -> Any:
    """Copy and freeze a caller's value, or refuse it with the path of the bad part."""
    try:
        return _freeze(value, MAX_DEPTH)
    except _RefusedError as refusal:
        steps = "".join(f"[{step!a:.40}]" for step in reversed(refusal.steps[-12:]))
        raise InvalidInputError(f"{field}{steps} {refusal}") from None


class _RefusedError(Exception):
    """Gathers the path while it unwinds, so that good values never pay for one."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.steps: list[object] = []


def _freeze(value: object, levels_left: int) -> Any:
    if isinstance(value, str):
        return _freeze_text(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if abs(value) >= _INTEGER_BOUND:
            raise _RefusedError(f"has more than {MAX_DIGITS} digits")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _RefusedError(f"is {value}, which JSON cannot hold")
        return float(value)
    if not isinstance(value, dict | list | tuple | Mapping):
        raise _RefusedError(f"is a {type(value).__name__}, which is not a JSON value")
    if not levels_left:
        raise _RefusedError(f"is nested more than {MAX_DEPTH} levels deep")
    step: object = None
    try:
        if isinstance(value, list | tuple):
            items = []
            for step, item in enumerate(value):  # noqa: B007 (the handler reads it)
                items.append(_freeze(item, levels_left - 1))
            return FrozenList(items)
        members = {}
        for step, item in value.items():
            if not isinstance(step, str):
                raise _RefusedError("has a key that is not a string")
            members[_freeze_text(step)] = _freeze(item, levels_left - 1)
        return FrozenDict(members)
    except _RefusedError as refusal:
        refusal.steps.append(step)
        raise


def _freeze_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise _RefusedError(f"has a lone surrogate at index {error.start}") from None
    return str.__str__(text)


def same_json(left: Any, right: Any) -> bool:
    """Compare as JSON: key order is ignored, but `1`, `1.0` and `true` all differ."""
    if isinstance(left, dict):
        return (
            isinstance(right, dict)
            and left.keys() == right.keys()
            and all(same_json(item, right[key]) for key, item in left.items())
        )
    if isinstance(left, list):
        return (
            isinstance(right, list) and len(left) == len(right) and all(map(same_json, left, right))
        )
    if isinstance(left, float):
        return repr(left) == repr(right)  # tells 0.0 from -0.0
    return type(left) is type(right) and bool(left == right)
