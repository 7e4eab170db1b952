"""Completes sessions. Nothing is deleted until the archive and the receipt are durable."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.repositories.archives import ArchivedObject, FinalRecords
from kcode_session_history.application.repositories.stored_log import StoredLog
from kcode_session_history.application.services.ingress import IngressService, require_claimed
from kcode_session_history.application.unit_of_work import WorkFactory
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.checks import (
    require_filled,
    require_id,
    require_seconds,
    validating,
)
from kcode_session_history.domain.control import lifecycle, receipts
from kcode_session_history.domain.control.records import CompletionReceipt, Phase, SessionRecord
from kcode_session_history.domain.control.state import Change, Control, Key
from kcode_session_history.domain.errors import ConflictError, SessionHistoryError

_LANE_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class CompletionService:
    """The only way in which a session's files go."""

    _backend: Backend
    _work: WorkFactory
    _ingress: IngressService
    _forget: Callable[[str], None]

    @validating
    def complete(
        self,
        id: str,
        receipt: CompletionReceipt | None = None,
        *,
        expected_version: int | None = None,
    ) -> CompletionReceipt:
        """Repair, seal and archive a session, list its receipt, and only then delete it.

        It takes a session whose ingress we have claimed, or an active, autonomous one. If you
        archive it yourself, seal it first, and bring a receipt that names every staged object.
        """
        self._backend.require_writable()
        if receipt is not None:
            receipt = receipts.admit(receipt, require_id(id, "id"))
            listed = self._backend.store.receipts.find(Key("archive", receipt.session_object_id))
            if listed:
                return _ours(listed, id)
        with self._work(id, "complete", expected_version) as work:
            record = work.control.record
            self._last_record(record)
        with self._work.changing_log(record, "complete") as log:
            log.reusable = False
            if receipt is None:
                self._mark_completing(id, expected_version)
            else:
                receipts.check_covers(receipt, log.sealed, log.objects)
            with self._backend.store.transaction():
                archived = receipt or self._archive(record, log)
                listed = self._commit(log, archived, expected_version, keep_records=not receipt)
        self._forget(id)
        return listed

    def finish(self, id: str, *, timeout: float = 30) -> CompletionReceipt:
        """End, claim and complete a session, with no ingress work.

        It takes an active session with no unfinished command, or a pending one that is due. It
        waits up to `timeout` seconds for the writer lane, and writes nothing until it has it.
        """
        deadline = time.monotonic() + require_seconds(timeout, "timeout")
        with self._work(id, "finish") as work:
            record = work.control.record
            if record.phase is Phase.ACTIVE:
                lifecycle.check_idle(work.control)
            elif not self._ingress.abandoned(record):
                lifecycle.check_due(record, work.now, "finish")
        with self._work.changing_log(record, "finish"):
            pass  # a damaged log is refused before the session is ended
        while not (claimed := self._ingress.claim_if_free(id)):
            if time.monotonic() >= deadline:
                reason = f"the writer lane was still taken after {timeout:g} s"
                raise lifecycle.refusal(id, record.phase, "finish", reason)
            time.sleep(_LANE_POLL_SECONDS)
        require_claimed(claimed, "finish")
        try:
            return self.complete(id)
        except BaseException:
            with suppress(SessionHistoryError):
                self._ingress.release_ingress(id)
            raise

    def receipts(self) -> list[CompletionReceipt]:
        """List the receipts of all completed sessions, in commit order."""
        self._backend.require_open()
        return self._backend.store.receipts.all()

    def _last_record(self, record: SessionRecord) -> SessionRecord:
        """Decide to complete. It is asked under each lock, since the claim may go between two."""
        return lifecycle.complete(
            record, self._backend.now(), self._backend.holder(record.claimed_by)
        )

    def _put(self, chunks: Iterable[bytes]) -> str:
        return require_filled(self._backend.archive.put(chunks), "the ID that the archive gave")

    def _mark_completing(self, session_id: str, expected_version: int | None) -> None:
        """Tell the next claimer, should we die, that the ingress work must not be done again."""
        with self._work(session_id, "complete", expected_version) as work:
            record = work.control.record
            self._last_record(record)
            if record.phase is Phase.INGRESS_IN_PROGRESS and not record.completing:
                work.commit(Change("completing", record.changed(completing=True)))

    def _seal(self, log: StoredLog) -> None:
        while not log.sealed:
            length = log.length
            try:
                log.commit(Draft.repair_unfinished_tools, self._backend.time_text(None))
                log.seal()
            except ConflictError:
                log.refresh()
                if log.length == length and not log.sealed:
                    raise

    def _archive(self, record: SessionRecord, log: StoredLog) -> CompletionReceipt:
        self._seal(log)
        object_ids = {str(name): self._put(log.read(name)) for name in log.objects}
        with_state = record.metadata is not None
        archive_id = self._put(log.archive(with_state=with_state))
        return CompletionReceipt(session_object_id=archive_id, object_ids=object_ids)

    def _commit(
        self,
        log: StoredLog,
        receipt: CompletionReceipt,
        expected_version: int | None,
        *,
        keep_records: bool,
    ) -> CompletionReceipt:
        with self._work(log.id, "complete", expected_version) as work:
            last = self._last_record(work.control.record)
            receipt = receipts.filled_in(receipt, last, work.now)
            if keep_records:
                records = _final_records(work.control, last, log).model_dump_json().encode()
                receipt = receipt.changed(control_object_id=self._put([records]))
            objects = [pending_id.number for pending_id in log.objects]
            listed = _ours(self._backend.store.commit(receipt, objects), log.id)
            self._backend.store.catalog.drop(log.id)
        return listed


def _ours(listed: CompletionReceipt, session_id: str) -> CompletionReceipt:
    if listed.session_id != session_id:
        raise ConflictError(
            f"the archive ID {listed.session_object_id!r:.80} belongs to another session"
        )
    return listed


def _final_records(control: Control, last: SessionRecord, log: StoredLog) -> FinalRecords:
    described = {str(pending_id): log.describe(pending_id) for pending_id in log.objects}
    return FinalRecords(
        lifecycle=last,
        commands=list(control.commands.values()),
        stops=list(control.stops.values()),
        other_records=[record.json.decode() for record in control.foreign],
        objects={
            name: ArchivedObject(file_name=it.file_name, media_type=it.media_type, size=it.size)
            for name, it in described.items()
        },
    )
