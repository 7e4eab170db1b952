"""Finds the moments at which a pass of a service can be killed with a different result."""

import os
import sys
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import kcode_session_history
from kcode_session_history.testing.disk_calls import Operation
from kcode_session_history.testing.disk_state import is_transient
from kcode_session_history.testing.simulated_disk import CrashPoint, SimulatedDisk

_NOT_THE_USERS = (kcode_session_history.__name__, "contextlib", "eventsourcing")


class Moment(NamedTuple):
    """A crash point, with the number of writes before it and the user's line that reached it."""

    point: CrashPoint
    writes: int
    place: str
    is_beside_effect: bool = False
    """Whether the world changes between this write and the next, where bugs are likeliest."""


def moments_of(serve: Callable[[], object], disk: SimulatedDisk, world: Any) -> list[Moment]:
    """Run a pass. Return the first moment of each stored state, and the last if the world moved."""
    places: list[str] = []

    def note_place(operation: Operation) -> None:
        if operation.changes_disk:
            places.append(_users_line())

    with disk.watching(note_place), disk.crash_points(world) as points:
        serve()
    every = map(Moment, points, range(len(points)), [*places, "at its end"])
    moments = []
    for _, alike in groupby(every, lambda moment: stored_sizes(moment.point.disk)):
        first, *later = alike
        if later and later[-1].point.world != first.point.world:
            moments += [it._replace(is_beside_effect=True) for it in (first, later[-1])]
        else:
            moments.append(first)
    return moments


def stored_sizes(disk: SimulatedDisk) -> dict[str, int]:
    """Return the size of each file that holds a record."""
    files = disk.files().items()
    return {path: len(data) for path, data in files if not any(map(is_transient, path.split("/")))}


def _users_line() -> str:
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame and frame.f_code is not moments_of.__code__:
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
            code = frame.f_code
            return f"in {code.co_name} ({os.path.basename(code.co_filename)}:{frame.f_lineno})"
        frame = frame.f_back
    return "as the store opens or closes"
