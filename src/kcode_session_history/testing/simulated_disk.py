"""A disk for crash tests: it forgets what was not synced, tears writes, and fails when told to."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, Unpack

from kcode_session_history.domain.checks import require_count
from kcode_session_history.infrastructure.files.file_store import FileStore
from kcode_session_history.testing.disk_calls import MemoryDisk, Operation, os_error
from kcode_session_history.testing.disk_state import Nodes, after_power_cut, walk
from kcode_session_history.wiring import SessionHistory, Settings

__all__ = ["CrashPoint", "Operation", "SimulatedDisk"]

_NEED_SPACE = frozenset(
    {"append", "create", "make_directory", "rename", "sync", "sync_directory", "write"}
)


@dataclass(frozen=True)
class CrashPoint:
    """A moment at which a process may die."""

    before: Operation | None
    """The call that the process was about to make, or `None` at the very end."""
    disk: "SimulatedDisk"
    """The disk after the process dies. To add a power cut, call its `after_power_cuts()`."""
    world: Any = None
    """A deep copy of the state outside the store, as it was at that moment."""


class SimulatedDisk(MemoryDisk):
    """A disk in memory, on which the real file store runs.

    The `after_` methods return a new disk, as the next process finds it, and leave this one
    unchanged. `seed` decides where writes tear, and which outcomes are sampled.
    """

    def __init__(self, seed: int = 0, nodes: Nodes | None = None, boot: int | None = None) -> None:
        super().__init__(nodes, boot)
        self._seed = seed
        self._watchers: list[Callable[[Operation], None]] = []

    def open_history(
        self, root: str = "/data", *, read_only: bool = False, **settings: Unpack[Settings]
    ) -> SessionHistory:
        """Open a store on this disk, as `SessionHistory.open` does on the real one."""
        return SessionHistory(FileStore.open(root, read_only=read_only, disk=self), **settings)

    def after_kill(self) -> "SimulatedDisk":
        """Kill every process: locks are freed, and what was not synced is visible but at risk."""
        with self._condition:
            return self._with_nodes(self.copy_nodes(), self.boot())

    def after_power_cut(self) -> "SimulatedDisk":
        """Return one of the disks that a power cut may leave."""
        return self.after_power_cuts(limit=1)[0]

    def after_power_cuts(self, limit: int = 256) -> list["SimulatedDisk"]:
        """Return every disk that a power cut may leave, or a sample of `limit` if there are more.

        Each unsynced change to a directory is kept or lost. Each unsynced write is kept, lost,
        torn, or left as zeros.
        """
        require_count(limit, "limit", 1)
        with self._condition:
            return list(
                map(self._with_nodes, after_power_cut(self._nodes, Random(self._seed), limit))
            )

    def restore(self, other: "SimulatedDisk") -> None:
        """Load a copy's files. Open histories see this as a change by another process."""
        with self._condition:
            self._nodes |= other.copy_nodes()

    @contextmanager
    def watching(self, watcher: Callable[[Operation], None]) -> Iterator[None]:
        """Pass each call in a block to `watcher` first. If it raises `OSError`, the call fails."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    @contextmanager
    def crash_points(self, world: object = None) -> Iterator[list[CrashPoint]]:
        """Collect a block's crash points: before each call that changes the disk, and its end.

        `world` is state outside the store, of which each point gets a deep copy.
        """
        points: list[CrashPoint] = []

        def collect(operation: Operation) -> None:
            if operation.changes_disk:
                points.append(CrashPoint(operation, self.after_kill(), deepcopy(world)))

        with self.watching(collect):
            yield points
        points.append(CrashPoint(None, self.after_kill(), deepcopy(world)))

    @contextmanager
    def failing(
        self, code: int = errno.EIO, *, only: str | None = None, at: int | None = None
    ) -> Iterator[list[Operation]]:
        """Make the calls in a block fail with an `errno`, and collect those that failed.

        `only` is an operation's name, such as `"sync"`. `ENOSPC` skips the calls that need no
        space. All remaining calls fail, unless `at` picks one of them, counted from 0.
        """
        failed: list[Operation] = []
        seen = count()

        def fail(operation: Operation) -> None:
            possible = code != errno.ENOSPC or operation.name in _NEED_SPACE
            if possible and only in (None, operation.name) and at in (None, next(seen)):
                failed.append(operation)
                raise os_error(code, operation.path)

        with self.watching(fail):
            yield failed

    def files(self) -> dict[str, bytes]:
        """Return each visible file's content, by its path."""
        with self._condition:
            return {path: file.visible for path, file in walk(self._nodes)}

    def open_paths(self) -> list[str]:
        """List the open files and directories, to detect leaks."""
        with self._condition:
            return [opened.path for opened in self._open.values()]

    def _before(self, operation: Operation) -> None:
        for watcher in self._watchers:
            watcher(operation)

    def _with_nodes(self, nodes: Nodes, boot: int | None = None) -> "SimulatedDisk":
        return type(self)(self._seed, nodes, boot)
