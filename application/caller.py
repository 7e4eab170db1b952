"""Tells the code inside a `with` block from the other threads and tasks of the process."""

from contextvars import ContextVar
from threading import get_ident

_begun: ContextVar[tuple["Scope", ...]] = ContextVar("scopes", default=())


class Scope:
    """The thread or task that made it, and the tasks that this starts, until it is over."""

    def __init__(self) -> None:
        self.is_over = False
        self._thread = get_ident()
        # An async caller's calls run in other threads, but in copies of its context.
        _begun.set((*(it for it in _begun.get() if not it.is_over), self))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.is_over = True

    @property
    def is_callers(self) -> bool:
        """Whether the running code is inside this scope."""
        return self in _begun.get()

    @property
    def blocks_caller(self) -> bool:
        """Whether this thread would wait for ever if it waited for the scope to end."""
        return self._thread == get_ident() or self.is_callers
