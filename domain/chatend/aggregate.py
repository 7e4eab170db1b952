"""The mutable side of the Chatend: the ledger, and everything that is derived from it."""

from collections.abc import Iterable
from copy import copy
from threading import RLock
from typing import Any

from kcode_session_history.domain.chatend.cost import Pricing, UsageTotals
from kcode_session_history.domain.chatend.events import Event
from kcode_session_history.domain.chatend.ledger import Ledger, evolve
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.chatend.projection import (
    ContextProjection,
    Footer,
    SessionStatus,
    footer,
)
from kcode_session_history.domain.chatend.tokens import raw_tokens
from kcode_session_history.domain.chatend.views.rendered_text import RenderedText
from kcode_session_history.domain.json_values import FrozenList

_INGRESS_KINDS = (SessionKind.HISTORY_INGRESS.name, SessionKind.AUDIO_INGRESS.name)
LIVE_PERCENT = 70
INGRESS_START_PERCENT = 75
INGRESS_PERCENT = 100


class Aggregate:
    """One session's state. `lock` lets other threads read while its owner writes."""

    def __init__(self, metadata: SessionMetadata, pricing: Pricing) -> None:
        self.initial_metadata = metadata
        self.pricing = pricing
        self.ledger = Ledger(metadata)
        self.lock = RLock()
        self.derived: dict[type, Any] = {}
        """Caches that other views keep of this ledger, by their class. Use them under `lock`."""
        self._projector = RenderedText(self.ledger)
        self._usage = UsageTotals()

    def apply(self, events: Iterable[Event]) -> "Aggregate":
        """Take in events that are already stored."""
        with self.lock:
            evolve(self.ledger, events)
        return self

    def limit(self, percent: int) -> int:
        """Give a share of the context size, rounded down."""
        return self.ledger.metadata.effective_context_tokens * percent // 100

    def active_limit(self) -> int:
        """Give the limit that applies to this kind of session."""
        kind = self.ledger.metadata.kind
        ingress = kind.name in _INGRESS_KINDS and not kind.is_other
        return self.limit(INGRESS_PERCENT if ingress else LIVE_PERCENT)

    def render(self, now: str) -> str:
        """Give the model input."""
        with self.lock:
            return self._projector.render(self.footer(now).text)

    def status(self, now: str) -> SessionStatus:
        """Give the sizes and the usage, without building the text."""
        with self.lock:
            current, body, usage = self.footer(now), self._projector, self._count_usage()
            limit = self.active_limit()
            hydrated = footer(self.ledger, body.size + body.hidden_size, "", now, limit)
            return SessionStatus(
                current_context_tokens=current.estimated_tokens,
                fully_hydrated_context_tokens=hydrated.estimated_tokens,
                context_limit_tokens=limit,
                current_context_bytes=current.context_bytes,
                cached_input_tokens=usage.cached_input_tokens,
                non_cached_input_tokens=usage.non_cached_input_tokens,
                thinking_tokens=usage.thinking_tokens,
                output_tokens=usage.output_tokens,
                estimated_cost_usd_nanos=usage.usd_nanos,
                unpriced_provider_calls=usage.unpriced_calls,
            )

    def projection(self, now: str) -> ContextProjection:
        """Give the model input in parts."""
        with self.lock:
            current = self.footer(now)
            return ContextProjection(
                items=FrozenList(self._projector.items()),
                stale_boxes=FrozenList(sorted(self.ledger.stale)),
                footer=current.text,
                estimated_tokens=current.estimated_tokens,
                raw_estimated_tokens=raw_tokens(current.context_bytes),
                context_bytes=current.context_bytes,
                status=self.status(now),
            )

    def footer(self, now: str, growth: int = 0) -> Footer:
        """Give the footer and the estimate, as they would be with `growth` more bytes of body."""
        with self.lock:
            body = self._projector
            body.catch_up()
            size = body.size + growth
            return footer(self.ledger, size, body.stale_text, now, self.active_limit())

    def branch(self, events: list[Event]) -> "Aggregate":
        """Give the state that more events would lead to. Hold `lock` for as long as it is used."""
        self._projector.catch_up()
        twin = copy(self)
        twin.ledger = self.ledger.branch(events)
        twin.derived = {}
        twin._projector = self._projector.branch(twin.ledger)
        twin._usage = copy(self._count_usage())
        return twin

    def _count_usage(self) -> UsageTotals:
        self._usage.add(self.ledger.receipts[self._usage.calls :], self.pricing)
        return self._usage
