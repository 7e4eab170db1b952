"""The catalog and the receipts. Each query has its own index."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from kcode_session_history.application.ports.catalog import Listing, Position
from kcode_session_history.domain.checks import is_plain_id, require_record_size, unreadable
from kcode_session_history.domain.control.receipts import keys_of
from kcode_session_history.domain.control.records import (
    CompletionReceipt,
    Phase,
    Record,
    SessionCommand,
    SessionRecord,
    StopRequest,
)
from kcode_session_history.domain.control.state import Control, Key
from kcode_session_history.domain.errors import DAMAGE, CorruptionError
from kcode_session_history.domain.times import MAX_CLOCK_SKEW, instant
from kcode_session_history.infrastructure.postgres.database import Database

R = TypeVar("R", bound=Record)

COMPACTIONS_PER_START = 16
"""Keeps a start-up short, however many sessions there are."""

_START = Position(-(2**63), "")

_PUT = """
    WITH keys AS (
        INSERT INTO {schema}.catalog_keys SELECT unnest($9::bytea[]), $1 ON CONFLICT DO NOTHING
    )
    INSERT INTO {schema}.catalog VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (session_id) DO UPDATE
    SET (phase, age, due, compactable, record, command_head, stop_head)
        = ($2, $3, $4, $5, $6, $7, $8)
"""
_DROP = """
    WITH keys AS (DELETE FROM {schema}.catalog_keys WHERE session_id = $1)
    DELETE FROM {schema}.catalog WHERE session_id = $1
"""
# The subquery lets an idle poll skip scanning the sessions that are waiting to be retried. The
# second half finds sessions whose wait began while a clock was far ahead ($2).
_FIRST_DUE = """
    (
        SELECT record FROM {schema}.catalog
        WHERE due <= $1 AND (-age, session_id) > ($2, $3)
            AND (SELECT due FROM {schema}.catalog WHERE due IS NOT NULL ORDER BY due LIMIT 1) <= $1
        ORDER BY -age, session_id LIMIT 1
    ) UNION ALL (
        SELECT record FROM {schema}.catalog
        WHERE due IS NOT NULL AND (-age, session_id) > ($4, $5)
        ORDER BY -age, session_id LIMIT 1
    ) LIMIT 1
"""
# Merges a page per phase. Given an index over all phases, the planner may use it for just one.
_PAGE = """
    SELECT record FROM unnest($4::text[]) AS wanted, LATERAL (
        SELECT age, session_id, record FROM {schema}.catalog
        WHERE phase = wanted AND (age, session_id) > ($1, $2)
        ORDER BY age, session_id LIMIT $3
    ) AS page
    ORDER BY age, session_id LIMIT $3
"""
_ADD_RECEIPT = """
    WITH added AS (
        INSERT INTO {schema}.receipts (age, archive_id, receipt) VALUES ($1, $2, $3)
        RETURNING number
    )
    INSERT INTO {schema}.receipt_keys SELECT unnest($4::bytea[]), number FROM added
    ON CONFLICT DO NOTHING
"""
_UNMARK = "UPDATE {schema}.receipts SET marked = false WHERE number ="
_FIND_RECEIPT = """
    SELECT receipt FROM {schema}.receipts
    WHERE number = (SELECT number FROM {schema}.receipt_keys WHERE key = $1)
"""
_RECEIPTS_WITH_KEYS = """
    SELECT number, receipt, keys FROM {schema}.receipts FULL JOIN (
        SELECT number, array_agg(key) AS keys FROM {schema}.receipt_keys GROUP BY number
    ) AS listed USING (number)
    ORDER BY number
"""
_PAGE_OF_RECEIPTS = """
    SELECT receipt FROM {schema}.receipts
    WHERE (age, substr(archive_id, 1, 255)) >= ($1, substr($2::bytea, 1, 255))
        AND (age, archive_id) > ($1, $2)
    ORDER BY age, substr(archive_id, 1, 255), archive_id LIMIT $3
"""


class PostgresCatalog:
    """The catalog. It is written in the journal's transaction, so it is never out of date."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def outdated(self) -> Collection[str]:
        return ()

    def put(self, listing: Listing, new_keys: Iterable[Key]) -> None:
        record = listing.record
        pending = record.phase is Phase.INGRESS_PENDING
        self._database.run(
            _PUT,
            record.id,
            record.phase.value,
            Position.of(record.updated_at, record.id).age,
            instant(record.ingress_next_attempt_at) if pending else None,
            listing.compactable,
            *(it and to_json(it) for it in (record, listing.command_head, listing.stop_head)),
            [key.digest() for key in new_keys],
        )

    def drop(self, session_id: str) -> None:
        self._database.run(_DROP, session_id)

    def get(self, session_id: str) -> Listing | None:
        """Return a session's stored listing, if it has one."""
        for record, command, stop, compactable in self._database.rows(
            "SELECT record, command_head, stop_head, compactable FROM {schema}.catalog"
            " WHERE session_id = $1",
            session_id,
        ):
            heads = (
                command and _decode(SessionCommand, command),
                stop and _decode(StopRequest, stop),
            )
            return Listing(_decode(SessionRecord, record), *heads, compactable)
        return None

    def check(self, control: Control) -> None:
        """Raise `CorruptionError` unless a locked session's listing matches its journal."""
        session_id, table = control.session_id, f"{self._database.schema}.catalog"
        listed = self.get(session_id)
        if listed is None and control.exists:
            raise CorruptionError(f"session {session_id} is not listed", table)
        if listed and not (
            control.exists and _comparable(listed) == _comparable(Listing.of(control))
        ):
            problem = f"session {session_id} is listed otherwise than its journal has it"
            raise CorruptionError(f"{problem}: one of the two has lost a write", table)
        query = "SELECT count(*) FROM {schema}.catalog_keys WHERE key = ANY ($1::bytea[])"
        keys = [*{*map(Key.digest, control.new_keys)}]
        if listed and (lost := len(keys) - self._database.value(query, keys)):
            raise CorruptionError(f"{lost} ID(s) no longer lead to {session_id}", f"{table}_keys")

    def find(self, key: Key) -> str | None:
        query = "SELECT session_id FROM {schema}.catalog_keys WHERE key = $1"
        session_id: str | None = self._database.value(query, key.digest())
        return session_id

    def command_heads(self) -> list[SessionCommand]:
        query = "SELECT command_head FROM {schema}.catalog WHERE command_head IS NOT NULL"
        return _select(self._database, SessionCommand, query)

    def stop_heads(self) -> list[StopRequest]:
        query = "SELECT stop_head FROM {schema}.catalog WHERE stop_head IS NOT NULL"
        return _select(self._database, StopRequest, query)

    def first_due(self, now: int, after: tuple[int, str] | None = None) -> SessionRecord | None:
        start: tuple[int, str] = after or _START
        values = now, *start, *max(start, (now + MAX_CLOCK_SKEW + 1, ""))
        return next(iter(_select(self._database, SessionRecord, _FIRST_DUE, *values)), None)

    def page(
        self, phase: Phase | None, after: Position | None, limit: int | None
    ) -> list[SessionRecord]:
        age, listed_id = after or _START
        # A cursor may be an archive ID with a NUL. Cutting it there keeps its order among sessions.
        start = age, listed_id.partition("\0")[0]
        phases = [it.value for it in ([phase] if phase else Phase)]
        return _select(self._database, SessionRecord, _PAGE, *start, limit, phases)

    def compactable(self) -> list[str]:
        query = "SELECT session_id FROM {schema}.catalog WHERE compactable ORDER BY age LIMIT $1"
        return [session_id for (session_id,) in self._database.rows(query, COMPACTIONS_PER_START)]


class PostgresReceipts:
    """The receipts."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, receipt: CompletionReceipt) -> CompletionReceipt:
        keys, archive_id, encoded = keys_of(receipt), receipt.session_object_id, to_json(receipt)
        require_record_size(len(encoded), "the receipt")
        # The lock lasts until the commit, so the receipts' numbers are in commit order.
        with self._database.atomic(self._database.lock_key("named", "receipts")):
            if listed := self.find(Key("archive", archive_id)):
                return listed
            age, hashes = (
                Position.of(receipt.committed_at, archive_id).age,
                [*map(Key.digest, keys)],
            )
            self._database.run(_ADD_RECEIPT, age, archive_id.encode(), encoded, hashes)
        return receipt

    def find(self, key: Key) -> CompletionReceipt | None:
        found = _select(self._database, CompletionReceipt, _FIND_RECEIPT, key.digest())
        return next(iter(found), None)

    def all(self) -> list[CompletionReceipt]:
        query = "SELECT receipt FROM {schema}.receipts ORDER BY number"
        return _select(self._database, CompletionReceipt, query)

    def page(self, after: Position | None, limit: int | None) -> list[CompletionReceipt]:
        age, listed_id = after or _START
        page = age, listed_id.encode(), limit
        return _select(self._database, CompletionReceipt, _PAGE_OF_RECEIPTS, *page)

    def marked(self) -> list[str]:
        """List the completed sessions whose end the feed may lack."""
        marked = []
        for number, stored in self._database.rows(
            "SELECT number, receipt FROM {schema}.receipts WHERE marked"
        ):
            with suppress(*DAMAGE):
                session_id = _decode(CompletionReceipt, stored).session_id
                if session_id and is_plain_id(session_id):
                    marked.append(session_id)
                else:
                    self._database.run(f"{_UNMARK} $1", number)
        return marked

    def unmark(self, session_id: str) -> None:
        """Note that the feed has a completed session's end."""
        number = "(SELECT number FROM {schema}.receipt_keys WHERE key = $1)"
        self._database.run(f"{_UNMARK} {number}", Key("session", session_id).digest())

    def check(self) -> tuple[list[CompletionReceipt], list[CorruptionError]]:
        """Return the readable receipts, and every mismatch between receipts and their keys."""
        receipts, problems, seen = [], [], set[bytes]()
        for number, stored, listed_keys in self._database.rows(_RECEIPTS_WITH_KEYS):
            try:
                if stored is None:
                    raise CorruptionError("it is missing")
                receipts.append(receipt := _decode(CompletionReceipt, stored))
                keys = {*map(Key.digest, keys_of(receipt))}
                # A key shared by two receipts points to the first.
                if not keys - seen <= {*(listed_keys or ())} <= keys:
                    raise CorruptionError("its IDs differ from those in receipt_keys")
            except CorruptionError as error:
                table = f"{self._database.schema}.receipts"
                problems.append(CorruptionError(f"receipt {number}: {error.problem}", table))
            seen.update(listed_keys or ())
        return receipts, problems


def _comparable(listing: Listing) -> list[object]:
    records = listing.record, listing.command_head, listing.stop_head
    return [it and it.to_dict() for it in records]


def _decode(kind: type[R], stored: bytes) -> R:
    try:
        return kind.model_validate_json(stored)
    except ValidationError as error:
        raise unreadable(f"a stored {kind.__name__}", error) from None


def _select(database: Database, kind: type[R], query: str, *parameters: object) -> list[R]:
    return [_decode(kind, stored) for (stored,) in database.rows(query, *parameters)]
