"""Sends a session's events as server-sent events."""

import time

import anyio
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kcode_session_history.application.subscriptions import Subscription
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.checks import adapter
from kcode_session_history.domain.errors import SessionHistoryError
from kcode_session_history.http._answers import HEADERS, error_response
from kcode_session_history.http._sending import send_end, send_head, send_piece

_LONGEST_PAUSE_SECONDS = 0.25
_KEEP_ALIVE_SECONDS = 15


class EventsAnswer(Response):
    """Streams until the session completes or the client goes. It holds no thread as it waits."""

    media_type = "text/event-stream"

    def __init__(
        self, events: Subscription[Event], first: bytes, limiter: anyio.CapacityLimiter
    ) -> None:
        super().__init__(None, headers={**HEADERS, "X-Accel-Buffering": "no"})
        del self.headers["content-length"]
        self._events, self._first, self._limiter = events, first, limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, data, sent_at = Request(scope, receive), self._first or b":\n\n", 0.0
        await send_head(self, send)
        while request.method != "HEAD" and not await request.is_disconnected():
            if data or time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                await send_piece(data or b":\n\n", send)
                sent_at = time.monotonic()
            if self._events.is_stopped:
                break
            # The longer a session has been quiet, the less often it is asked.
            quiet = time.monotonic() - sent_at
            await anyio.sleep(min(self._events.pause + quiet / 50, _LONGEST_PAUSE_SECONDS))
            data = await anyio.to_thread.run_sync(self._next, limiter=self._limiter)
        await send_end(self, send)

    def _next(self) -> bytes:
        try:
            data = next_events(self._events)
        except SessionHistoryError as error:
            self._events.stop()
            return b"event: failure\ndata: %b\n\n" % bytes(error_response(error).body)
        return b"event: complete\ndata: {}\n\n" if self._events.is_stopped else data


def next_events(events: Subscription[Event]) -> bytes:
    """Encode the events that are there now. Compact JSON has no line break to end a field."""
    encode = adapter(Event).dump_json
    return b"".join(b"id: %d\ndata: %b\n\n" % (it.id, encode(it)) for it in events.poll())
