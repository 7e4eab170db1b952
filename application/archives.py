"""The archive document: a log and its final state, as one JSON object."""

from collections.abc import Iterator, Mapping
from typing import Any

from eventsourcing.persistence import StoredEvent
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from kcode_session_history.application.open_log import OpenLog
from kcode_session_history.application.ports import LOG_FORMAT_VERSION
from kcode_session_history.application.streams import LogCodec
from kcode_session_history.domain.chatend.boxes import BoxState
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.metadata import SessionMetadata
from kcode_session_history.domain.chatend.projection import ContextProjection
from kcode_session_history.domain.chatend.state import Chatend
from kcode_session_history.domain.checks import adapter, describe
from kcode_session_history.domain.errors import (
    CorruptionError,
    InvalidInputError,
    UnsupportedFormatError,
)


def archive_chunks(log: OpenLog, *, with_state: bool = True) -> Iterator[bytes]:
    """Write the archive of a log. No clock is read, so a retry gives the same bytes."""
    # Read again, so that the archive is proof that the stored log is whole.
    stored = log.backend.store.logs.select_events(log.id, lte=log.length)
    if len(stored) != log.length:
        log.info()
        raise CorruptionError(f"the log of {log.id} has lost events since it was opened")
    yield b'{"header":%b,"events":[' % to_json(log.header.to_dict())
    yield b",".join(event.state for event in stored)
    yield b"]"
    if with_state:
        state = Chatend(log.aggregate)
        context = state.projection()
        yield b',"metadata":' + to_json(state.metadata)
        yield b',"boxes":' + adapter(dict[int, BoxState]).dump_json(dict(state.boxes))
        yield b',"context":' + adapter(ContextProjection).dump_json(context)
        yield b',"chatendText":' + to_json(context.render())
    yield b"}"


def parse_archive(archive: bytes | str | Mapping[str, Any]) -> Mapping[str, Any]:
    """Read an archive's outline."""
    if not isinstance(archive, bytes | str | Mapping):
        raise InvalidInputError(f"an archive is JSON or a mapping, not {type(archive).__name__}")
    try:
        data = archive.encode() if isinstance(archive, str) else archive
        parsed = from_json(data) if isinstance(data, bytes) else data
    except ValueError as error:
        raise CorruptionError(f"the archive is not JSON: {error}") from None
    if not isinstance(parsed, Mapping) or not isinstance(parsed.get("events"), list):
        raise CorruptionError("the archive has no list of events")
    header = parsed.get("header")
    version = header.get("formatVersion") if isinstance(header, Mapping) else None
    if not isinstance(version, str | None):
        raise CorruptionError("the archive's format version is not text")
    if version not in (None, LOG_FORMAT_VERSION):
        raise UnsupportedFormatError(f"the archive has the log format {version!r:.80}")
    return parsed


def archived_events(archive: Mapping[str, Any], codec: LogCodec) -> Iterator[Event]:
    """Decode an archive's events."""
    for position, event in enumerate(archive["events"], 1):
        try:
            state = to_json(event)
        except ValueError:
            raise CorruptionError(f"event {position} of the archive is not JSON") from None
        yield codec.to_domain_event(StoredEvent("archive", position, "", state))


def archived_metadata(archive: Mapping[str, Any]) -> SessionMetadata | None:
    """Get an archive's metadata. Old archives have none."""
    if archive.get("metadata") is None:
        return None
    try:
        metadata: SessionMetadata = adapter(SessionMetadata).validate_json(
            to_json(archive["metadata"]), extra="ignore"
        )
    except ValidationError as error:
        raise CorruptionError(f"the archive's metadata is bad: {describe(error)}") from None
    return metadata
