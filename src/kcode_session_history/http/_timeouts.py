"""Closes connections on which the client keeps the server waiting.

uvicorn times only the silence after a response. It waits for ever for a request's headers, for the
rest of a body that was already refused, and for a client to read. A body that the application is
still reading is the application's to time.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any
from weakref import ref

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

_CONNECTION = "kcode_session_history.connection"
_CHECKS_PER_TIMEOUT = 10
_KERNEL_UNSENT_BYTES = 128 * 1024


class WatchedConnection(H11Protocol):
    """An HTTP connection that is dropped after `idle_seconds` without progress.

    Progress is a request that the application is working on, or a response that is being read.
    Incoming bytes alone do not count, or a client could send headers for ever.
    """

    def __init__(self, *, idle_seconds: float, app_state: dict[str, Any], **options: Any) -> None:
        # uvicorn copies this state into each request's scope, where `reporting_requests` finds it.
        # A strong reference would make a cycle, and keep a closed connection's buffers alive.
        super().__init__(app_state={**app_state, _CONNECTION: ref(self)}, **options)
        self.open_requests = 0
        self.idle_checks = 0
        self._check_interval = idle_seconds / _CHECKS_PER_TIMEOUT

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel would otherwise queue megabytes, and hide a slow reader's progress behind them.
        with suppress(AttributeError, OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES
            )
        self._check_later(transport, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self.idle_checks = 0
        super().resume_writing()

    def _check_later(self, transport: asyncio.Transport, unsent: int) -> None:
        loop = asyncio.get_running_loop()
        self._next_check = loop.call_later(self._check_interval, self._check, transport, unsent)

    def _check(self, transport: asyncio.Transport, unsent_before: int) -> None:
        unsent = transport.get_write_buffer_size()
        progressing = unsent != unsent_before if unsent else self.open_requests > 0
        self.idle_checks = 0 if progressing else self.idle_checks + 1
        if self.idle_checks > _CHECKS_PER_TIMEOUT:
            transport.abort()  # `close` would wait for the client to read what is buffered.
        else:
            self._check_later(transport, unsent)


def reporting_requests(app: ASGIApp) -> ASGIApp:
    """Wrap an application so that each connection knows when its requests are being handled."""

    async def report(scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"].pop(_CONNECTION)() if scope["type"] == "http" else None
        if connection is None:
            return await app(scope, receive, send)
        connection.open_requests += 1
        try:
            return await app(scope, receive, send)
        finally:
            connection.open_requests -= 1
            connection.idle_checks = 0

    return report
