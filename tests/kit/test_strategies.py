import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

import kcode_session_history as library
from kcode_session_history import Phase, SessionHistory, chatend
from kcode_session_history.domain.chatend.events import EVENT_KINDS
from kcode_session_history.testing import strategies

FEW = settings(max_examples=settings().max_examples // 5)

VALUES = {
    "box_contents": chatend.BoxContent,
    "box_owners": chatend.BoxOwner,
    "box_representations": chatend.BoxRepresentation,
    "box_states": chatend.BoxState,
    "completion_receipts": library.CompletionReceipt,
    "event_kinds": chatend.EventKind,
    "events": chatend.Event,
    "ingress_failures": library.IngressFailure,
    "object_locations": chatend.ObjectLocation,
    "pending_ids": chatend.PendingId,
    "provider_cost_estimates": chatend.ProviderCostEstimate,
    "provider_cost_summaries": chatend.ProviderCostSummary,
    "retry_policies": library.RetryPolicy,
    "session_commands": library.SessionCommand,
    "session_kinds": chatend.SessionKind,
    "session_metadata": chatend.SessionMetadata,
    "session_records": library.SessionRecord,
    "stop_requests": library.StopRequest,
    "tool_slot_inputs": chatend.ToolSlotInput,
    "transitions": chatend.Transition,
}


@pytest.mark.parametrize("name", VALUES)
@FEW
@given(data=st.data())
def test_a_value_comes_back_from_its_json(name, data):
    value, adapter = data.draw(getattr(strategies, name)()), TypeAdapter(VALUES[name])
    stored = adapter.dump_json(value)
    assert adapter.dump_json(adapter.validate_json(stored)) == stored


def test_event_sequences_are_valid_and_have_every_kind():
    seen = set()

    @given(strategies.event_sequences(min_size=20, max_size=30))
    def commit(events):
        with SessionHistory.in_memory() as history:
            session = history.create_session(effective_context_tokens=1000)
            session.commit_events(events)
            assert list(history.read(session.id).events) == events
        seen.update(type(event.kind) for event in events)

    commit()
    assert seen == EVENT_KINDS


@pytest.mark.parametrize("phase", Phase)
@FEW
@given(data=st.data())
def test_a_plan_makes_a_session_in_its_phase(phase, data):
    plan = data.draw(strategies.sessions(phase))
    with SessionHistory.in_memory() as history:
        view = history.read(session_id := plan.create_in(history))
        assert view.record.phase is phase
        assert list(view.events[: len(plan.events)]) == plan.events
        assert [it.payload["text"] for it in history.commands(session_id)] == plan.messages


@given(strategies.idempotency_ids(), strategies.json_values())
def test_a_store_takes_the_generated_fields(key, value):
    with SessionHistory.in_memory() as history:
        made = history.start(idempotency_id=key, effective_context_tokens=1, state={"a": value})
        assert made.value.state["a"] == value


@FEW
@given(strategies.provider_meterings())
def test_a_metering_is_one_of_the_three(metering):
    assert isinstance(metering, chatend.ProviderMetering)
