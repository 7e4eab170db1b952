"""Stream a multipart body into a file for the store to read."""

from collections.abc import AsyncIterator, Callable
from tempfile import TemporaryFile
from typing import IO, BinaryIO, TypeVar, cast

from anyio import CapacityLimiter, from_thread, to_thread
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from kcode_session_history.application.ports.blobs import CHUNK_BYTES
from kcode_session_history.http._answers import RequestRefusedError
from kcode_session_history.http._bodies import body_chunks, content_options, documented

T = TypeVar("T")

MAX_FORM_BYTES = 1024 * 1024
"""The most that a body may hold besides its file."""

UPLOAD_BODY = documented(
    {
        "type": "object",
        "properties": {"file": {"type": "string", "format": "binary"}},
        "required": ["file"],
    },
    "multipart/form-data",
)

_STREAMED_AT_ONCE = 8
_SPOOLED_CHUNK_BYTES = 256 * 1024
_ONE_FILE = "the body must have exactly one file, in a part called 'file'"


class Upload:
    """The `file` part of a request.

    `read` reports the end of the file only once the whole body has been validated, and raises
    otherwise. The store keeps nothing of a file that it could not read to the end.
    """

    def __init__(self, request: Request, limit: int, idle_seconds: float) -> None:
        self.file_name: str | None = None
        self.media_type = "application/octet-stream"
        self.size = 0
        self._limit = limit
        self._boundary = content_options(request, "multipart/form-data").get(b"boundary", b"")
        self._steps = self._parse(body_chunks(request, limit + MAX_FORM_BYTES, idle_seconds))
        self._buffer = bytearray()
        self._header = bytearray(), bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._found = self._in_file = self._ended = self._validated = False

    @property
    def has_arrived(self) -> bool:
        """Whether the whole body is here, so that `read` will not wait for the client."""
        return self._validated

    async def begin(self) -> None:
        """Read the file's name, its type and its first chunk, which is often all of it."""
        await self._fill(CHUNK_BYTES)

    def read(self, size: int = CHUNK_BYTES) -> bytes:
        """Return the next bytes. Call it from one of anyio's worker threads."""
        if not self._validated:
            from_thread.run(self._fill, size)
        chunk = bytes(self._buffer[:size])
        del self._buffer[:size]
        return chunk

    async def copy_to(self, file: IO[bytes]) -> None:
        """Write the rest to a file, without holding a thread while the client sends it."""
        while self._buffer:
            await to_thread.run_sync(file.write, self._buffer)
            self._buffer.clear()
            await self._fill(_SPOOLED_CHUNK_BYTES)

    def discard(self) -> None:
        """Free what is buffered. The parser's callbacks keep this object in a reference cycle."""
        self._buffer = bytearray()

    async def _fill(self, size: int) -> None:
        while len(self._buffer) < size and not self._validated:
            self._validated = await anext(self._steps)

    async def _parse(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bool]:
        """Parse one chunk per step, and yield whether the body is complete and valid."""
        if not self._boundary:
            raise RequestRefusedError(400, "the Content-Type has no boundary")
        name, value = self._header
        received = 0
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._on_data,
                    "on_end": self._end,
                },
            )
            async for chunk in chunks:
                parser.write(chunk)
                received += len(chunk)
                if received - self.size > MAX_FORM_BYTES:
                    raise RequestRefusedError(413, "the body has over 1 MiB besides its file")
                yield False
        except FormParserError as error:
            raise RequestRefusedError(400, f"the multipart body is malformed: {error}") from None
        except UnicodeDecodeError:
            raise RequestRefusedError(400, "the file's name and type must be UTF-8") from None
        if not self._ended:
            raise RequestRefusedError(400, "the multipart body has no closing boundary")
        if not self._found:
            raise RequestRefusedError(400, _ONE_FILE)
        yield True

    def _end_header(self) -> None:
        name, value = self._header
        self._headers[bytes(name).lower()] = bytes(value)
        name.clear()
        value.clear()

    def _begin_part(self) -> None:
        headers, self._headers = self._headers, {}
        _, options = parse_options_header(headers.get(b"content-disposition"))
        self._in_file = options.get(b"name") == b"file"
        # Plain form fields are skipped, but an extra file is an error, not silently dropped.
        is_file = self._in_file or b"filename" in options
        if is_file and (self._found or not self._in_file):
            raise RequestRefusedError(400, _ONE_FILE)
        if self._in_file:
            self._found = True
            name = options.get(b"filename", b"").decode()
            self.file_name = name if name.strip() else None
            self.media_type = headers.get(b"content-type", b"").decode().strip() or self.media_type

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            self.size += end - start
            if self.size > self._limit:
                raise RequestRefusedError(413, f"the file is over the limit of {self._limit} bytes")
            self._buffer += memoryview(data)[start:end]

    def _end(self) -> None:
        self._ended = True


class UploadThreads:
    """Passes uploads to the store, so that slow clients keep nobody else waiting.

    An upload that streams into the store holds a thread for as long as its client takes. Only a few
    may do that. The others go into temporary files, and take a thread once they are whole.
    """

    def __init__(self) -> None:
        self._streaming = 0
        self._threads = CapacityLimiter(2 * _STREAMED_AT_ONCE)

    async def run(self, upload: Upload, store: Callable[[BinaryIO], T]) -> T:
        """Call `store` in a thread, with a file that has the data of an upload that has begun."""
        if upload.has_arrived:
            return await self._call(store, upload)
        if self._streaming < _STREAMED_AT_ONCE:
            self._streaming += 1
            try:
                return await self._call(store, upload)
            finally:
                self._streaming -= 1
        with TemporaryFile() as file:
            await upload.copy_to(file)
            file.seek(0)
            return await self._call(store, file)

    async def _call(self, store: Callable[[BinaryIO], T], file: Upload | IO[bytes]) -> T:
        return await to_thread.run_sync(store, cast(BinaryIO, file), limiter=self._threads)
