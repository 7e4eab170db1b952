"""Hypothesis strategies for the public values, for valid logs, and for sessions in any phase."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn, SearchStrategy

from kcode_session_history import (
    CommandStatus,
    CompletionReceipt,
    IngressFailure,
    Phase,
    RetryPolicy,
    SessionCommand,
    SessionHistory,
    SessionRecord,
    StopRequest,
    StopScope,
)
from kcode_session_history import chatend as c
from kcode_session_history.testing.clock import FakeClock, RepeatableIds
from kcode_session_history.testing.model.model_log import ModelLog
from kcode_session_history.testing.plans import SessionPlan

T = TypeVar("T")

_AWKWARD = ["\0", "a\r\nb\n", "\x85\u2028", "\ufeffé🙂", "[box updated]", '"\\']
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def texts() -> SearchStrategy[str]:
    """Any text that can be stored, with NUL and every kind of line break."""
    return st.text(max_size=20) | st.sampled_from(_AWKWARD)


def summaries() -> SearchStrategy[str]:
    """Text that is not blank."""
    return texts().map(lambda text: text if text.strip() else f"a{text}")


def names() -> SearchStrategy[str]:
    """Names of boxes: not blank, and on one line."""
    letters = st.characters(codec="utf-8", exclude_characters=_LINE_BREAKS)
    return st.text(letters, max_size=12).map(lambda name: name if name.strip() else f"a{name}")


def idempotency_ids() -> SearchStrategy[str]:
    """IDs of 1 to 255 bytes."""
    return summaries() | st.just("k" * 255)


def counts() -> SearchStrategy[int]:
    """Whole numbers from 0 to 2**64 - 1."""
    return st.integers(0, 2**64 - 1)


def times() -> SearchStrategy[str]:
    """RFC 3339 times, in UTC."""
    moments = st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1))
    return moments.map(lambda moment: f"{moment.replace(tzinfo=UTC):%Y-%m-%dT%H:%M:%SZ}")


def json_values() -> SearchStrategy[Any]:
    """JSON, with large integers and awkward floats."""
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.none() | st.booleans() | numbers | texts(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts(), inner, max_size=3),
        max_leaves=6,
    )


_TEXT, _NAME, _JSON, _COUNT = texts(), names(), json_values(), counts()
_UUID, _TIME = st.uuids(version=4).map(str), times()
_POSITIVE = st.integers(1, 2**64 - 1)
_OPTIONAL_COUNT = st.none() | _COUNT


def pending_ids() -> SearchStrategy[c.PendingId]:
    """Temporary IDs."""
    return _POSITIVE.map(c.PendingId.from_event)


def session_kinds() -> SearchStrategy[c.SessionKind]:
    """The six kinds, and others."""
    known = [kind for kind in vars(c.SessionKind).values() if isinstance(kind, c.SessionKind)]
    return st.sampled_from(known) | _NAME.map(c.SessionKind.other)


def session_metadata() -> SearchStrategy[c.SessionMetadata]:
    """Metadata with which a session can be made."""
    return st.builds(c.SessionMetadata, _UUID, session_kinds(), _TIME, _POSITIVE, _JSON)


def box_owners(*, tools: bool = True) -> SearchStrategy[c.BoxOwner]:
    """The four constant owners and, unless told not to, tools."""
    owner = c.BoxOwner
    constants = st.sampled_from([owner.USER, owner.KENNEDY, owner.CONTROLLER, owner.SYSTEM])
    return constants | st.builds(owner.tool, _NAME, _NAME) if tools else constants


def box_contents() -> SearchStrategy[c.BoxContent]:
    """Text, attached objects and metadata."""
    return st.builds(c.BoxContent, _TEXT, st.lists(pending_ids().map(str), max_size=2), _JSON)


def box_representations() -> SearchStrategy[c.BoxRepresentation]:
    """The ways to ask for a box to be shown."""
    shown = c.BoxRepresentation
    return st.sampled_from([shown.HYDRATED, shown.DEHYDRATED]) | summaries().map(shown.summarized)


def tool_slot_inputs() -> SearchStrategy[c.ToolSlotInput]:
    """What a tool asks a slot to hold."""
    return st.builds(c.ToolSlotInput, _NAME, _NAME, box_contents(), st.booleans())


def object_locations() -> SearchStrategy[c.ObjectLocation]:
    """Locations of staged objects, each with its `ObjectMetadata`."""

    def about(pending_id: c.PendingId) -> SearchStrategy[c.ObjectMetadata]:
        ids = st.just(pending_id), st.just(pending_id.number)
        return st.builds(c.ObjectMetadata, *ids, _TIME, st.just("image/png"), _NAME, _JSON)

    sizes = st.integers(0, c.MAX_OBJECT_BYTES)
    return st.builds(c.ObjectLocation, pending_ids().flatmap(about), st.integers(0, 4096), sizes)


def provider_meterings() -> SearchStrategy[c.ProviderMetering]:
    """What a call used: tokens, seconds, or nothing that is known."""
    return st.one_of(
        st.builds(c.ProviderTokenUsage, _COUNT, _COUNT, _COUNT, _COUNT),
        st.builds(c.DurationSeconds, st.floats(0, 86_400)),
        st.just(c.Unavailable()),
    )


def provider_cost_estimates() -> SearchStrategy[c.ProviderCostEstimate]:
    """Prices of one call."""
    return st.builds(c.ProviderCostEstimate, _COUNT, _JSON, _TEXT)


def provider_cost_summaries() -> SearchStrategy[c.ProviderCostSummary]:
    """Prices of many calls."""
    return st.builds(c.ProviderCostSummary, _COUNT, _COUNT)


def standalone_kinds() -> SearchStrategy[c.EventKind]:
    """The kinds of event that any open log accepts, whatever came before."""
    return st.one_of(
        st.builds(c.Note, label=_TEXT, value=_JSON),
        st.builds(c.SourceTerminated, reason=_TEXT),
        st.builds(c.SessionConfigured, effective_context_tokens=_POSITIVE, kind=session_kinds()),
        st.builds(
            c.InferenceSubmitted,
            manifest_hash=_TEXT,
            estimated_input_tokens=_COUNT,
            raw_estimated_input_tokens=_OPTIONAL_COUNT,
        ),
        st.builds(
            c.ProviderReceipt,
            manifest_hash=_TEXT,
            input_tokens=_OPTIONAL_COUNT,
            output_tokens=_OPTIONAL_COUNT,
            context_bytes=_OPTIONAL_COUNT,
            raw_context_tokens=_OPTIONAL_COUNT,
            provider_data=_JSON,
        ),
        st.builds(
            c.CapacityError, attempted_operation=_TEXT, projected_tokens=_COUNT, limit_tokens=_COUNT
        ),
        st.builds(c.KwebPlanChanged, operation=_JSON),
        st.builds(c.KwebCommitted, transaction_id=_NAME, session_object_id=_NAME, mappings=_JSON),
        st.builds(c.SessionCompleted, session_object_id=_NAME),
    )


_STANDALONE, _CONTENT, _SUMMARY = standalone_kinds(), box_contents(), summaries()
_TOOL = st.sampled_from(["editor", "browser"])


_CONSTANT_OWNER = box_owners(tools=False)


def _next_kind(draw: DrawFn, log: ModelLog) -> c.EventKind:
    # Use plain functions: building a strategy for each choice would dominate the run time.
    at, active = log.next_id, log.active()

    def pick(items: Sequence[T]) -> T:
        return items[draw(st.integers(0, len(items) - 1))]

    def create() -> c.EventKind:
        slot = draw(st.booleans())
        owner = c.BoxOwner.tool(draw(_TOOL), f"slot {at}") if slot else draw(_CONSTANT_OWNER)
        return c.BoxCreated(box_id=at, name=draw(_NAME), owner=owner, content=draw(_CONTENT))

    def lay_out() -> c.EventKind:
        tool = draw(_TOOL)
        boxes = draw(st.permutations(log.active(tool)))
        return c.ToolLayoutChanged(tool_instance=tool, box_ids=boxes)

    choices: list[Callable[[], c.EventKind]] = [
        *[create] * 2,
        *[lambda: draw(_STANDALONE)] * 4,
        lay_out,
        lambda: log.allocation(c.PendingKind.NODE),
        lambda: c.ToolInvoked(
            tool_instance=draw(_TOOL),
            tool_name=draw(_NAME),
            arguments=draw(_JSON),
            invocation_id=pick([f"call {at}", None]),
        ),
    ]
    if active:
        choices += [
            lambda: c.CanonicalUpdated(box_id=pick(active), content=draw(_CONTENT)),
            lambda: c.BoxRenamed(box_id=pick(active), name=draw(_NAME)),
            lambda: c.BoxSummarized(box_id=pick(active), text=draw(_SUMMARY)),
            lambda: c.BoxDehydrated(box_id=pick(active)),
            lambda: c.BoxRehydrated(box_id=pick(active)),
            lambda: c.BoxRetired(box_id=pick(active)),
        ]
    if log.calls:
        choices.append(lambda: _completion(pick(log.calls), draw(_JSON)))
    if log.terminated:
        choices.append(c.HistoryIngressStarted)
    if log.events:
        choices.append(lambda: c.HistoryEventInspected(source_event=pick(log.events).id))
        choices.append(lambda: c.HistoryEventReleased(source_event=pick(log.events).id))
    return pick(choices)()


def _completion(call: c.ToolInvoked, outcome: Any) -> c.ToolCompleted:
    return c.ToolCompleted(
        tool_instance=call.tool_instance,
        tool_name=call.tool_name,
        invocation_id=call.invocation_id,
        outcome=outcome,
    )


@st.composite
def event_sequences(draw: DrawFn, min_size: int = 1, max_size: int = 20) -> list[c.Event]:
    """Valid logs, numbered from 1, as `commit_events` takes them. They stage no objects."""
    log = ModelLog()
    for _ in range(draw(st.integers(min_size, max_size))):
        log.append(_next_kind(draw, log), draw(_TIME))
    return log.events


def events() -> SearchStrategy[c.Event]:
    """Single events of all 23 kinds. One may name a box or a call that came before it."""
    return event_sequences(max_size=10).map(lambda log: log[-1])


def event_kinds() -> SearchStrategy[c.EventKind]:
    """The kinds of `events`."""
    return events().map(lambda event: event.kind)


def transitions() -> SearchStrategy[c.Transition]:
    """Batches with which a log can begin."""
    return st.builds(c.Transition, _TIME, event_sequences(max_size=5))


def states(min_size: int = 1, max_size: int = 20) -> SearchStrategy[c.Chatend]:
    """Replayed states. Projections, statuses and tool states are read from these."""

    def replay(plan: SessionPlan) -> c.Chatend:
        with SessionHistory.in_memory(clock=FakeClock(), ids=RepeatableIds()) as history:
            state = history.open_session(plan.create_in(history)).state
            return state.at(state.next_id - 1)

    logs = event_sequences(min_size, max_size)
    return st.builds(SessionPlan, st.just(Phase.ACTIVE), session_kinds(), logs).map(replay)


def box_states() -> SearchStrategy[c.BoxState]:
    """Boxes, each with its `CanonicalRevision` and its `Representation`."""
    boxes = states(min_size=5).map(lambda state: list(state.boxes.values()))
    return boxes.filter(len).flatmap(st.sampled_from)


def _records(kind: Callable[..., T], /, **fields: SearchStrategy[Any]) -> SearchStrategy[T]:
    # `builds` would take the camelCase aliases for missing arguments, and make up values for them.
    return st.fixed_dictionaries(fields).map(lambda values: kind(**values))


def retry_policies() -> SearchStrategy[RetryPolicy]:
    """Budgets of attempts."""
    delays = st.timedeltas(timedelta(0), timedelta(days=1))
    return st.builds(RetryPolicy, st.integers(1, 10), delays, st.integers(1, 10))


def ingress_failures() -> SearchStrategy[IngressFailure]:
    """Diagnostics of failed attempts."""
    code = st.sampled_from([None, "timeout", "input_too_large"])
    return _records(
        IngressFailure, attempt=st.integers(1, 5), at=_TIME, stage=_NAME, code=code, message=_TEXT
    )


def session_records(phase: Phase | str | None = None) -> SearchStrategy[SessionRecord]:
    """Records as a store returns them, in one phase or in any."""

    def record(plan: SessionPlan) -> SessionRecord:
        with SessionHistory.in_memory(clock=FakeClock(), ids=RepeatableIds()) as history:
            return history.get(plan.create_in(history))

    return sessions(phase, max_events=0).map(record)


def session_commands() -> SearchStrategy[SessionCommand]:
    """Commands, in any status."""
    return _records(
        SessionCommand,
        id=_UUID,
        conversation_id=_UUID,
        sequence=_POSITIVE,
        kind=st.sampled_from(["message", "retry", "end"]),
        payload=_JSON,
        status=st.sampled_from(CommandStatus),
        cancel_requested=st.booleans(),
        created_at=_TIME,
        idempotency_id=idempotency_ids(),
    )


def stop_requests() -> SearchStrategy[StopRequest]:
    """Pending stops, of any scope."""
    return _records(
        StopRequest,
        id=_UUID,
        session_id=_UUID,
        scope=st.sampled_from(StopScope),
        requested_at=_TIME,
        idempotency_id=idempotency_ids(),
    )


def completion_receipts() -> SearchStrategy[CompletionReceipt]:
    """Receipts as an external archive would return them."""
    mappings = st.dictionaries(pending_ids().map(str), _UUID, max_size=2)
    return _records(
        CompletionReceipt,
        transaction_id=st.none() | _UUID,
        session_object_id=_UUID,
        node_ids=mappings,
        object_ids=mappings,
    )


def sessions(phase: Phase | str | None = None, max_events: int = 10) -> SearchStrategy[SessionPlan]:
    """Plans for a session in one phase, or in any. `plan.create_in(history)` makes it."""
    return st.builds(
        SessionPlan,
        st.sampled_from(Phase) if phase is None else st.just(Phase(phase)),
        session_kinds(),
        event_sequences(0, max_events),
        st.lists(st.binary(max_size=16), max_size=2),
        st.lists(_TEXT, max_size=2),
    )
