"""Responses that give back what they hold as soon as they are sent or their client is gone."""

from collections.abc import Callable, Mapping
from typing import IO

from anyio import to_thread
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kcode_session_history.application.ports.blobs import CHUNK_BYTES


class FileAnswer(Response):
    """Sends an open file and closes it. The headers must give its length.

    Starlette's `StreamingResponse` leaves its source to the garbage collector if the client goes.
    """

    def __init__(self, file: IO[bytes], status: int, headers: Mapping[str, str]) -> None:
        super().__init__(None, status, headers)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._file:
            await send_head(self, send)
            while request.method != "HEAD":
                if await request.is_disconnected():
                    return
                if not (piece := await to_thread.run_sync(self._file.read, CHUNK_BYTES)):
                    break
                await send_piece(piece, send)
        await send_end(self, send)


class HeldAnswer(Response):
    """Sends a response from memory, and calls `release` once its client has taken it or gone."""

    def __init__(self, response: Response, release: Callable[[], None]) -> None:
        super().__init__(response.body, response.status_code, response.headers)
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send_head(self, send)
            # The server copies what it is given into its buffer, so it gets a piece at a time.
            for start in range(0, len(self.body), CHUNK_BYTES):
                await send_piece(self.body[start : start + CHUNK_BYTES], send)
            await send_end(self, send)  # The server takes this only once its buffer has drained.
        finally:
            self.body = b""
            self._release()


async def send_head(response: Response, send: Send) -> None:
    """Send a response's status and headers."""
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def send_piece(piece: bytes | memoryview, send: Send) -> None:
    """Send a part of a body, with more to come."""
    await send({"type": "http.response.body", "body": piece, "more_body": True})


async def send_end(response: Response, send: Send) -> None:
    """End a body, and run the response's background tasks."""
    await send({"type": "http.response.body", "body": b""})
    if response.background is not None:  # A host's dependencies may have added tasks.
        await response.background()
