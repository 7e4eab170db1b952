"""Bare logs and archives, outside any store. Applications use `SessionHistory` instead."""

import os
from collections.abc import Mapping
from typing import Any

from kcode_session_history.application.backend import Backend
from kcode_session_history.application.gate import WriteGate
from kcode_session_history.application.ports.streams import LogHeader
from kcode_session_history.application.repositories.controls import ControlRepository
from kcode_session_history.application.repositories.log_cache import LogCache
from kcode_session_history.application.session import Session
from kcode_session_history.application.unit_of_work import WorkFactory
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.cost import (
    Pricing,
    ProviderCostEstimator,
    ProviderCostSummary,
    UsageTotals,
)
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.metadata import SessionMetadata
from kcode_session_history.domain.checks import (
    check_storable,
    coerce,
    require_count,
    require_filled,
    require_id,
)
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.times import Clock
from kcode_session_history.infrastructure.codecs import CODECS
from kcode_session_history.infrastructure.files import scratch
from kcode_session_history.infrastructure.files.file_store import FileStore
from kcode_session_history.infrastructure.files.layout import LOG, Layout
from kcode_session_history.wiring import Settings, make_backend, require_path

__all__ = [
    "LogHeader",
    "create_session",
    "legacy_provider_cost_summary_for_archive",
    "open_session",
    "read_header",
    "replay",
]


def create_session(
    path: str | os.PathLike[str], metadata: SessionMetadata, *, clock: Clock | None = None
) -> Session:
    """Make a log at `path`, whose name must be `{session_id}.session-log`, and open it."""
    metadata = _checked(path, metadata)
    require_count(metadata.effective_context_tokens, "effective_context_tokens", 1)
    check_storable(metadata)
    store, _ = _store_at(path, read_only=False)
    backend = make_backend(store, {"clock": clock})
    store.files.make_directory(store.layout.sessions)
    store.logs.create(LogHeader(metadata.session_id, metadata.created_at))
    return _open(backend, metadata)


def open_session(
    path: str | os.PathLike[str],
    metadata: SessionMetadata,
    default_provider_model: str | None = None,
    estimator: ProviderCostEstimator | None = None,
    *,
    read_only: bool = False,
    clock: Clock | None = None,
) -> Session:
    """Open the log at `path`. The metadata's ID and time must match its header."""
    metadata = _checked(path, metadata)
    store, session_id = _store_at(path, read_only=read_only)
    settings = Settings(
        clock=clock, default_provider_model=default_provider_model, estimator=estimator
    )
    session = _open(make_backend(store, settings), metadata)
    if not read_only:
        names = store.files.names(store.layout.sessions)
        scratch.sweep(store.files, store.layout.sessions, names)
        found = store.layout.group(names).get(session_id)
        if found and (found.objects or found.temporary):
            store.remove_strays(session_id, found)
    return session


def read_header(path: str | os.PathLike[str]) -> LogHeader:
    """Return a log's session ID and creation time, which its metadata must match."""
    store, session_id = _store_at(path, read_only=True)
    return store.logs.info(session_id).header


def replay(
    metadata: SessionMetadata,
    log: str | os.PathLike[str] | bytes | Mapping[str, Any],
    default_provider_model: str | None = None,
    estimator: ProviderCostEstimator | None = None,
) -> Chatend:
    """Replay a log, given as a path or as an archive (bytes or parsed JSON), to a detached state.

    Nothing is written, and no object is opened.
    """
    metadata = coerce(SessionMetadata, metadata)
    if isinstance(log, bytes | Mapping):
        header, stored, _ = CODECS.archive.decode(log)
    else:
        store, session_id = _store_at(log, read_only=True)
        stored = store.logs.select_events(session_id)
        header = store.logs.info(session_id).header.to_dict()
    expected = LogHeader(metadata.session_id, metadata.created_at).to_dict()
    if not isinstance(header, Mapping) or any(header.get(key) != expected[key] for key in expected):
        raise InvalidInputError("the metadata's session_id and created_at must match the log's")
    ledger = Ledger(metadata, Pricing(default_provider_model, estimator))
    return Chatend(ledger.apply(map(CODECS.log.to_domain_event, stored)))


def legacy_provider_cost_summary_for_archive(
    archive: bytes | str | Mapping[str, Any],
    default_provider_model: str | None,
    estimator: ProviderCostEstimator,
) -> ProviderCostSummary:
    """Sum an archive's cost, pricing the receipts that have none. The archive is not changed."""
    events = map(CODECS.log.to_domain_event, CODECS.archive.decode(archive).events)
    totals = UsageTotals()
    totals.add(events, Pricing(default_provider_model, estimator))
    return ProviderCostSummary(totals.usd_nanos, totals.unpriced_calls)


def _store_at(path: str | os.PathLike[str], *, read_only: bool) -> tuple[FileStore, str]:
    directory, name = os.path.split(os.path.abspath(require_path(path)))
    if not name.endswith(LOG):
        raise InvalidInputError(f"a log's name must end in {LOG}, and {name!r:.80} does not")
    store = FileStore(Layout(directory, sessions=directory), read_only=read_only)
    return store, require_id(name.removesuffix(LOG), "a log's name")


def _checked(path: str | os.PathLike[str], given: SessionMetadata) -> SessionMetadata:
    metadata = coerce(SessionMetadata, given)
    require_filled(metadata.created_at, "created_at")
    name = require_id(metadata.session_id, "session_id") + LOG
    if os.path.basename(require_path(path)) != name:
        raise InvalidInputError(f"the log of session {metadata.session_id} must be called {name}")
    return metadata


def _open(backend: Backend, metadata: SessionMetadata) -> Session:
    backend.store.logs.reopen(metadata.session_id)
    controls = ControlRepository(backend)
    gate = WriteGate(backend, controls, WorkFactory(backend, controls))
    logs = LogCache(backend, controls, gate, capacity=0)
    return Session(logs.take(metadata), logs.give_back)
