"""Bounds the memory and the threads that heavy requests take, however many clients there are."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from tempfile import TemporaryFile
from weakref import WeakValueDictionary

from anyio import Lock, Semaphore, to_thread
from fastapi import Request, Response

from kcode_session_history.http._answers import error_response, logger, refusal
from kcode_session_history.http._sending import FileAnswer, HeldAnswer

MAX_UNSENT_BYTES = 32 * 1024 * 1024
"""How much of the large answers may wait in memory for their clients. The rest waits on disk."""

_SMALL_ANSWER_BYTES = 256 * 1024


class Throttle:
    """Builds a few responses at once. The other requests wait without holding a thread.

    Requests on one subject go one at a time, so a crowd on one session leaves turns for the others.
    A turn ends before its response is sent, so a slow client delays nobody.
    """

    def __init__(self, at_once: int) -> None:
        self._turns = Semaphore(at_once)
        self._subjects: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self._unsent = 0

    async def run(
        self, request: Request, subject: str | None, build: Callable[[], Response]
    ) -> Response:
        """Call `build` in a thread when its turn comes, and return its response."""
        lock = nullcontext() if subject is None else self._subjects.setdefault(subject, Lock())
        async with lock, self._turns:
            if request.method == "GET" and await request.is_disconnected():
                return refusal(400, "the client has gone")
            response = await to_thread.run_sync(_catching, build)
            size = len(response.body)
            if size <= _SMALL_ANSWER_BYTES:
                return response
            if self._unsent + size > MAX_UNSENT_BYTES:
                try:
                    return await to_thread.run_sync(_move_to_disk, response)
                except OSError as error:
                    logger.warning("a large answer stays in memory: %s", error)
            self._unsent += size
            return HeldAnswer(response, partial(self._release, size))

    def _release(self, size: int) -> None:
        self._unsent -= size


def _catching(build: Callable[[], Response]) -> Response:
    # An error that crosses threads ends up in a reference cycle, with all that its frames hold.
    try:
        return build()
    except Exception as error:
        return error_response(error)


def _move_to_disk(response: Response) -> Response:
    with ExitStack() as on_error:
        file = on_error.enter_context(TemporaryFile())
        file.write(response.body)
        file.seek(0)
        on_error.pop_all()
    return FileAnswer(file, response.status_code, response.headers)
