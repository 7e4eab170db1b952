"""Reads a session's files up to any damage, with offsets. The recorders would raise instead."""

from dataclasses import dataclass, field

from kcode_session_history.application.ports.streams import LogHeader
from kcode_session_history.domain.errors import CorruptionError, StorageError
from kcode_session_history.infrastructure.codecs import frames, journal_lines
from kcode_session_history.infrastructure.files.operations import Files, MissingFileError


@dataclass(slots=True)
class SoundPrefix:
    """The records of a log or a journal that come before any `error`."""

    path: str | None = None
    found: bool = True
    header: LogHeader | None = None
    payloads: list[bytes] = field(default_factory=list)
    error: StorageError | None = None
    data: bytes = b""
    """The whole file, in a store that has files."""
    starts: list[int] = field(default_factory=list)
    """The offset of each record."""
    end: int = 0
    """The offset that follows the last whole record, or the seal."""


def read_log(files: Files, path: str, session_id: str) -> SoundPrefix:
    """Read a log up to its first damage."""
    log = _read(files, path)
    if log.found and not log.error:
        try:
            log.header, start = frames.decode_header(log.data, path, session_id)
        except StorageError as error:
            log.error = error
            return log
        scan = frames.scan(log.data, start, 0, path)
        log.payloads, log.starts = scan.payloads, [start, *scan.ends]
        log.end, log.error = scan.end, scan.damage
    return log


def read_journal(files: Files, path: str) -> SoundPrefix:
    """Read a journal up to its first damage."""
    journal = _read(files, path)
    if journal.found and not journal.error:
        scan = journal_lines.scan(journal.data, 0, path)
        journal.payloads, journal.starts = scan.records, [0, *scan.ends]
        journal.end, journal.error = scan.end, scan.damage
    return journal


def reject(records: SoundPrefix, index: int, error: StorageError) -> None:
    """End the prefix at record `index`, which has a valid checksum but cannot be used."""
    records.error = error
    del records.payloads[index:]
    if records.path is not None:
        records.end = offset = records.starts[index]
        if isinstance(error, CorruptionError):
            records.error = CorruptionError(error.problem, records.path, offset)
        if records.header:  # in a log, drop the rest of its batch too
            scan = frames.scan(records.data[:offset], records.starts[0], 0, records.path)
            records.payloads, records.end = scan.payloads, scan.end


def _read(files: Files, path: str) -> SoundPrefix:
    try:
        with files.open(path) as fd:
            return SoundPrefix(path, data=files.read(fd))
    except MissingFileError:
        return SoundPrefix(path, found=False)
    except StorageError as error:
        return SoundPrefix(path, error=error)
