"""Reads the objects that messages refer to, and keeps their base64 for the next request."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TypeVar

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.object_data import ObjectSource
from kcode_session_history.application.repositories.finder import SessionFinder
from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.chatend.objects import encoded
from kcode_session_history.domain.errors import CorruptionError, NotFoundError

T = TypeVar("T")


class MediaCache:
    """One history's cache. It evicts at random, so a request too large for it still finds some."""

    def __init__(self, backend: Backend, finder: SessionFinder, capacity: int) -> None:
        self._backend, self._finder, self._capacity = backend, finder, capacity
        self._texts: dict[tuple[str, PendingId, bool], str] = {}
        self._size = 0
        self._random = random.Random(0)
        self._lock = Lock()

    def describe(self, session_id: str, name: PendingId) -> tuple[str, int]:
        """Return an object's media type and its size."""
        info = self._use(session_id, name, lambda source: source.info)
        return info.media_type, info.size

    def as_text(self, session_id: str, name: PendingId, is_base64: bool) -> str:
        """Return an object's data as it stood in its message."""
        key = session_id, name, is_base64
        if (text := self._texts.get(key)) is None:
            data = self._use(session_id, name, lambda source: b"".join(source.read()))
            text = encoded(data, is_base64=is_base64)
            with self._lock:
                if len(text) <= self._capacity and self._texts.setdefault(key, text) is text:
                    self._size += len(text)
                while self._size > self._capacity:
                    self._size -= len(self._texts.pop(self._random.choice(list(self._texts))))
        return text

    def clear(self) -> None:
        """Drop every entry."""
        self._texts, self._size, self._lock = {}, 0, Lock()

    def _use(self, session_id: str, name: PendingId, use: Callable[[ObjectSource], T]) -> T:
        if self._backend.closed:
            raise NotFoundError(
                f"the object {name} cannot be reached, because its history is closed"
            )
        objects, place = self._backend.store.objects, (session_id, name.number)
        try:
            return use(ObjectSource(partial(objects.read, *place), objects.describe(*place)))
        except CorruptionError:  # It may only have moved to the archive.
            return self._finder.read(session_id, lambda found: use(found.object(name)))


@dataclass(frozen=True, slots=True)
class SessionMedia:
    """One session's part of the cache, as its ledger reads it."""

    cache: MediaCache
    session_id: str

    def describe(self, name: PendingId) -> tuple[str, int]:
        """Return an object's media type and its size."""
        return self.cache.describe(self.session_id, name)

    def as_text(self, name: PendingId, *, is_base64: bool) -> str:
        """Return an object's data as it stood in its message."""
        return self.cache.as_text(self.session_id, name, is_base64)
