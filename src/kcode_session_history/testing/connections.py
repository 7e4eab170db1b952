"""Empty stores for tests. Each is a context manager that yields a function to connect to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Protocol

from kcode_session_history.stores import MemoryStore, Store, open_store


class Connect(Protocol):
    """Opens the same data each time that it is called, as another process would."""

    def __call__(self, *, read_only: bool = False) -> Store:
        """Return a new connection."""


@contextmanager
def memory_store() -> Iterator[Connect]:
    """Make an empty store in memory."""
    yield MemoryStore().connect


@contextmanager
def file_store() -> Iterator[Connect]:
    """Make an empty store in a temporary directory."""
    with TemporaryDirectory(prefix="session-history-") as directory:
        yield partial(open_store, directory)
