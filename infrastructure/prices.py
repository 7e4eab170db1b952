"""List prices, from the table that ships with `genai-prices`. Nothing is ever fetched."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from kcode_session_history.domain.chatend.cost import BilledPass, ProviderCostEstimate
from kcode_session_history.domain.values import MAX_COUNT


def list_price(passes: Sequence[BilledPass], now: datetime) -> ProviderCostEstimate | None:
    """Price a call, or return `None` if the table does not know one of its models."""
    import genai_prices  # It takes a tenth of a second, which most programs never need to spend.

    usd = Decimal(0)
    for model, tokens, long_writes, searches in passes:
        counts = {
            "input_tokens": tokens.input_tokens + tokens.cached_input_tokens,
            "cache_read_tokens": tokens.cached_input_tokens,
            "cache_write_tokens": tokens.cache_write_tokens,
            "cache_write_1h_tokens": long_writes,
            "output_tokens": tokens.output_tokens + tokens.thinking_tokens,
            "output_reasoning_tokens": tokens.thinking_tokens,
            "web_searches": searches,
        }
        usage = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
        try:
            usd += genai_prices.calc_price(usage, model, genai_request_timestamp=now).total_price
        except (LookupError, ValueError):
            return None
    nanos = round(usd * 10**9)
    if nanos > MAX_COUNT:
        return None
    return ProviderCostEstimate(nanos, "list-price", f"genai-prices {genai_prices.__version__}")
