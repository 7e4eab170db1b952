"""Lists sessions, a page at a time, and reports the damaged ones."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import merge
from itertools import islice

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.ports.catalog import Position
from kcode_session_history.application.projections.digests import DigestCache
from kcode_session_history.application.repositories.controls import ControlRepository
from kcode_session_history.domain.checks import coerce, require_count, require_text
from kcode_session_history.domain.control import receipts
from kcode_session_history.domain.control.records import CompletionReceipt, Phase, SessionRecord
from kcode_session_history.domain.errors import DAMAGE, InvalidInputError


@dataclass(frozen=True, slots=True)
class SessionSummary:
    """One row of the listing. A completed session has its archive's ID, and no counts."""

    id: str
    phase: Phase | None
    """`None` only if the session's journal is damaged, in which case `record` is `None` too."""
    updated_at: str
    record: SessionRecord | None = None
    title: str | None = None
    """The first 512 characters of the first box that the user owns."""
    event_count: int = 0
    box_count: int = 0
    damage: str | None = None
    """What is wrong with the session, if anything."""

    @property
    def damaged(self) -> bool:
        """Whether the session's log, its journal or one of its objects cannot be read."""
        return self.damage is not None

    @property
    def cursor(self) -> str:
        """Pass this as `after` to get the rows that follow this one."""
        return "{}:{}".format(*_position(self))


@dataclass(frozen=True, slots=True)
class Health:
    """The result of a health check. `damaged` lists the IDs of the damaged sessions."""

    damaged: list[str]

    @property
    def ok(self) -> bool:
        """Whether no session is damaged."""
        return not self.damaged


class ListingService:
    """Runs the queries that span all sessions, without replaying any log."""

    def __init__(self, backend: Backend, controls: ControlRepository) -> None:
        self._backend = backend
        self._store = backend.store
        self._controls = controls
        self.reset()

    def reset(self) -> None:
        """Start with nothing in memory."""
        self._digests = DigestCache(self._backend)

    def forget(self, session_id: str) -> None:
        """Drop what is kept in memory about a completed session."""
        self._controls.forget(session_id)
        self._digests.forget(session_id)

    def summaries(
        self,
        *,
        phase: Phase | str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[SessionSummary]:
        """List sessions, the most recently updated first. `after` is a row's `cursor`."""
        phase = None if phase is None else coerce(Phase, phase)
        if limit is not None:
            limit = min(require_count(limit, "limit"), 2**62)
        start = None if after is None else _parse_cursor(after)
        live = self._records(phase, start, limit)
        done = self._store.receipts.page(start, limit) if phase in (None, Phase.COMPLETE) else []
        # A session that completed between the two queries must be listed only once.
        completed = {receipt.session_id for receipt in done}
        rows: Iterable[SessionSummary] = (self._row(it) for it in live if it.id not in completed)
        unreadable = self._unreadable(start) if phase is None else []
        if done or unreadable:
            rows = merge(rows, map(_completed_row, done), unreadable, key=_position)
        return list(islice(rows, limit))

    def find_ids(self, prefix: str) -> list[str]:
        """List the sessions whose ID or archive ID starts with a prefix. An exact match wins."""
        require_text(prefix, "prefix")
        self._backend.require_open()
        stored = (name for name in self._store.session_ids() if name.startswith(prefix))
        names = {name: name for name in stored if self._is_listed(name)}
        for receipt in self._store.receipts.all():
            archive_id = receipt.session_object_id
            names[archive_id] = names[receipt.session_id or archive_id] = archive_id
        if prefix in names:
            return [names[prefix]]
        return sorted({found for name, found in names.items() if name.startswith(prefix)})

    def health(self) -> Health:
        """Find the damaged sessions. It reads each log once, and afterwards only what is new."""
        records = self._records(None)
        rows = [*self._unreadable(None), *map(self._row, records)]
        return Health(sorted(row.id for row in rows if row.damaged))

    def _records(
        self, phase: Phase | None, start: Position | None = None, limit: int | None = None
    ) -> list[SessionRecord]:
        """Return a page of the sessions whose journals are undamaged."""
        controls = self._controls
        if limit != 0:
            controls.check(list(controls.damaged))  # a backup may have been restored since
        while True:
            records = controls.records(phase, start, limit)
            if self._store.keeps_catalog:
                controls.check(it.id for it in records if not self._digests.knows(it.id))
            if not controls.damaged or controls.damaged.keys().isdisjoint(it.id for it in records):
                return records

    def _is_listed(self, session_id: str) -> bool:
        try:
            with self._controls.hold(session_id) as control:
                return control.exists
        except DAMAGE:
            return True

    def _unreadable(self, start: Position | None) -> list[SessionSummary]:
        damaged = sorted(self._controls.damaged.copy().items())
        rows = (SessionSummary(id, None, "", damage=damage) for id, damage in damaged)
        return [row for row in rows if start is None or _position(row) > start]

    def _row(self, record: SessionRecord) -> SessionSummary:
        digest = self._digests.get(record.id)
        if digest.damage:
            if receipt := self._controls.receipt(record.id):
                self._digests.forget(record.id)
                return _completed_row(receipt)
            self._digests.report(record.id, digest.damage)
        row: SessionSummary | None = digest.row
        if row and row.record is record:
            return row
        row = digest.row = SessionSummary(
            record.id,
            record.phase,
            record.updated_at,
            record,
            digest.title,
            digest.event_count,
            digest.box_count,
            digest.damage,
        )
        return row


def _completed_row(receipt: CompletionReceipt) -> SessionSummary:
    record = receipts.as_record(receipt)
    return SessionSummary(record.id, record.phase, record.updated_at, record)


def _position(row: SessionSummary) -> Position:
    return Position.of(row.updated_at, row.id)


def _parse_cursor(cursor: str) -> Position:
    match = re.fullmatch(r"(-?[0-9]{1,19}):(.+)", require_text(cursor, "after"), re.DOTALL)
    if match is None or abs(int(match[1])) >= 2**63:
        raise InvalidInputError(f"after must be the cursor of a summary, not {cursor!r:.80}")
    return Position(int(match[1]), match[2])
