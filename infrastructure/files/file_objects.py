"""`.pending-object` files: a header with the data's length and hash, two names, and the data."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256

from kcode_session_history.application.ports.blobs import ObjectInfo, StagedObject
from kcode_session_history.application.ports.streams import LOG_FORMAT_VERSION
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.checks import MAX_RECORD_BYTES
from kcode_session_history.domain.errors import CorruptionError, UnsupportedFormatError
from kcode_session_history.infrastructure.checksums import verified
from kcode_session_history.infrastructure.files.layout import Layout
from kcode_session_history.infrastructure.files.operations import Files, MissingFileError
from kcode_session_history.infrastructure.files.scratch import Scratch

MAGIC = b"KSPENDING01\n"
_PREFIX = struct.Struct("<12sHIIQ32s")


def encode_header(file_name: str, media_type: str, size: int, digest: bytes) -> bytes:
    """Encode the header that precedes an object's data."""
    texts = [text.encode() for text in (LOG_FORMAT_VERSION, file_name, media_type)]
    return _PREFIX.pack(MAGIC, *map(len, texts), size, digest) + b"".join(texts)


def decode_header(
    read: Callable[[int, int], bytes], file_size: int, path: str
) -> tuple[ObjectInfo, bytes]:
    """Return an object's description and hash. `read` takes an offset and a size."""
    prefix = read(0, _PREFIX.size)
    if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
        raise CorruptionError("not a pending object: its header is wrong", path, 0)
    _, version_length, name_length, type_length, size, digest = _PREFIX.unpack(prefix)
    text_length = version_length + name_length + type_length
    offset = _PREFIX.size + text_length
    if offset + size != file_size or text_length > 5 * MAX_RECORD_BYTES:
        raise CorruptionError("the object's length is wrong", path, len(MAGIC))
    texts, name_end = read(_PREFIX.size, text_length), version_length + name_length
    try:
        version = texts[:version_length].decode()
        name, media_type = texts[version_length:name_end].decode(), texts[name_end:].decode()
    except UnicodeDecodeError:
        raise CorruptionError("the object's names are not UTF-8", path, _PREFIX.size) from None
    if version != LOG_FORMAT_VERSION:
        raise UnsupportedFormatError(f"{path}: unknown object format version {version!r:.80}")
    return ObjectInfo(name, media_type, size, offset), digest


class _StagedFile:
    """A synced scratch file that is already in the `.pending-object` format."""

    def __init__(
        self, objects: "FileObjects", session_id: str, file_name: str, media_type: str
    ) -> None:
        self.size = 0
        self._objects = objects
        self._session_id = session_id
        self._names = file_name, media_type
        self.scratch = Scratch(objects.files, objects.layout.sessions)

    def fill(self, chunks: Iterable[bytes]) -> None:
        scratch, hasher = self.scratch, sha256()
        scratch.size = start = len(encode_header(*self._names, 0, b""))
        for chunk in chunks:
            hasher.update(chunk)
            scratch.write([chunk])
        self.size = scratch.size - start
        scratch.overwrite(encode_header(*self._names, self.size, hasher.digest()), 0)
        scratch.sync()

    def place(self, event_id: EventId, file_name: str) -> None:
        objects, (staged_name, media_type) = self._objects, self._names
        if file_name == staged_name:
            self.scratch.publish(objects.layout.object(self._session_id, event_id))
            return
        # Rare: an unnamed object is named after its position, and an upload took that position.
        data = objects.read_file(self.scratch.path)
        with objects.stage(self._session_id, data, file_name, media_type) as renamed:
            renamed.place(event_id, file_name)


class FileObjects:
    """The staged objects of a directory."""

    def __init__(self, files: Files, layout: Layout) -> None:
        self.files = files
        self.layout = layout

    @contextmanager
    def stage(
        self, session_id: str, chunks: Iterable[bytes], file_name: str, media_type: str
    ) -> Iterator[StagedObject]:
        staged = _StagedFile(self, session_id, file_name, media_type)
        with staged.scratch:
            staged.fill(chunks)
            yield staged

    def describe(self, session_id: str, event_id: EventId) -> ObjectInfo:
        with self._open(self.layout.object(session_id, event_id)) as (_, info, _digest):
            return info

    def read(self, session_id: str, event_id: EventId) -> Iterator[bytes]:
        return self.read_file(self.layout.object(session_id, event_id))

    def read_file(self, path: str) -> Iterator[bytes]:
        """Stream the data of the object at a path."""
        with self._open(path) as (fd, info, digest):
            damage = CorruptionError("the object's checksum is wrong", path, info.offset)
            yield from verified(self.files.chunks(fd, info.offset), digest, damage)

    @contextmanager
    def _open(self, path: str) -> Iterator[tuple[int, ObjectInfo, bytes]]:
        try:
            with self.files.open(path) as fd:
                read = partial(self.files.read, fd)
                yield fd, *decode_header(read, self.files.disk.size(fd), path)
        except MissingFileError:
            raise CorruptionError("the object is missing", path) from None
