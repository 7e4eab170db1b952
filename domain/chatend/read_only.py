"""Read-only windows on the ledger's containers. They copy nothing until they are read.

Each looks its container up on every read, because after `close` that is no longer the same one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, Generic, TypeVar, overload

K = TypeVar("K")
S = TypeVar("S")
V = TypeVar("V")


class ListView(Sequence[V]):
    """A list that only its owner can change."""

    def __init__(self, source: Callable[[], Sequence[V]]) -> None:
        self._source = source

    @overload
    def __getitem__(self, index: int) -> V: ...
    @overload
    def __getitem__(self, index: slice) -> list[V]: ...
    def __getitem__(self, index: int | slice) -> V | list[V]:
        return list(self._source()[index]) if isinstance(index, slice) else self._source()[index]

    def __iter__(self) -> Iterator[V]:
        return islice(self._source(), len(self))

    def __len__(self) -> int:
        return len(self._source())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(self._source())


class DictView(Mapping[K, V], Generic[K, S, V]):
    """A dict whose values are turned into their public form as they are read."""

    def __init__(
        self,
        source: Callable[[], Mapping[K, S]],
        present: Callable[[S], V],
        lock: AbstractContextManager[Any],
    ) -> None:
        self._source = source
        self._present = present
        self._lock = lock

    def __getitem__(self, key: K) -> V:
        with self._lock:
            return self._present(self._source()[key])

    def __contains__(self, key: object) -> bool:
        return key in self._source()

    def __iter__(self) -> Iterator[K]:
        # Over a copy, so that callers may write to the session while they loop.
        with self._lock:
            return iter(list(self._source()))

    def __len__(self) -> int:
        return len(self._source())

    def __repr__(self) -> str:
        return repr(dict(self))
