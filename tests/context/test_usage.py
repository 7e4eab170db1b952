"""What a call is billed for, what it costs, and what it says about the context's size."""

import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kcode_session_history import SessionHistory
from kcode_session_history.aio import AsyncSessionHistory
from kcode_session_history.chatend import ProviderCostEstimate, ProviderReceipt, ProviderTokenUsage
from kcode_session_history.domain.chatend.cost import BilledPass
from kcode_session_history.infrastructure.prices import list_price
from tests.context.support import ANTHROPIC, RESPONSES, SIZE, said, user

# Their list prices, in nanodollars a token.
SONNET, SONNET_IN, SONNET_OUT = "claude-sonnet-4-5", 3000, 15_000
GPT, GPT_IN, GPT_OUT = "gpt-5", 1250, 10_000
PLAIN = {"input_tokens": 1000, "output_tokens": 100}
SONNET_PLAIN, GPT_PLAIN = 1000 * SONNET_IN + 100 * SONNET_OUT, 1000 * GPT_IN + 100 * GPT_OUT
SEARCH = 10_000_000
CACHED = PLAIN | {"cache_read_input_tokens": 5000, "cache_creation_input_tokens": 2000}


def web_call(action):
    return {
        "type": "web_search_call",
        "id": "ws",
        "status": "completed",
        "action": {"type": action},
    }


@pytest.fixture
def scratch():
    history = SessionHistory.in_memory(clock=lambda: datetime(2026, 12, 1, tzinfo=UTC))
    session = history.create_session(**SIZE)
    session.add_messages([user("When is high tide?")], format=ANTHROPIC)
    return session


def counts(session):
    it = session.state.status()
    return it.non_cached_input_tokens, it.cached_input_tokens, it.thinking_tokens, it.output_tokens


def cost(state):
    return state.status().estimated_cost_usd_nanos, state.status().unpriced_provider_calls


def chat_usage(total):
    details = {"completion_tokens_details": {"reasoning_tokens": 60}}
    return {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": total, **details}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (CACHED, (3000, 5000, 0, 100)),
        (PLAIN | {"input_tokens_details": {"cached_tokens": 400}}, (600, 400, 0, 100)),
        (PLAIN | {"output_tokens_details": {"reasoning_tokens": 60}}, (1000, 0, 60, 40)),
        (chat_usage(total=1100), (1000, 0, 60, 40)),
        (chat_usage(total=1160), (1000, 0, 60, 100)),
    ],
)
def test_each_token_is_counted_once(scratch, usage, expected):
    scratch.record_usage(usage)
    assert counts(scratch) == expected


def test_all_passes_are_billed_and_the_last_is_the_size(scratch):
    passes = [
        {"type": "compaction", "input_tokens": 90_000, "output_tokens": 3000},
        {"type": "message", "input_tokens": 4000, "output_tokens": 50},
        {"type": "message", "input_tokens": 6000, "output_tokens": 100},
    ]
    usage = {"input_tokens": 10_000, "output_tokens": 150, "iterations": passes}
    scratch.record_usage(usage, model=SONNET)
    assert counts(scratch) == (100_000, 0, 0, 3150)
    assert cost(scratch.state) == (100_000 * SONNET_IN + 3150 * SONNET_OUT, 0)
    assert scratch.fit(format=ANTHROPIC).tokens_before == 6000


def test_a_pass_by_another_model_has_that_models_price_and_is_not_the_size(scratch):
    advice = {"type": "advisor_message", "model": GPT, "input_tokens": 2000, "output_tokens": 0}
    scratch.record_usage(PLAIN | {"iterations": [PLAIN, advice]}, model=SONNET)
    assert cost(scratch.state) == (SONNET_PLAIN + 2000 * GPT_IN, 0)
    assert scratch.fit(format=ANTHROPIC).tokens_before == 1000


SUM = {"input_tokens": 150_000, "output_tokens": 100}
SERVER_CALL = {"type": "server_tool_use", "id": "s1", "name": "code_execution", "input": {}}


@pytest.mark.parametrize(
    "response",
    [
        {"usage": SUM | {"server_tool_use": {"web_search_requests": 2}}},
        {"usage": SUM, "output": [web_call("search")]},
        {"usage": SUM, "content": [SERVER_CALL]},
    ],
)
def test_a_sum_over_passes_is_billed_but_is_not_the_size(scratch, response):
    scratch.record_usage(response)
    assert counts(scratch) == (150_000, 0, 0, 100)
    assert scratch.fit(format=ANTHROPIC).tokens_before < 100
    assert scratch.state.status().current_context_tokens < 100


@pytest.mark.parametrize(
    ("format", "reply"), [(ANTHROPIC, said([SERVER_CALL])), (RESPONSES, web_call("search"))]
)
def test_a_bare_usage_object_is_known_for_a_sum_by_its_reply(scratch, format, reply):
    scratch.add_messages([reply], format=format)
    scratch.record_usage(SUM)
    assert scratch.state.status().current_context_tokens < 100


@pytest.mark.parametrize(
    ("response", "nanos"),
    [
        ({"model": SONNET, "usage": PLAIN}, SONNET_PLAIN),
        ({"model": f"anthropic/{SONNET}", "usage": PLAIN}, SONNET_PLAIN),
        ({"model": f"openai:{GPT}", "usage": PLAIN}, GPT_PLAIN),
        ({"model": SONNET, "usage": CACHED}, SONNET_PLAIN + 5000 * 300 + 2000 * 3750),
        (
            {
                "model": SONNET,
                "usage": CACHED | {"cache_creation": {"ephemeral_1h_input_tokens": 500}},
            },
            SONNET_PLAIN + 5000 * 300 + 1500 * 3750 + 500 * 6000,
        ),
        ({"model": GPT, "usage": chat_usage(total=1100)}, GPT_PLAIN),
        ({"model": GPT, "usage": chat_usage(total=1160)}, GPT_PLAIN + 60 * GPT_OUT),
        (
            {"model": SONNET, "usage": PLAIN | {"server_tool_use": {"web_search_requests": 2}}},
            SONNET_PLAIN + 2 * SEARCH,
        ),
        (
            {"model": GPT, "usage": PLAIN, "output": [*map(web_call, ("search", "open_page"))]},
            GPT_PLAIN + SEARCH,
        ),
        ({"model": SONNET, "usage": PLAIN | {"service_tier": "batch"}}, SONNET_PLAIN // 2),
        ({"model": GPT, "usage": PLAIN, "service_tier": "flex"}, GPT_PLAIN // 2),
        ({"model": GPT, "usage": PLAIN, "service_tier": "priority"}, GPT_PLAIN * 2),
        ({"model": GPT, "usage": PLAIN, "service_tier": ["odd"], "output": 5}, GPT_PLAIN),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_call_has_its_list_price_by_default(scratch, response, nanos):
    scratch.record_usage(response)
    assert cost(scratch.state) == (nanos, 0)


@pytest.mark.parametrize("model", ["our-own-model", "claude-unknown", f"our-proxy/{GPT}", "", None])
def test_an_unknown_model_is_unpriced(scratch, model):
    scratch.record_usage({"model": model, "usage": PLAIN})
    assert cost(scratch.state) == (0, 1)
    assert counts(scratch) == (1000, 0, 0, 100)


def test_a_price_is_stored_and_no_older_receipt_gains_one(open_history):
    history = open_history(default_provider_model=GPT)
    session = history.create_session(**SIZE)
    session.record_usage({"model": "", "usage": PLAIN})
    assert session.state.events[0].kind.provider_data["pricingVersion"].startswith("genai-prices ")
    session.record(ProviderReceipt(manifest_hash="old", **PLAIN))
    assert cost(session.state) == (GPT_PLAIN, 1)
    history.finish(session.id)
    later = open_history(estimator=lambda *_: ProviderCostEstimate(1))
    assert cost(later.read(session.id).state) == (GPT_PLAIN, 1)


def test_an_estimator_overrides_the_list_and_sees_cache_writes(open_history):
    seen = []

    def estimator(model, tokens):
        seen.append(tokens)
        return ProviderCostEstimate(7) if model == SONNET else None

    session = open_history(estimator=estimator).create_session(**SIZE)
    session.record_usage(CACHED, model=SONNET)
    session.record_usage(CACHED, model=GPT)
    assert cost(session.state) == (7, 1)
    assert set(seen) == {ProviderTokenUsage(3000, 5000, 0, 100, cache_write_tokens=2000)}


OFFLINE = f"""
import sys, threading

network = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and network.append(event))
from kcode_session_history import SessionHistory

session = SessionHistory.in_memory().create_session(effective_context_tokens=1000)
session.record_usage({PLAIN})
session.state.status()
print("genai_prices" in sys.modules)
for model in ({GPT!r}, "unknown"):
    session.record_usage({PLAIN}, model=model)
print("genai_prices" in sys.modules, network, threading.active_count())
"""


def test_the_price_list_is_imported_on_first_use_and_never_fetched():
    run = subprocess.run([sys.executable, "-c", OFFLINE], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["False", "True [] 1"], run.stderr


@pytest.mark.anyio
async def test_async_calls_and_batches_are_priced(history):
    session = await AsyncSessionHistory(history).create_session(**SIZE)
    await session.record_usage(PLAIN, model=GPT)
    async with session.batch() as batch:
        await batch.record_usage(PLAIN, model=SONNET)
    assert cost(session.state) == (GPT_PLAIN + SONNET_PLAIN, 0)


LISTED = [f"{provider.id}/{model.id}" for provider in providers for model in provider.models]
COUNTS = st.sampled_from([0, 1, 999]) | st.integers(0, 400_000)


@settings(max_examples=300)
@given(
    model=st.sampled_from([SONNET, GPT, "deepseek-chat"]) | st.sampled_from(LISTED),
    counts=st.lists(COUNTS, min_size=6, max_size=6),
    searches=st.integers(0, 3),
    now=st.datetimes(datetime(2025, 1, 1), datetime(2028, 1, 1), timezones=st.just(UTC)),
)
def test_the_kept_rates_give_the_librarys_own_price(model, counts, searches, now):
    fresh, cached, short, long, visible, thinking = counts
    tokens = ProviderTokenUsage(fresh + short + long, cached, thinking, visible, short + long)
    usage = genai_prices.Usage(
        input_tokens=fresh + short + long + cached,
        cache_read_tokens=cached,
        cache_write_tokens=short + long,
        cache_write_1h_tokens=long,
        output_tokens=visible + thinking,
        output_reasoning_tokens=thinking,
        web_searches=searches,
    )
    provider, _, name = model.rpartition("/") if model.count("/") < 2 else ("", "", model)
    expected = []
    for model_ref, provider_id in ((model, None), (name, provider or None)):
        with suppress(LookupError):
            found = genai_prices.calc_price(
                usage, model_ref, provider_id=provider_id, genai_request_timestamp=now
            )
            expected.append(round(found.total_price * 10**9))
    assume(expected)

    assert list_price([BilledPass(model, tokens, long, searches)], now).usd_nanos == expected[0]
