"""The fixtures and helpers of the contract."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack

import pytest

from kcode_session_history import SessionHistory
from kcode_session_history.stores import Store
from kcode_session_history.testing.clock import FakeClock, RepeatableIds
from kcode_session_history.testing.connections import Connect


class ContractSetup:
    """Opens one store as often as a test needs, and closes it all afterwards."""

    def __init__(self, connect: Connect) -> None:
        self.clock = FakeClock()
        self.ids = RepeatableIds()
        self._connect = connect
        self._open: dict[Store, Callable[[], None]] = {}

    def store(self, *, read_only: bool = False) -> Store:
        """Open a bare connection."""
        store = self._connect(read_only=read_only)
        self._open[store] = store.close
        return store

    def history(self, store: Store | None = None) -> SessionHistory:
        """Open a history, on a new connection unless it is given one."""
        store = store or self.store()
        history = SessionHistory(store, clock=self.clock, ids=self.ids)
        self._open[store] = history.close
        return history

    def kill(self, store: Store) -> None:
        """End a connection, and let its history give nothing back."""
        del self._open[store]
        store.close()

    def close(self) -> None:
        """End every connection."""
        with ExitStack() as stack:
            for close in self._open.values():
                stack.callback(close)


class Contract:
    """Gives each test an empty store."""

    def new_store(self) -> AbstractContextManager[Connect]:
        """Make an empty store for one test."""
        raise NotImplementedError("override new_store, or the connect fixture")

    @pytest.fixture
    def connect(self) -> Iterator[Connect]:
        """Return a way to connect to an empty store."""
        with self.new_store() as connect:
            yield connect

    @pytest.fixture
    def stores(self, connect: Connect) -> Iterator[ContractSetup]:
        """Return the connections of one test."""
        connections = ContractSetup(connect)
        yield connections
        connections.close()


def start(history: SessionHistory, key: str = "start") -> str:
    """Make an active session."""
    return history.start(idempotency_id=key, effective_context_tokens=1000).value.id


def pending(history: SessionHistory, key: str = "start") -> str:
    """Make a session that waits for ingress."""
    return history.request_ingress(start(history, key)).id


def command(history: SessionHistory, session_id: str, key: str = "command") -> str:
    """Queue a command."""
    return history.enqueue_command(session_id, idempotency_id=key, kind="message").value.id
