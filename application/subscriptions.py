"""`Subscription`: an iterator that waits for what has yet to happen."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from threading import Event
from typing import Self, TypeVar

from kcode_session_history.domain.feed_entries import MOST_CHANGES

T = TypeVar("T")

POLL_SECONDS = 0.02


class Subscription(Iterator[T]):
    """Yields items as they come. After a `StorageError` it can go on where it was.

    It holds no lock, file or connection between two items.
    """

    def __init__(self, poll: Callable[[], list[T] | None]) -> None:
        """`poll` returns the next items, which may be none, or `None` at the end."""
        self._poll, self._stopped = poll, Event()
        self._ready: deque[T] = deque()
        self._next_poll = 0.0

    @property
    def is_stopped(self) -> bool:
        """Whether it has ended, or has been stopped."""
        return self._stopped.is_set()

    @property
    def pause(self) -> float:
        """The seconds until the next poll. Polling without a pause would slow a busy writer."""
        return max(self._next_poll - time.monotonic(), 0)

    def stop(self) -> None:
        """End the iteration before its next item. Any thread may call it."""
        self._stopped.set()

    def poll(self) -> list[T]:
        """Return the next items that are there now, without waiting."""
        if self.is_stopped:
            return []
        items = [*self._ready] or self._poll()
        self._ready.clear()
        is_behind = items is not None and len(items) >= MOST_CHANGES
        self._next_poll = 0 if is_behind else time.monotonic() + POLL_SECONDS
        if items is None:
            self.stop()
        return items or []

    def __next__(self) -> T:
        while not self.is_stopped:
            if self._ready:
                return self._ready.popleft()
            self._stopped.wait(self.pause)
            self._ready.extend(self.poll())
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
