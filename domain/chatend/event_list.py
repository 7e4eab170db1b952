"""A session's events. The old ones need not be in memory, and are read when they are asked for."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import TypeAlias, overload

from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.read_only import ListView

PAGE = 32

EventSource: TypeAlias = Callable[[int, int], Sequence[Event]]
"""Returns the stored events after one position and up to another. It may decode them lazily."""


class EventList(Sequence[Event]):
    """Every event, oldest first. The event at index n has the ID n + 1."""

    def __init__(self) -> None:
        self.recent: list[Event] = []
        """The events that follow the old ones."""
        self.old_count = 0
        self._source: EventSource = lambda _after, _last: ()
        self._loaded: dict[int, Event] = {}
        self._page: tuple[int, Sequence[Event]] = (0, ())

    def __len__(self) -> int:
        return self.old_count + len(self.recent)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        if not self.old_count:
            return self.recent[index]
        picked = range(len(self))[index]
        if isinstance(picked, int):
            return self.of(picked + 1)
        if picked.step != 1:
            return [self.of(at + 1) for at in picked]
        if picked.start >= self.old_count:
            return self.recent[picked.start - self.old_count : max(picked.stop - self.old_count, 0)]
        old = self._load(picked.start, min(picked.stop, self.old_count))
        return old + self.recent[: max(picked.stop - self.old_count, 0)]

    def __iter__(self) -> Iterator[Event]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == list(other)

    def __repr__(self) -> str:
        return repr(self[:])

    @property
    def in_memory(self) -> int:
        """How many of the events are in memory."""
        return len(self.recent) + len(self._loaded)

    def of(self, event_id: EventId) -> Event:
        """Return an event that exists."""
        index = event_id - 1
        if index >= self.old_count:
            return self.recent[index - self.old_count]
        if (event := self._loaded.get(index)) is None:
            start, page = self._page
            if not start <= index < start + len(page):
                start = index - index % PAGE
                page = self._source(start, min(start + PAGE, self.old_count))
                self._page = start, page
            event = self._loaded[index] = page[index - start]
        return event

    def unloaded(self, count: int, source: EventSource) -> "EventList":
        """Return a list with the first `count` events out of memory. They need not be here yet."""
        trimmed = EventList()
        trimmed.recent, trimmed.old_count, trimmed._source = self[count:], count, source
        return trimmed

    def frozen(self) -> Sequence[Event]:
        """Return the events as they are now."""
        if not self.old_count:
            return tuple(self.recent)
        twin = self.copy()
        return ListView(lambda: twin)

    def copy(self) -> "EventList":
        """Return a list that grows on its own."""
        twin = copy(self)
        twin.recent = self.recent.copy()
        return twin

    def _load(self, start: int, stop: int) -> list[Event]:
        loaded = self._loaded
        if stop - start <= PAGE:
            return [self.of(index + 1) for index in range(start, stop)]
        if missing := [index for index in range(start, stop) if index not in loaded]:
            first, last = missing[0], missing[-1] + 1
            loaded.update(zip(range(first, last), self._source(first, last), strict=True))
        return list(map(loaded.__getitem__, range(start, stop)))
