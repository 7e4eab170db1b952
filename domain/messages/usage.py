"""Turns a provider's usage object into a receipt that is anchored to the input as it was sent."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pydantic import BaseModel

from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.cost import (
    Pricing,
    ProviderCostEstimate,
    ProviderTokenUsage,
)
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.identifiers import EventId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.projection import SEPARATOR, item_text
from kcode_session_history.domain.chatend.tokens import byte_length, raw_tokens
from kcode_session_history.domain.chatend.views.rendered_text import RenderedText
from kcode_session_history.domain.checks import coerce, require_count, require_filled, validating
from kcode_session_history.domain.errors import InvalidInputError, NotFoundError
from kcode_session_history.domain.messages.adding import as_json
from kcode_session_history.domain.messages.export import Export
from kcode_session_history.domain.messages.formats.dialects import require_format
from kcode_session_history.domain.messages.gauges import BRACKET
from kcode_session_history.domain.messages.transcript import Transcript

# After these alone, the past is the present without its newest boxes.
_ADDITIONS = (
    kinds.BoxCreated,
    kinds.InferenceSubmitted,
    kinds.Note,
    kinds.PendingAllocated,
    kinds.ToolCompleted,
    kinds.ToolInvoked,
)


@dataclass(frozen=True, slots=True)
class Usage:
    """A usage object, understood. `data` is what its receipt says to the cost summary."""

    input_tokens: int | None
    output_tokens: int
    data: dict[str, Any]


@validating
def read_usage(given: object, model: str | None, pricing: Pricing) -> Usage:
    """Understand and price a usage object, or the response that holds one."""
    response = dict(given) if isinstance(given, BaseModel) else given
    if isinstance(response, Mapping) and "usage" in response:
        model, given = response.get("model") if model is None else model, response["usage"]
    usage = as_json(given, "usage")
    if not isinstance(usage, dict):
        raise InvalidInputError(f"usage must be an object, not {type(usage).__name__}")
    inputs, outputs = _inputs(usage), _count(usage, "completion_tokens", "output_tokens")
    if inputs is None and outputs is None:
        raise InvalidInputError("usage has none of input_tokens, prompt_tokens and output_tokens")
    cached = _count(
        usage,
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cache_read_input_tokens",
        "cache_read_tokens",
    )
    thinking = _count(
        usage,
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "output_tokens_details.thinking_tokens",
    )
    cached, thinking, outputs = cached or 0, thinking or 0, outputs or 0
    tokens = ProviderTokenUsage(
        max(0, (inputs or 0) - cached), cached, thinking, max(0, outputs - thinking)
    )
    data = {
        "usageIsDelta": True,
        "nonCachedInputTokens": tokens.input_tokens,
        "cachedInputTokens": tokens.cached_input_tokens,
        "thinkingTokens": tokens.thinking_tokens,
        "outputTokens": tokens.output_tokens,
        **_priced(tokens, pricing.default_model if model is None else model, pricing),
        "usage": usage,
    }
    return Usage(_last_input(usage, inputs), outputs, data)


def add_receipt(
    draft: Draft,
    usage: Usage,
    now: str,
    format: str | None,
    sent_at: EventId | None,
) -> EventId:
    """Add a receipt with the size that the context had after the event `sent_at`."""
    if sent_at is None:
        sent_at = _before_reply(draft)
    elif require_count(sent_at, "sent_at") >= draft.next_id:
        raise NotFoundError(f"event {sent_at} does not exist")
    ledger = draft.ledger if sent_at <= draft.ledger.length else draft.result()
    later = [event.kind for event in ledger.events[sent_at:]]
    if not all(isinstance(kind, _ADDITIONS) for kind in later):
        ledger, later = ledger.at(sent_at), []
    added = (ledger.boxes[kind.box_id] for kind in later if isinstance(kind, kinds.BoxCreated))
    growth = sum(byte_length(item_text(box) + SEPARATOR) for box in added)
    with ledger.lock:
        size = ledger.view(RenderedText).footer(now, -growth).context_bytes
    return draft.add(
        kinds.ProviderReceipt(
            manifest_hash=f"event-{sent_at}",
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            context_bytes=size,
            raw_context_tokens=raw_tokens(size),
            provider_data=usage.data | _sent(ledger, format, sent_at),
        )
    )


def _sent(ledger: Ledger, format: str | None, sent_at: EventId) -> dict[str, Any]:
    """Weigh the messages that were sent: in the format given, or else in the newest one's."""
    with ledger.lock:
        transcript = ledger.view(Transcript)
        if format is None and (format := transcript.newest_format()) is None:
            return {}
        sent = Export(transcript, require_format(format), until=sent_at).entries()
        size, media = map(sum, zip((BRACKET, 0), *(it.size(format) for it in sent), strict=True))
    return {"sent": {"format": format, "bytes": size, "media": media}}


def _before_reply(draft: Draft) -> EventId:
    """Find the event before the model's boxes that end the log, if no receipt follows them."""
    sent_at = draft.next_id - 1
    for event in chain(reversed(draft.events), reversed(draft.ledger.events)):
        kind = event.kind
        if isinstance(kind, kinds.BoxCreated) and kind.owner.kind == "kennedy":
            sent_at = event.id - 1
        elif isinstance(kind, kinds.BoxCreated | kinds.ProviderReceipt):
            break
    return sent_at


def _count(usage: dict[str, Any], *names: str) -> int | None:
    """Get the first of some counts that is there. A dot leads into an object."""
    for name in names:
        found: Any = usage
        for key in name.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            return require_count(found, f"usage.{name}")
    return None


def _inputs(usage: dict[str, Any]) -> int | None:
    """Count all of the input. Anthropic reports what its cache read and wrote apart."""
    if (total := _count(usage, "prompt_tokens")) is not None:
        return total
    if (total := _count(usage, "input_tokens")) is None:
        return None
    apart = ("cache_read_input_tokens", "cache_creation_input_tokens")
    return total + sum(_count(usage, name) or 0 for name in apart)


def _last_input(usage: dict[str, Any], inputs: int | None) -> int | None:
    """Give the size of the context. A sum over an agent's several requests is not that."""
    match usage:
        case {"request_usage_entries": [*_, dict(last)]}:
            return _inputs(last) or None
        case {"requests": int(requests)} if requests > 1:
            return None
    # No request is empty: a zero comes from a server that does not count.
    return inputs or None


def _priced(tokens: ProviderTokenUsage, model: str | None, pricing: Pricing) -> dict[str, Any]:
    if model is None:
        return {}
    fields: dict[str, Any] = {"providerModel": require_filled(model, "model")}
    if pricing.estimator and (estimate := pricing.estimator(model, tokens)):
        estimate = coerce(ProviderCostEstimate, estimate)
        fields["estimatedCostUsdNanos"] = estimate.usd_nanos
        fields["costAccuracy"] = estimate.accuracy
        fields["pricingVersion"] = estimate.pricing_version
    return fields
