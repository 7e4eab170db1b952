"""Faults that users of other session stores have met with agents."""

import json
from itertools import product

import pytest

from kcode_session_history import CapacityExceededError, ConflictError, SessionHistory
from tests.messages.samples import (
    CONVERSATIONS,
    FORMATS,
    assert_sendable,
    call,
    halves,
    result,
    user,
)

each_format = pytest.mark.parametrize("format", FORMATS)


def results_of(messages):
    return sorted(call_id for message in messages for call_id in halves(message)[1])


@each_format
def test_a_crash_two_repairs_and_a_late_result_leave_one_result_a_call(
    open_history, session, format
):
    asked = CONVERSATIONS[format][: 6 if format == "openai-responses" else 3]
    session.add_messages([*asked, result(format, "a")], format=format)
    session = open_history().open_session(session.id)
    assert [len(session.repair_unfinished_tools()) for _ in range(2)] == [1, 0]
    late = [result(format, "b", "At last")]
    with pytest.raises(ConflictError, match="'b' is not open"):
        session.add_messages(late, format=format)

    def check(word):
        for target in FORMATS:
            assert_sendable(messages := session.state.messages(target), target)
            assert results_of(messages) == ["a", "b"]
            assert word in str(messages)
        completions = [e.kind for e in session.state.events if e.kind.type == "tool_completed"]
        assert [each.invocation_id for each in completions] == ["a", "b"]

    check("cut short")
    session.add_messages(late, format=format, strict=False)
    check("At last")
    session.seal()


@pytest.mark.parametrize(("source", "target"), list(product(FORMATS, FORMATS)))
def test_at_every_budget_a_call_and_its_result_are_sent_together(source, target):
    history, limit, sent = SessionHistory.in_memory(), 10_000, []
    while True:
        session = history.create_session(effective_context_tokens=200_000)
        session.add_messages(CONVERSATIONS[source], format=source)
        try:
            fit = session.fit(limit, format=target)
        except CapacityExceededError:
            break
        assert_sendable(messages := session.state.messages(target), target)
        assert results_of(messages) == ([] if fit.compacted else ["a", "b"])
        assert session.fit(limit, format=target).tokens_before <= fit.tokens_after <= limit
        limit = fit.tokens_after - 1
        sent.append(results_of(messages))
    assert (sent[0], sent[1], sent[-1]) == (["a", "b"], ["a", "b"], [])


@each_format
@pytest.mark.parametrize("half", [0, 1], ids=["call", "result"])
def test_a_dehydrated_half_keeps_both_and_a_retired_half_neither(session, format, half):
    messages = [call(format, "a"), result(format, "a"), user("And?")]
    box_id = session.add_messages(messages, format=format)[half]
    session.dehydrate_boxes([box_id])
    for target in FORMATS:
        assert_sendable(sent := session.state.messages(target), target)
        assert results_of(sent) == ["a"]
    session.retire_box(box_id)
    assert [session.state.messages(target) for target in FORMATS] == [[user("And?")]] * 3


@pytest.mark.parametrize("format", ["openai-responses", "anthropic"])
def test_signed_reasoning_is_the_same_after_reopening_and_appending(open_history, session, format):
    session.add_messages(CONVERSATIONS[format], format=format)
    before = json.dumps(session.state.messages(format))
    session = open_history().open_session(session.id)
    session.add_messages([user("And tomorrow?")], format=format)
    assert json.dumps(session.state.messages(format)[:-1]) == before
    assert before == json.dumps(CONVERSATIONS[format])


def usage_objects():
    from anthropic.types import Usage
    from openai.types import CompletionUsage
    from openai.types.responses import ResponseUsage

    return [
        CompletionUsage(
            prompt_tokens=1000,
            prompt_tokens_details={"cached_tokens": 900},
            completion_tokens=50,
            completion_tokens_details={"reasoning_tokens": 20},
            total_tokens=1050,
        ),
        ResponseUsage(
            input_tokens=1000,
            input_tokens_details={"cached_tokens": 900, "cache_write_tokens": 60},
            output_tokens=50,
            output_tokens_details={"reasoning_tokens": 20},
            total_tokens=1050,
        ),
        *(
            Usage(
                input_tokens=100 - written,
                cache_creation_input_tokens=written,
                cache_read_input_tokens=900,
                output_tokens=50,
                output_tokens_details={"thinking_tokens": 20},
            )
            for written in (0, 60)
        ),
    ]


def test_cached_input_counts_once_however_the_provider_reports_it(history):
    for usage in [form for each in usage_objects() for form in (each, each.model_dump())]:
        session = history.create_session(effective_context_tokens=200_000)
        receipt = session.state.event(session.record_usage(usage)).kind
        status = session.state.status()
        assert receipt.input_tokens == status.current_context_tokens == 1000
        assert (status.non_cached_input_tokens, status.cached_input_tokens) == (100, 900)
        assert (status.thinking_tokens, status.output_tokens) == (20, 30)
