"""All the services as one object, with its start-up and its shutdown."""

from contextlib import suppress
from typing import Self

from kcode_session_history.application.commands import Commands
from kcode_session_history.application.completion import Completion
from kcode_session_history.application.controls import logger
from kcode_session_history.application.forking import Forking
from kcode_session_history.application.listing import Listing
from kcode_session_history.application.objects import Objects
from kcode_session_history.application.reading import Reading
from kcode_session_history.application.stops import Stops
from kcode_session_history.domain.control.claims import Holder
from kcode_session_history.domain.control.records import Phase
from kcode_session_history.domain.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    StorageError,
)


class History(Forking, Reading, Listing, Completion, Commands, Stops, Objects):
    """A store of sessions. Any number of threads and processes may share one."""

    def close(self) -> None:
        """Give back every claim, and let go of the store. A second call does nothing."""
        if self._backend.closed:
            return
        try:
            if self._has_claimed:
                self._release_claims()
        except StorageError as error:
            logger.warning("claims are left for others to take over: %s", error)
        finally:
            self._backend.closed = True
            self._logs.clear()
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_up(self) -> None:
        if self._store.read_only:
            return
        self._store.recover()
        # The other sessions wait for the first query over all, which many programs never make.
        catalog = self._controls.index(self._store.needs_recovery)
        claimed = catalog.page(Phase.INGRESS_IN_PROGRESS, None, None)
        self._requeue_abandoned([(record, self._holder(record)) for record in claimed])
        for session_id in catalog.compactable():
            try:
                self._controls.compact(session_id)
            except NotFoundError:
                pass
            except (StorageError, InvalidInputError) as error:
                # A full disk must not keep the store from opening: the journal is still whole.
                logger.warning("the journal of %s was not compacted: %s", session_id, error)

    def _release_claims(self) -> None:
        for record, holder in self._claims():
            if holder is Holder.US:
                with suppress(ConflictError):
                    self.release_ingress(record.id)
        for head in self.command_heads():
            if self._backend.holder(head.claimed_by) is Holder.US:
                with suppress(ConflictError, NotFoundError):
                    self.release_command(head.id)
