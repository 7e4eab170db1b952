"""Moves object data in chunks, so that memory use does not depend on its size."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from kcode_session_history.application.ports.blobs import CHUNK_BYTES, ObjectInfo
from kcode_session_history.domain.errors import InvalidInputError, SessionHistoryError, StorageError

ObjectData: TypeAlias = bytes | bytearray | memoryview | BinaryIO


@dataclass(frozen=True, slots=True)
class StoredObject:
    """An object's verified bytes, with its media type and file name."""

    data: bytes
    media_type: str
    file_name: str


class ObjectSource(NamedTuple):
    """A stored object that has not been read yet. Each call to `read` starts a new stream."""

    read: Callable[[], Iterator[bytes]]
    info: ObjectInfo


def check_room(size: int, room: int) -> None:
    """Refuse an object that would take its session past the limit."""
    if size > room:
        raise InvalidInputError(f"the object is too large: this session has room for {room} bytes")


def chunks_of(data: ObjectData, room: int) -> Iterator[bytes]:
    """Split a caller's data into chunks. If its size is known, check the limit before reading."""
    if isinstance(data, bytes | bytearray | memoryview):
        with _translating_errors():
            view = memoryview(data)
            view = view.cast("B") if view.nbytes else memoryview(b"")
        check_room(len(view), room)
        starts = range(0, len(view), CHUNK_BYTES)
        return (view[start : start + CHUNK_BYTES].tobytes() for start in starts)
    if not hasattr(data, "read") or isinstance(data, io.TextIOBase):
        raise InvalidInputError(f"data must be bytes or a binary file, not {type(data).__name__}")
    check_room(_known_size(data), room)
    return _read_chunks(data, room)


def _known_size(source: BinaryIO) -> int:
    """Return the bytes left in a real file, or 0 for a stream such as gzip that cannot tell."""
    with _translating_errors():
        if isinstance(getattr(source, "raw", source), io.FileIO) and source.seekable():
            return os.fstat(source.fileno()).st_size - source.tell()
    return 0


def _read_chunks(source: BinaryIO, room: int) -> Iterator[bytes]:
    size = 0
    while True:
        with _translating_errors():
            chunk = source.read(CHUNK_BYTES)
        if not isinstance(chunk, bytes | bytearray):
            raise InvalidInputError("data must be a blocking file, open in binary mode")
        if not chunk:
            return
        size += len(chunk)
        check_room(size, room)
        yield bytes(chunk)


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except SessionHistoryError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"data cannot be read: {error}") from error
    except TimeoutError:  # A signal handler raises this more often than a file does.
        raise
    except OSError as error:
        raise StorageError(f"data cannot be read: {error}") from error


def drain(chunks: Iterable[bytes]) -> None:
    """Read a stream to its end, so that its hash is checked."""
    deque(chunks, maxlen=0)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._chunks = iter(())  # dropping a generator closes it, and with it its file
        super().close()


class ObjectStream(io.BufferedReader):
    """A binary file of stored data, verified in full before the first byte is returned."""

    def __init__(self, read: Callable[[], Iterator[bytes]], info: ObjectInfo | None = None) -> None:
        self.size = sum(map(len, read()))
        self.media_type = info.media_type if info else "application/octet-stream"
        self.file_name = info.file_name if info else ""
        super().__init__(_Chunks(read()))
        self.peek()  # open the data now, before a completion can delete it

    def chunks(self) -> Iterator[bytes]:
        """Yield the remaining data a megabyte at a time, then close the stream."""
        with self:
            yield from iter(lambda: self.read(CHUNK_BYTES), b"")
