"""Runs an application on uvicorn, from a socket that is bound first."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from kcode_session_history.domain.errors import ConflictError, InvalidInputError
from kcode_session_history.http._guard import is_loopback

_GRACE_SECONDS = 5


class Listener:
    """A listening socket. With port 0 the system picks one, and `url` tells which."""

    def __init__(self, host: str, port: int, *, loopback_only: bool = True) -> None:
        try:
            family, kind, protocol, _, address = min(
                socket.getaddrinfo(host, port, type=socket.SOCK_STREAM),
                key=lambda found: found[0] != socket.AF_INET,
            )
        except (OSError, UnicodeError):
            raise InvalidInputError(f"the host {host!r:.80} has no address") from None
        if loopback_only and not is_loopback(str(address[0])):
            raise InvalidInputError(f"{host} is not a loopback address, so it needs a bearer token")
        # Unless the protocol is named, asyncio leaves Nagle's delay on: 40 ms an answer.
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
        _server(app).run([self._socket])

    @contextmanager
    def running(self, app: ASGIApp) -> Iterator[None]:
        """Serve from another thread for as long as a block lasts."""
        server = _server(app)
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


def _server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=_GRACE_SECONDS
    )
    return uvicorn.Server(config)
