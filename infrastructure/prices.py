"""List prices, from the table that ships with `genai-prices`. Nothing is ever fetched."""

import re
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from kcode_session_history.domain.chatend.cost import BilledPass, ProviderCostEstimate
from kcode_session_history.domain.values import MAX_COUNT

# Routers and frameworks name a model as in `openai/gpt-5` or `openai:gpt-5`.
_PREFIXED = re.compile(r"(?P<provider>[\w-]+)[/:](?P<model>.+)")


def list_price(passes: Sequence[BilledPass], now: datetime) -> ProviderCostEstimate | None:
    """Price a call, or return `None` if the table does not know one of its models."""
    import genai_prices  # It takes a tenth of a second, which most programs never need to spend.

    try:
        nanos = round(sum(_dollars(it, now) for it in passes) * 10**9)
    except (LookupError, ValueError):
        return None
    if nanos > MAX_COUNT:
        return None
    return ProviderCostEstimate(nanos, "list-price", f"genai-prices {genai_prices.__version__}")


def _dollars(billed: BilledPass, now: datetime) -> Decimal:
    import genai_prices

    tokens = billed.tokens
    counts = {
        "input_tokens": tokens.input_tokens + tokens.cached_input_tokens,
        "cache_read_tokens": tokens.cached_input_tokens,
        "cache_write_tokens": tokens.cache_write_tokens,
        "cache_write_1h_tokens": billed.long_cache_write_tokens,
        "output_tokens": tokens.output_tokens + tokens.thinking_tokens,
        "output_reasoning_tokens": tokens.thinking_tokens,
        "web_searches": billed.web_searches,
    }
    usage = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
    # The table files a batch's discount under `processing`, and other tiers under their own key.
    tier_key = "processing" if billed.service_tier == "batch" else "service_tier"
    terms = {tier_key: billed.service_tier, "speed": billed.speed}
    prefixed = _PREFIXED.fullmatch(billed.model)

    def price(model: str, provider: str | None = None) -> Decimal:
        return genai_prices.calc_price(
            usage, model, provider_id=provider, genai_request_timestamp=now, price_context=terms
        ).total_price

    try:
        return price(billed.model)
    except LookupError:
        if prefixed is None:
            raise
        return price(prefixed["model"], prefixed["provider"])
