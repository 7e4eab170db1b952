"""Runs blocking calls in worker threads, and never abandons one."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from inspect import isawaitable
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


_MAX_THREADS = 64


class _Job(asyncio.Future[None], Generic[T]):
    """A call. A task that is cancelled while it awaits one is told so only when it is done."""

    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__()
        self._call, self._context = call, copy_context()
        self.value: T
        self.error: BaseException | None = None

    def cancel(self, msg: object = None) -> bool:
        return False

    def run(self) -> None:
        try:
            self.value = self._context.run(self._call)
        except BaseException as error:
            self.error = error


class Threads:
    """Threads that start on demand.

    The loop's own are few, and the application needs them. A `ThreadPoolExecutor` would make a
    round trip two thirds dearer, and that is most of what a short read costs.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child has none of the threads

    async def __call__(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call. However often the task is cancelled, it waits for the call's end."""
        job = _Job(lambda: call(*args, **kwargs))
        with self._lock:
            if self._started <= self._unfinished and self._started < _MAX_THREADS:
                Thread(target=self._work, name="session-history", daemon=True).start()
                self._started += 1
            self._unfinished += 1
        self._jobs.put(job)
        try:
            await job
        except asyncio.CancelledError as cancelled:
            raise cancelled from job.error
        if job.error is not None:
            raise job.error
        return job.value

    def _reset(self) -> None:
        self._jobs: SimpleQueue[_Job[Any]] = SimpleQueue()
        self._lock = Lock()
        self._started = self._unfinished = 0

    def _work(self) -> None:
        while True:
            self._do(self._jobs.get())

    def _do(self, job: _Job[Any]) -> None:
        job.run()
        with self._lock:
            self._unfinished -= 1
        with suppress(RuntimeError):  # the loop was closed
            job.get_loop().call_soon_threadsafe(job.set_result, None)


in_thread = Threads()
in_waiting_thread = Threads()
"""For calls that wait on a summarizer or on the writer lane, which must not hold up the rest."""


@asynccontextmanager
async def entered(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave a blocking context manager. Once entered it is left, even if cancelled."""
    stack = ExitStack()
    try:
        yield await in_thread(stack.enter_context, manager)
    except BaseException as error:
        if not await in_thread(stack.__exit__, type(error), error, error.__traceback__):
            raise
    else:
        await in_thread(stack.close)


def blocking(function: Callable[P, T | Awaitable[T]]) -> Callable[P, T]:
    """Let a worker thread call a function that may be async. It is awaited on the running loop."""
    loop = asyncio.get_running_loop()

    async def wait_for(awaitable: Awaitable[T]) -> T:
        return await awaitable

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        if isawaitable(result):
            return asyncio.run_coroutine_threadsafe(wait_for(result), loop).result()
        return result

    return call
