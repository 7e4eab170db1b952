"""Runs blocking calls in worker threads, and never abandons one."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from inspect import isawaitable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


_MAX_THREADS = 64


class _Job(asyncio.Future[None], Generic[T]):
    """A call. A task that is cancelled while it awaits one hears of that only when it is done."""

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
        with suppress(RuntimeError):  # The loop was closed.
            self.get_loop().call_soon_threadsafe(self.set_result, None)


class Threads:
    """A thread pool of our own. The loop's default one is small, and the application needs it."""

    def __init__(self) -> None:
        self._start()
        os.register_at_fork(after_in_child=self._start)  # A child has none of the threads.

    async def __call__(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call. However often the task is cancelled, it waits for the call to end."""
        job = _Job(lambda: call(*args, **kwargs))
        self._executor.submit(job.run)
        try:
            await job
        except asyncio.CancelledError as cancelled:
            raise cancelled from job.error
        if job.error is not None:
            raise job.error
        return job.value

    def _start(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "session-history")


in_thread = Threads()
in_waiting_thread = Threads()
"""For calls that wait on a summarizer or on a running command, and must not hold up the rest."""
in_batch_thread = Threads()
"""For a batch's summarizers. Each thread of `in_waiting_thread` may be waiting for that batch."""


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
