"""Runs an application on uvicorn, from a socket that is bound first."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Thread
from typing import Self, cast

import uvicorn
from starlette.types import ASGIApp

from kcode_session_history.domain.defaults import DEFAULT_IDLE_SECONDS
from kcode_session_history.domain.errors import ConflictError, InvalidInputError
from kcode_session_history.http._bodies import require_idle_seconds
from kcode_session_history.http._guard import is_loopback
from kcode_session_history.http._timeouts import WatchedConnection, reporting_requests

_GRACE_SECONDS = 5


class Listener:
    """A listening socket. With port 0 the system picks a port, which `url` shows.

    A client has `idle_seconds` to send a request's headers, and may stop reading for as long.
    """

    def __init__(
        self,
        host: str,
        port: int,
        *,
        loopback_only: bool = True,
        idle_seconds: float = DEFAULT_IDLE_SECONDS,
    ) -> None:
        self._idle_seconds = require_idle_seconds(idle_seconds)
        try:
            family, kind, protocol, _, address = min(
                socket.getaddrinfo(host, port, type=socket.SOCK_STREAM),
                key=lambda found: found[0] != socket.AF_INET,
            )
        except (OSError, UnicodeError):
            raise InvalidInputError(f"the host {host!r:.80} has no address") from None
        if loopback_only and not is_loopback(str(address[0])):
            raise InvalidInputError(f"{host} is not a loopback address, so it needs a bearer token")
        # Without an explicit protocol, asyncio leaves Nagle's algorithm on: 40 ms per response.
        self._socket = socket.socket(family, kind, protocol)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
            self._socket.listen()
        except OSError as error:
            self._socket.close()
            raise ConflictError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        self.host = f"[{host}]" if ":" in host else host
        self.url = f"http://{self.host}:{self._socket.getsockname()[1]}"

    def run(self, app: ASGIApp) -> None:
        """Serve until the process is interrupted."""
        _server(app, self._idle_seconds).run([self._socket])

    @contextmanager
    def running(self, app: ASGIApp) -> Iterator[None]:
        """Serve from a background thread for the duration of a `with` block."""
        server = _server(app, self._idle_seconds)
        thread = Thread(target=server.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()


def _server(app: ASGIApp, idle_seconds: float) -> uvicorn.Server:
    protocol = partial(WatchedConnection, idle_seconds=idle_seconds)
    config = uvicorn.Config(
        reporting_requests(app),
        http=cast(type[WatchedConnection], protocol),
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(config)
