"""Runs blocking calls in worker threads, and never abandons one."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from contextvars import copy_context
from inspect import isawaitable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Uncancellable(asyncio.Future[None]):
    """A task that is cancelled while it awaits this is told so only when this is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


class Threads:
    """Threads that start on demand. The loop's own are few, and the application needs them."""

    def __init__(self) -> None:
        self._start()
        os.register_at_fork(after_in_child=self._start)  # a child has none of the threads

    async def __call__(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call. However often the task is cancelled, it waits for the call's end."""
        loop, context = asyncio.get_running_loop(), copy_context()
        done = _Uncancellable(loop=loop)
        work = self._pool.submit(lambda: context.run(call, *args, **kwargs))
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
        try:
            await done
        except asyncio.CancelledError as cancelled:
            raise cancelled from work.exception()
        return work.result()

    def _start(self) -> None:
        self._pool = ThreadPoolExecutor(64, thread_name_prefix="session-history")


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
