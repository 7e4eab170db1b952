"""`Store`, which bundles the ports with locks, transactions and claimants."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

from kcode_session_history.application.ports.blobs import Archive, Objects
from kcode_session_history.application.ports.catalog import Catalog, Receipts
from kcode_session_history.application.ports.streams import Journals, Logs
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import CompletionReceipt
from kcode_session_history.domain.control.state import Control
from kcode_session_history.domain.errors import CorruptionError


class Store(ABC):
    """One open connection to stored sessions. Any number of threads share it."""

    read_only: bool
    keeps_catalog = False
    """Whether the catalog is stored, so that a listing says nothing of the journal's health."""
    logs: Logs
    journals: Journals
    objects: Objects
    receipts: Receipts
    archive: Archive
    catalog: Catalog

    def transaction(self) -> AbstractContextManager[object]:
        """Make this thread's writes atomic, in a store that can. Calls may nest."""
        return nullcontext()

    def on_rollback(self, undo: Callable[[], object]) -> None:
        """Call `undo` if this thread's transaction fails, before another thread gets its locks."""

    @abstractmethod
    def lock(self, session_id: str) -> AbstractContextManager[object]:
        """Keep every other thread and process from a session, in a transaction. Calls may nest."""

    @abstractmethod
    def named_lock(self, name: str) -> AbstractContextManager[object]:
        """Hold one of a few store-wide locks, in a transaction."""

    @abstractmethod
    def claimant(self) -> str:
        """Give the name that this connection puts on its claims. It is alive until `close`."""

    @abstractmethod
    def holder(self, claimant: str) -> Holder:
        """Tell whether a claimant is `US`, `ANOTHER` that lives, or `DEAD`."""

    @abstractmethod
    def commit(self, receipt: CompletionReceipt, objects: Collection[EventId]) -> CompletionReceipt:
        """List a receipt and then, if the listed one is its session's, delete that session.

        The session's lock is held. Give the listed receipt. `objects` are the session's objects.
        """

    @abstractmethod
    def session_ids(self) -> Collection[str]:
        """Name every session that has a log or a journal, whatever state they are in."""

    def needs_recovery(self) -> Collection[str]:
        """Name the outdated sessions that may hold a claim or need compaction. More do no harm."""
        return self.catalog.outdated()

    def check_catalog(self, control: Control) -> None:
        """Raise `CorruptionError` if a stored catalog disagrees with a locked session's journal."""

    def check_receipts(self) -> tuple[list[CompletionReceipt], list[CorruptionError]]:
        """Give the receipts that can be read, and all that is wrong with the list."""
        return self.receipts.all(), []

    def recover(self) -> None:
        """Clear away what crashes left: temporary data, and the rest of half-done deletions."""

    @abstractmethod
    def close(self) -> None:
        """Let go of everything, the claimant too."""
