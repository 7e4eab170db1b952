"""Makes the tasks that share a handle wait for it on the event loop, where waiting is free."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from kcode_session_history.application.caller import Scope


class Turns:
    """Lets one task at a time write. If they waited in threads, they could take up all of them."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._batch: Scope | None = None

    def next(self) -> AbstractAsyncContextManager[None]:
        """Wait for a turn. A batch's own task gets one at once, and the handle refuses it."""
        if self._batch and self._batch.is_callers:
            return nullcontext()
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._lock = loop, asyncio.Lock()  # A lock belongs to one loop.
        return self._lock

    @asynccontextmanager
    async def for_batch(self) -> AsyncIterator[None]:
        """Keep the turn for a whole block."""
        async with self.next():
            outer, self._batch = self._batch, Scope()
            try:
                with self._batch:
                    yield
            finally:
                self._batch = outer
