"""`AsyncSubscription`."""

import asyncio
from collections import deque
from typing import Self, TypeVar

from kcode_session_history.aio._bridge import Wrapper
from kcode_session_history.aio._threads import in_thread
from kcode_session_history.application.subscriptions import Subscription

T = TypeVar("T")


class AsyncSubscription(Wrapper[Subscription[T]]):
    """A `Subscription` for `async for`. It holds no thread while it waits."""

    def __init__(self, sync: Subscription[T]) -> None:
        super().__init__(sync)
        self._ready: deque[T] = deque()

    def stop(self) -> None:
        """End the iteration before its next item."""
        self.sync.stop()

    async def poll(self) -> list[T]:
        """Return the next items that are there now, without waiting."""
        if not self._ready:
            await self._fetch()
        return (
            [] if self.sync.is_stopped else [self._ready.popleft() for _ in range(len(self._ready))]
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self.sync.is_stopped:
            if self._ready:
                return self._ready.popleft()
            await asyncio.sleep(self.sync.pause)
            await self._fetch()
        raise StopAsyncIteration

    async def _fetch(self) -> None:
        # The thread keeps the items, so a task that is cancelled here loses none.
        await in_thread(lambda: self._ready.extend(self.sync.poll()))
