"""Lets a forked child use what it has inherited, without its parent's locks, caches or claims."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from kcode_session_history.application.interruptions import this_thread

T = TypeVar("T")

_inherited: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def renew_after_fork(owner: T, renew: Callable[[T], object]) -> None:
    """Have `renew(owner)` called in each child, oldest owner first, for as long as it lives."""
    _inherited[owner] = renew


def _renew_all() -> None:
    this_thread.held.clear()
    for owner, renew in list(_inherited.items()):
        renew(owner)


os.register_at_fork(after_in_child=_renew_all)
