"""The messages as they were added, for callers that want them neither shortened nor converted."""

import sys
from collections.abc import Callable, Iterable, Iterator, Reversible
from functools import partial
from itertools import islice
from operator import call
from typing import Any, TypeVar

from kcode_session_history.domain.chatend.events import (
    BoxCreated,
    BoxRetired,
    CanonicalUpdated,
    Event,
)
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Ledger, View
from kcode_session_history.domain.chatend.objects import ObjectAccess
from kcode_session_history.domain.messages import media
from kcode_session_history.domain.messages.entries import Entry
from kcode_session_history.domain.messages.unpacking import message_of

T = TypeVar("T")

_CONTAINERS = (dict, list)


class AddedMessages(View):
    """The active boxes that are messages, folded or not."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._entries: dict[BoxId, Entry] = {}
        self._copiers: dict[BoxId, Any] = {}
        """What copies each message. One is made when it is first needed."""
        self._uncopied: set[BoxId] = set()
        self._with_media: set[BoxId] = set()

    def apply(self, events: list[Event]) -> None:
        """Read again the boxes whose content the new events set."""
        for event in events:
            if isinstance(kind := event.kind, BoxCreated | CanonicalUpdated | BoxRetired):
                box = self.ledger.boxes[kind.box_id]
                if box.active and (entry := message_of(self.ledger, box)):
                    self._entries[box.id], self._copiers[box.id] = entry, None
                    self._uncopied.add(box.id)
                    if entry.has_media:
                        self._with_media.add(box.id)
                elif self._entries.pop(box.id, None):
                    del self._copiers[box.id]
                    self._uncopied.discard(box.id)

    def box_ids(self, last: int | None = None) -> list[BoxId]:
        """List the boxes: all, or the last few."""
        return list(newest(self._entries.keys(), last))

    def entries(self) -> Iterator[Entry]:
        """Go through the messages, newest first."""
        return reversed(self._entries.values())

    def items(self, last: int | None = None) -> list[Any]:
        """Copy the messages: all, or the last few."""
        wanted = self._uncopied.intersection(self.box_ids(last)) if last else self._uncopied
        for box_id in wanted:
            copy = _copier(self._entries[box_id].item)
            if box_id in self._with_media:
                copy = partial(_with_media, copy, self.ledger.objects)
            self._copiers[box_id] = copy
        self._uncopied -= wanted
        return list(map(call, newest(self._copiers.values(), last)))


def newest(values: Reversible[T], count: int | None) -> Iterable[T]:
    """Return the last few of some values, oldest first, or with `None` all of them."""
    if count is None:
        return values
    return reversed(list(islice(reversed(values), min(count, sys.maxsize))))


def _with_media(copy: Callable[[], Any], objects: ObjectAccess | None) -> Any:
    return media.restore(copy(), objects)


def _copier(value: Any) -> Callable[[], Any]:
    """Prepare a deep copy that visits only the containers. For a flat one, no Python code runs."""
    if type(value) not in _CONTAINERS:
        return lambda: value
    members = value.items() if type(value) is dict else enumerate(value)
    nested = {key: _copier(member) for key, member in members if type(member) in _CONTAINERS}
    return partial(_copy, value, nested) if nested else value.copy


def _copy(value: Any, nested: dict[Any, Callable[[], Any]]) -> Any:
    copy = value.copy()
    for key in nested:
        copy[key] = nested[key]()
    return copy
