"""The 23 kinds of event that a log holds."""

from enum import StrEnum
from typing import Annotated, ClassVar, Literal, TypeAlias, get_args

from pydantic import Field

from kcode_session_history.domain.chatend.boxes import Content, Owner
from kcode_session_history.domain.chatend.identifiers import PendingId
from kcode_session_history.domain.chatend.metadata import SessionKind
from kcode_session_history.domain.values import (
    Count,
    Flag,
    Items,
    Json,
    Text,
    Value,
    omitted_when,
    unchecked,
    value,
)


class PendingKind(StrEnum):
    """What a pending ID names."""

    NODE = "node"
    OBJECT = "object"


class BoxChange(Value):
    """The base of the events that change an existing box."""

    __slots__ = ()
    trigger: ClassVar[str]
    box_id: int


@value(kw_only=True)
class SessionConfigured(Value):
    """The session's kind and context size changed."""

    type: Literal["session_configured"] = "session_configured"
    effective_context_tokens: Count
    kind: SessionKind


@value(kw_only=True)
class BoxCreated(Value):
    """A box was created. Left out, `box_id` becomes the event's own ID."""

    type: Literal["box_created"] = "box_created"
    box_id: Annotated[Count, Field(ge=1)] = omitted_when(0)
    name: Text
    owner: Owner
    content: Content


@value(kw_only=True)
class CanonicalUpdated(BoxChange):
    """A box's content was replaced."""

    trigger = "update"
    type: Literal["canonical_updated"] = "canonical_updated"
    box_id: Count
    content: Content


@value(kw_only=True)
class BoxRenamed(BoxChange):
    """A box got a new name."""

    trigger = "rename"
    type: Literal["box_renamed"] = "box_renamed"
    box_id: Count
    name: Text


@value(kw_only=True)
class BoxDehydrated(BoxChange):
    """A box's content was hidden."""

    trigger = "dehydrate"
    type: Literal["box_dehydrated"] = "box_dehydrated"
    box_id: Count
    by_fit: Flag = omitted_when(False)
    """Whether `fit` hid it. The model is then not told to rehydrate it."""


@value(kw_only=True)
class BoxSummarized(BoxChange):
    """A summary took the place of a box's content."""

    trigger = "summarize"
    type: Literal["box_summarized"] = "box_summarized"
    box_id: Count
    text: Text


@value(kw_only=True)
class BoxRehydrated(BoxChange):
    """A box shows its content again."""

    trigger = "rehydrate"
    type: Literal["box_rehydrated"] = "box_rehydrated"
    box_id: Count


@value(kw_only=True)
class BoxRetired(BoxChange):
    """A box left the context for good."""

    trigger = "retire"
    type: Literal["box_retired"] = "box_retired"
    box_id: Count


@value(kw_only=True)
class PendingAllocated(Value):
    """A node or an object got a temporary ID. Left out, `pending_id` follows the event's ID."""

    type: Literal["pending_allocated"] = "pending_allocated"
    pending_id: PendingId = omitted_when("")
    resource: PendingKind
    # Stored in the envelope, beside the kind; users read it from `Session.objects`.
    transport: Json = Field(default=None, exclude=True, repr=False)


@value(kw_only=True)
class ToolInvoked(Value):
    """A tool call began."""

    type: Literal["tool_invoked"] = "tool_invoked"
    tool_instance: Text
    tool_name: Text
    arguments: Json = None
    invocation_id: Text | None = omitted_when(None)


@value(kw_only=True)
class ToolCompleted(Value):
    """A tool call ended."""

    type: Literal["tool_completed"] = "tool_completed"
    tool_instance: Text
    tool_name: Text
    outcome: Json = None
    invocation_id: Text | None = omitted_when(None)


@value(kw_only=True)
class ToolLayoutChanged(Value):
    """A tool chose the boxes that it shows together, and their order."""

    type: Literal["tool_layout_changed"] = "tool_layout_changed"
    tool_instance: Text
    box_ids: Items[Count]


@value(kw_only=True)
class InferenceSubmitted(Value):
    """The context went to a provider."""

    type: Literal["inference_submitted"] = "inference_submitted"
    manifest_hash: Text
    estimated_input_tokens: Count
    raw_estimated_input_tokens: Count | None = None


@value(kw_only=True)
class ProviderReceipt(Value):
    """A provider reported what a call used."""

    type: Literal["provider_receipt"] = "provider_receipt"
    manifest_hash: Text
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    context_bytes: Count | None = omitted_when(None)
    raw_context_tokens: Count | None = None
    provider_data: Json = None


@value(kw_only=True)
class CapacityError(Value):
    """An operation would have passed the context limit."""

    type: Literal["capacity_error"] = "capacity_error"
    attempted_operation: Text
    projected_tokens: Count
    limit_tokens: Count


@value(kw_only=True)
class SourceTerminated(Value):
    """The source conversation ended."""

    type: Literal["source_terminated"] = "source_terminated"
    reason: Text


@value(kw_only=True)
class HistoryIngressStarted(Value):
    """Ingress began on the ended conversation."""

    type: Literal["history_ingress_started"] = "history_ingress_started"


@value(kw_only=True)
class HistoryEventInspected(Value):
    """Ingress looked at an earlier event."""

    type: Literal["history_event_inspected"] = "history_event_inspected"
    source_event: Count


@value(kw_only=True)
class HistoryEventReleased(Value):
    """Ingress is done with an earlier event."""

    type: Literal["history_event_released"] = "history_event_released"
    source_event: Count


@value(kw_only=True)
class KwebPlanChanged(Value):
    """The plan of writes to the outside database changed."""

    type: Literal["kweb_plan_changed"] = "kweb_plan_changed"
    operation: Json = None


@value(kw_only=True)
class KwebCommitted(Value):
    """The outside database committed the plan."""

    type: Literal["kweb_committed"] = "kweb_committed"
    transaction_id: Text
    session_object_id: Text
    mappings: Json = None


@value(kw_only=True)
class SessionCompleted(Value):
    """The session has a permanent archive."""

    type: Literal["session_completed"] = "session_completed"
    session_object_id: Text


@value(kw_only=True)
class Note(Value):
    """Anything else worth keeping. The model never sees it."""

    type: Literal["note"] = "note"
    label: Text
    value: Json = None


EventKind: TypeAlias = Annotated[
    SessionConfigured
    | BoxCreated
    | CanonicalUpdated
    | BoxRenamed
    | BoxDehydrated
    | BoxSummarized
    | BoxRehydrated
    | BoxRetired
    | PendingAllocated
    | ToolInvoked
    | ToolCompleted
    | ToolLayoutChanged
    | InferenceSubmitted
    | ProviderReceipt
    | CapacityError
    | SourceTerminated
    | HistoryIngressStarted
    | HistoryEventInspected
    | HistoryEventReleased
    | KwebPlanChanged
    | KwebCommitted
    | SessionCompleted
    | Note,
    Field(discriminator="type"),
]
"""What happened: any of the 23 kinds, told apart by `type`."""

EVENT_KINDS: frozenset[type] = frozenset(get_args(get_args(EventKind)[0]))


@value(camel=True)
class Event(Value):
    """One entry of a log. `recorded_at` is free text: order comes from `id`."""

    id: Count
    recorded_at: Text
    kind: EventKind


@value(camel=True)
class Transition(Value):
    """Events that are committed together."""

    recorded_at: Text
    events: Items[Event]


trusted_event = unchecked(Event)


def allocates_object(kind: EventKind) -> bool:
    """Tell whether an event has a staged object."""
    return type(kind) is PendingAllocated and kind.resource is PendingKind.OBJECT


def box_named_in(value: object) -> int | None:
    """Return the box that a tool event's arguments or outcome point to."""
    box_id = value.get("boxId") if isinstance(value, dict) else None
    return box_id if isinstance(box_id, int) else None
