"""In-memory indexes for the catalog and the receipts. The file store uses them too."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterable
from threading import RLock
from typing import Any

from kcode_session_history.application.ports.catalog import Listing, Position
from kcode_session_history.domain.control.receipts import keys_of
from kcode_session_history.domain.control.records import (
    CompletionReceipt,
    Phase,
    SessionCommand,
    SessionRecord,
    StopRequest,
)
from kcode_session_history.domain.control.state import Key
from kcode_session_history.domain.times import instant, is_far_ahead


def _page(positions: list[Position], after: Position | None, limit: int | None) -> list[Position]:
    start = 0 if after is None else bisect_right(positions, after)
    return positions[start : None if limit is None else start + limit]


class MemoryCatalog:
    """The catalog. Each query has its own index, so its cost depends only on the result size."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._listings: dict[str, Listing] = {}
        self._sessions: dict[Key, str] = {}
        self._keys: dict[str, set[Key]] = defaultdict(set)
        self._command_heads: dict[str, SessionCommand] = {}
        self._stop_heads: dict[str, StopRequest] = {}
        self._positions: dict[Phase | None, list[Position]] = defaultdict(list)
        self._pending_by_due: list[tuple[int, str]] = []
        self._pending_by_age: list[tuple[int, str, int]] = []

    def outdated(self) -> Collection[str]:
        return ()

    def put(self, listing: Listing, new_keys: Iterable[Key]) -> None:
        session_id = listing.record.id
        with self._lock:
            old = self._listings.get(session_id)
            if old is None or old.record is not listing.record:
                self._unlist(session_id)
                for index, entry in self._entries(listing.record):
                    insort(index, entry)
            self._listings[session_id] = listing
            _set_head(self._command_heads, session_id, listing.command_head)
            _set_head(self._stop_heads, session_id, listing.stop_head)
            for key in new_keys:
                if self._sessions.setdefault(key, session_id) == session_id:
                    self._keys[session_id].add(key)

    def drop(self, session_id: str) -> None:
        with self._lock:
            self._unlist(session_id)
            self._command_heads.pop(session_id, None)
            self._stop_heads.pop(session_id, None)
            for key in self._keys.pop(session_id, ()):
                del self._sessions[key]

    def find(self, key: Key) -> str | None:
        return self._sessions.get(key)

    def command_heads(self) -> list[SessionCommand]:
        with self._lock:
            return list(self._command_heads.values())

    def stop_heads(self) -> list[StopRequest]:
        with self._lock:
            return list(self._stop_heads.values())

    def first_due(self, now: int, after: tuple[int, str] | None = None) -> SessionRecord | None:
        with self._lock:
            by_age = self._pending_by_age
            if not by_age or (
                self._pending_by_due[0][0] > now and not is_far_ahead(by_age[-1][0], now)
            ):
                return None
            start = bisect_right(by_age, after, key=lambda entry: entry[:2]) if after else 0
            later = (by_age[index] for index in range(start, len(by_age)))
            due = (name for time, name, at in later if at <= now or is_far_ahead(time, now))
            oldest = next(due, None)
            return None if oldest is None else self._listings[oldest].record

    def page(
        self, phase: Phase | None, after: Position | None, limit: int | None
    ) -> list[SessionRecord]:
        with self._lock:
            positions = _page(self._positions[phase], after, limit)
            return [self._listings[position.id].record for position in positions]

    def compactable(self) -> list[str]:
        with self._lock:
            return [name for name, listing in self._listings.items() if listing.compactable]

    def _entries(self, record: SessionRecord) -> list[tuple[list[Any], Any]]:
        """Pair each sorted index that holds a record with the record's entry in it."""
        position = Position.of(record.updated_at, record.id)
        entries: list[tuple[list[Any], Any]] = [
            (self._positions[None], position),
            (self._positions[record.phase], position),
        ]
        if record.phase is Phase.INGRESS_PENDING:
            due = instant(record.ingress_next_attempt_at)
            entries.append((self._pending_by_due, (due, record.id)))
            entries.append((self._pending_by_age, (-position.age, record.id, due)))
        return entries

    def _unlist(self, session_id: str) -> None:
        if listing := self._listings.pop(session_id, None):
            for index, entry in self._entries(listing.record):
                del index[bisect_left(index, entry)]


def _set_head(heads: dict[str, Any], session_id: str, head: object) -> None:
    if head is None:
        heads.pop(session_id, None)
    else:
        heads[session_id] = head


class MemoryReceipts:
    """The receipts, indexed by key, in commit order and in listing order."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._receipts: list[CompletionReceipt] = []
        self._by_key: dict[Key, CompletionReceipt] = {}
        self._positions: list[Position] = []

    def append(self, receipt: CompletionReceipt) -> CompletionReceipt:
        keys = keys_of(receipt, commands=False)
        with self._lock:
            if listed := self._by_key.get(keys[0]):
                return listed
            self._receipts.append(receipt)
            for key in keys:
                self._by_key.setdefault(key, receipt)
        return receipt

    def find(self, key: Key) -> CompletionReceipt | None:
        if key.kind != "command":
            return self._by_key.get(key)
        # An index of every command would be large, and nearly all lookups are for recent ones.
        likely = (it for it in reversed(self._receipts) if key.value in (it.command_ids or ""))
        return next((it for it in likely if key in keys_of(it)), None)

    def all(self) -> list[CompletionReceipt]:
        return self._receipts.copy()

    def page(self, after: Position | None, limit: int | None) -> list[CompletionReceipt]:
        with self._lock:
            # Sort lazily, so that appending stays constant-time.
            if unsorted := self._receipts[len(self._positions) :]:
                self._positions += (
                    Position.of(receipt.committed_at, receipt.session_object_id)
                    for receipt in unsorted
                )
                self._positions.sort()
            positions = _page(self._positions, after, limit)
            return [self._by_key[Key("archive", position.id)] for position in positions]
