"""Token estimates, their calibration, and the sums of usage and cost."""

import pytest

from kcode_session_history import InvalidInputError, SessionHistory
from kcode_session_history.chatend import (
    DurationSeconds,
    InferenceSubmitted,
    ProviderCostEstimate,
    ProviderReceipt,
    ProviderTokenUsage,
    Unavailable,
    estimate_tokens,
)
from tests.chatend.support import HALF_AN_EMOJI, SYSTEM, raises

PRICE = {"estimatedCostUsdNanos": 5, "costAccuracy": "exact", "pricingVersion": "1"}


def receipt(data=None, **counts):
    return ProviderReceipt(manifest_hash="h", provider_data=data, **counts)


def submitted(plain, raw=None, manifest="h"):
    return InferenceSubmitted(
        manifest_hash=manifest, estimated_input_tokens=plain, raw_estimated_input_tokens=raw
    )


def priced_by(estimator, *receipts, model="default"):
    history = SessionHistory.in_memory(estimator=estimator, default_provider_model=model)
    chat = history.create_session(effective_context_tokens=100)
    for each in receipts:
        chat.record(each)
    return chat.state


def cost_of(state):
    status = state.status()
    return status.estimated_cost_usd_nanos, status.unpriced_provider_calls


def test_the_raw_estimate_is_a_quarter_of_the_bytes_rounded_up():
    assert [estimate_tokens(text) for text in ("", "a", "abcd", "abcde", "ééé")] == [0, 1, 1, 2, 2]
    with raises(InvalidInputError, "text must be text, not bytes"):
        estimate_tokens(b"")
    with raises(InvalidInputError, "text has a lone surrogate at index 0"):
        estimate_tokens(HALF_AN_EMOJI)


# With a three-digit estimate, the footer of an empty session has 111 bytes: 28 raw tokens.
@pytest.mark.parametrize(
    ("events", "estimate"),
    [
        ([], 28),
        ([receipt(input_tokens=500, context_bytes=111)], 500),
        ([receipt(input_tokens=500, context_bytes=104, raw_context_tokens=1)], 501),
        ([receipt(input_tokens=500, context_bytes=118)], 499),
        ([receipt(input_tokens=5, context_bytes=9999)], 0),
        ([receipt(input_tokens=0, context_bytes=0)], 27),
        ([submitted(1), receipt(input_tokens=500, raw_context_tokens=20)], 508),
        ([submitted(1, raw=2), submitted(3, raw=8), receipt(input_tokens=500)], 520),
        ([submitted(3, raw=0), receipt(input_tokens=500)], 528),
        ([submitted(18), submitted(1, manifest="other"), receipt(input_tokens=500)], 510),
        ([receipt(input_tokens=500, context_bytes=111), receipt(context_bytes=0)], 500),
        ([receipt(input_tokens=500, context_bytes=111), receipt(input_tokens=900)], 28),
    ],
)
def test_the_estimate_follows_the_newest_receipt_that_counted_its_input(chat, events, estimate):
    for event in events:
        chat.record(event)
    projection = chat.state.projection()
    assert projection.estimated_tokens == projection.status.current_context_tokens == estimate
    assert f"[current context size: {estimate} |" in projection.footer
    assert projection.raw_estimated_tokens == estimate_tokens(projection.render())


def test_the_footer_states_the_estimate_of_the_text_that_holds_it(chat):
    estimates = []
    for length in range(255, 275):
        projection = chat.state.projection_with_new_boxes([("é", SYSTEM, "x" * length)])
        assert projection.context_bytes == len(projection.render().encode())
        assert f"size: {estimate_tokens(projection.render())} |" in projection.footer
        estimates.append(projection.estimated_tokens)
    assert estimates.count(99) == 4  # the last of them would agree as 100 too


def test_the_fully_hydrated_figure_opens_every_active_box_in_place(chat):
    for _ in range(2):
        chat.create_box("a", SYSTEM, "é" * 2000)
    chat.dehydrate_boxes([1, 2])
    chat.update_box(1, "é" * 1000)
    chat.retire_box(2)
    status = chat.state.status()
    opened = "[box updated]\n\n" * 4 + "[box 1 | a | hydrated]\n" + "é" * 1000 + "\n\n"
    footer = chat.state.projection().footer.replace("boxes: 1", "boxes: none")
    footer = footer.replace(f"size: {status.current_context_tokens} ", "size: 549 ")
    assert status.fully_hydrated_context_tokens == estimate_tokens(opened + footer) == 549


DISJOINT = {"nonCachedInputTokens": 1, "cachedInputTokens": 20, "thinkingTokens": 300}
OLDER = {"inputTokens": 21, "cachedInputTokens": 20, "reasoningOutputTokens": 300}


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        (receipt({"usageIsDelta": True, **DISJOINT, "outputTokens": 4000}), (1, 20, 300, 4000)),
        (receipt({"usageIsDelta": True, **DISJOINT}, output_tokens=9), (1, 20, 300, 0)),
        (receipt({**OLDER, "outputTokens": 4300}, input_tokens=9), (1, 20, 300, 4000)),
        (receipt({"usageIsDelta": 1, **OLDER, "outputTokens": 7}), (1, 20, 300, 0)),
        (receipt({"cachedInputTokens": 20}, input_tokens=5, output_tokens=7), (0, 20, 0, 7)),
        (receipt(["any", "JSON"], input_tokens=5, output_tokens=7), (5, 0, 0, 7)),
        (
            receipt({"inputTokens": 0, "outputTokens": 2**64 - 1}, input_tokens=5),
            (0, 0, 0, 2**64 - 1),
        ),
        *(
            (receipt({"inputTokens": junk}, input_tokens=5), (5, 0, 0, 0))
            for junk in (True, -1, 2**64, 1.0, "1")
        ),
    ],
)
def test_usage_is_summed_without_counting_a_token_twice(given, tokens):
    metered = []
    status = priced_by(lambda _, metering: metered.append(metering), given, given).status()
    assert metered == [ProviderTokenUsage(*tokens)] * 2
    assert [
        status.non_cached_input_tokens,
        status.cached_input_tokens,
        status.thinking_tokens,
        status.output_tokens,
    ] == [2 * count for count in tokens]


@pytest.mark.parametrize(
    ("seconds", "metering"),
    [(0, DurationSeconds(0)), (1.5, DurationSeconds(1.5))]
    + [(junk, Unavailable()) for junk in (True, -1, "1", None)],
)
def test_a_call_may_be_metered_by_time(seconds, metering):
    data, metered = {"metering": {"kind": "duration_seconds", "seconds": seconds}}, []
    other = {"metering": {"kind": "other", "seconds": 1}}
    priced_by(lambda _, seen: metered.append(seen), receipt(data), receipt(other)).status()
    assert metered == [metering, Unavailable()]


def test_a_priced_receipt_keeps_its_price_and_any_other_goes_to_the_estimator():
    def estimator(model, _):
        prices = {"default": 100, "named": 2000, "free": 0}
        return ProviderCostEstimate(prices[model]) if model in prices else None

    models = [receipt({"providerModel": model}) for model in ("named", "free", "unknown", "", 7)]
    assert cost_of(priced_by(estimator, receipt(PRICE), *models)) == (5 + 2000 + 200, 1)
    for missing in PRICE:
        partial = {key: item for key, item in PRICE.items() if key != missing}
        assert cost_of(priced_by(estimator, receipt(partial))) == (100, 0)


def test_with_no_model_or_no_estimator_a_call_is_unpriced():
    receipts = receipt(), receipt(PRICE | {"estimatedCostUsdNanos": 0}), receipt()
    assert cost_of(priced_by(None, *receipts)) == (0, 2)
    assert cost_of(priced_by(lambda *_: ProviderCostEstimate(1), *receipts, model=None)) == (0, 2)


def test_each_receipt_is_priced_once_even_after_the_estimator_has_failed():
    answers = [ProviderCostEstimate(1), 20, ProviderCostEstimate(20)]
    state = priced_by(lambda *_: answers.pop(0), receipt(), receipt())
    with raises(InvalidInputError, "estimator must return a ProviderCostEstimate or None"):
        state.status()
    assert state.projection_with_new_boxes([]).status.estimated_cost_usd_nanos == 21
    assert cost_of(state) == cost_of(state) == (21, 0)


def test_the_past_is_priced_as_the_present_is():
    state = priced_by(lambda *_: ProviderCostEstimate(7), receipt(), receipt())
    assert cost_of(state.at(1)) == (7, 0)


def test_a_closed_session_is_still_priced():
    history = SessionHistory.in_memory(estimator=lambda *_: ProviderCostEstimate(7))
    with history.create_session(effective_context_tokens=100) as session:
        session.record(receipt({"providerModel": "any"}))
    assert cost_of(session.state) == (7, 0)


def test_bad_pricing_is_refused_when_the_store_opens():
    with raises(InvalidInputError, "estimator must be a function"):
        priced_by("cheap")
    with raises(InvalidInputError, "default_provider_model must be text, not int"):
        priced_by(None, model=4)
