"""Gives new entries their positions, for the stores that do so as they append."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from kcode_session_history.domain.feed_entries import FeedEntry

T = TypeVar("T")


def positioned(
    entries: Sequence[FeedEntry], head: int, newest: Callable[[str], FeedEntry | None]
) -> tuple[list[FeedEntry], set[str]]:
    """Return the entries that follow their sessions' newest, and the sessions of the others."""
    accepted, is_next = [], dict[str, bool]()
    for entry in entries:
        if entry.session_id not in is_next:
            last = newest(entry.session_id)
            is_next[entry.session_id] = entry.serial == (last.serial if last else 0) + 1
        if is_next[entry.session_id]:
            head += len(entry.names)
            accepted.append(replace(entry, end=head))
    return accepted, {session_id for session_id, it in is_next.items() if not it}


def covering(items: Sequence[T], after: int, limit: int, end_of: Callable[[T], int]) -> range:
    """Return the places of the entries that have the `limit` changes after a position."""
    last = min(bisect_left(items, after + limit, key=end_of) + 1, len(items))
    return range(bisect_right(items, after, key=end_of), last if limit else 0)
