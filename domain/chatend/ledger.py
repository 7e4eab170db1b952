"""Evolve: folds events into the ledger, the mutable state behind a `Chatend`.

Replay is tolerant. Only an event that cannot be given a meaning is refused here; the stricter
rules for new events are in `decide`.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, replace

from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.box_machine import next_phase
from kcode_session_history.domain.chatend.boxes import (
    BoxContent,
    BoxOwner,
    BoxState,
    CanonicalRevision,
    Dehydrated,
    Hydrated,
    Representation,
    Summarized,
)
from kcode_session_history.domain.chatend.events import (
    BoxChange,
    BoxCreated,
    Event,
    EventKind,
    PendingKind,
)
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId, PendingId
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.chatend.tool_calls import OpenCalls
from kcode_session_history.domain.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
)
from kcode_session_history.domain.json_values import FrozenList
from kcode_session_history.domain.values import unchecked

_hydrated = unchecked(Hydrated)
_dehydrated = unchecked(Dehydrated)
_revision = unchecked(CanonicalRevision)
_box_state = unchecked(BoxState)


@dataclass(slots=True)
class Box:
    """A box as the ledger keeps it. Callers get a `BoxState` snapshot instead."""

    id: BoxId
    name: str
    owner: BoxOwner
    created_time: str
    content: BoxContent
    canonical_event: EventId
    occurrences: list[EventId]
    phase: str = "hydrated"
    compact: Dehydrated | Summarized | None = None

    @property
    def active(self) -> bool:
        """Whether the box is still in the context."""
        return self.phase != "retired"

    @property
    def stale(self) -> bool:
        """Whether the content has changed since the box was dehydrated or summarized."""
        return self.compact is not None and self.compact.based_on != self.canonical_event

    def snapshot(self) -> BoxState:
        """Give the box's frozen, public form."""
        shown: Representation = self.compact or _hydrated(self.canonical_event, "hydrated")
        canonical = _revision(self.canonical_event, self.content)
        occurrences = FrozenList(self.occurrences)
        return _box_state(
            self.id, self.name, self.owner, self.id, canonical, shown, occurrences, self.active
        )


@dataclass(slots=True)
class Ledger:
    """All that a session's events add up to."""

    metadata: SessionMetadata
    events: list[Event] = field(default_factory=list)
    boxes: dict[BoxId, Box] = field(default_factory=dict)
    stale: set[BoxId] = field(default_factory=set)
    pending: dict[PendingId, PendingKind] = field(default_factory=dict)
    tool_boxes: dict[str, list[BoxId]] = field(default_factory=dict)
    layouts: dict[str, list[BoxId]] = field(default_factory=dict)
    calls: OpenCalls = field(default_factory=OpenCalls)
    submitted_tokens: dict[str, int] = field(default_factory=dict)
    receipts: list[kinds.ProviderReceipt] = field(default_factory=list)
    anchor: kinds.ProviderReceipt | None = None
    source_terminated: bool = False
    history_ingress_started: bool = False
    completed_session_object: str | None = None

    def box(self, box_id: BoxId) -> Box:
        """Get a box that must exist."""
        try:
            return self.boxes[box_id]
        except KeyError:
            raise NotFoundError(f"box {box_id} does not exist") from None

    def configure(self, kind: SessionKind, effective_context_tokens: int) -> None:
        """Change the kind and the context size."""
        # Not `replace`: it would put a channel from an old log through the rules for new values.
        self.metadata = copy(self.metadata)
        object.__setattr__(self.metadata, "kind", kind)
        object.__setattr__(self.metadata, "effective_context_tokens", effective_context_tokens)

    def branch(self, events: list[Event]) -> "Ledger":
        """Give a short-lived ledger with more events. It shares the boxes that they leave alone."""
        twin = replace(self, **{name: getattr(self, name).copy() for name in _CONTAINERS})
        twin.tool_boxes = {tool: ids.copy() for tool, ids in self.tool_boxes.items()}
        touched = {event.kind.box_id for event in events if isinstance(event.kind, BoxChange)}
        for box_id in touched & self.boxes.keys():
            box = self.boxes[box_id]
            twin.boxes[box_id] = replace(box, occurrences=box.occurrences.copy())
        evolve(twin, events)
        return twin


_CONTAINERS = (
    "events",
    "boxes",
    "stale",
    "pending",
    "layouts",
    "calls",
    "submitted_tokens",
    "receipts",
)


def evolve(ledger: Ledger, events: Iterable[Event]) -> None:
    """Apply events in order. One that has no meaning here is damage."""
    for event in events:
        kind = event.kind
        if type(kind) is BoxCreated:
            box_id, owner = event.id, kind.owner
            ledger.boxes[box_id] = Box(
                box_id, kind.name, owner, event.recorded_at, kind.content, box_id, [box_id]
            )
            if owner.tool_instance is not None:
                ledger.tool_boxes.setdefault(owner.tool_instance, []).append(box_id)
        else:
            try:
                if isinstance(kind, BoxChange):
                    _change_box(ledger, event.id, kind)
                else:
                    _note_fact(ledger, kind)
            except (ConflictError, InvalidInputError, NotFoundError) as error:
                raise CorruptionError(f"event {event.id} cannot be replayed: {error}") from None
        ledger.events.append(event)


def check_layout(layout: kinds.ToolLayoutChanged, find: Callable[[BoxId], Box]) -> None:
    """Refuse a layout unless it lists distinct, active boxes of its own tool."""
    if len(set(layout.box_ids)) != len(layout.box_ids):
        raise InvalidInputError("box_ids lists a box twice")
    for box in map(find, layout.box_ids):
        if box.owner.tool_instance != layout.tool_instance:
            raise InvalidInputError(f"box {box.id} is not owned by {layout.tool_instance!r}")
        if not box.active:
            raise ConflictError(f"cannot lay out box {box.id}: it is retired")


def _change_box(ledger: Ledger, event_id: EventId, change: BoxChange) -> None:
    box = ledger.box(change.box_id)
    box.phase = next_phase(box.id, box.phase, change.trigger)
    box.occurrences.append(event_id)
    match change:
        case kinds.CanonicalUpdated():
            box.content, box.canonical_event = change.content, event_id
        case kinds.BoxDehydrated():
            box.compact = _dehydrated(box.canonical_event, "dehydrated")
        case kinds.BoxSummarized():
            box.compact = Summarized(box.canonical_event, change.text)
        case kinds.BoxRehydrated():
            box.compact = None
        case kinds.BoxRenamed():
            box.name = change.name
    if box.stale and box.active:
        ledger.stale.add(box.id)
    else:
        ledger.stale.discard(box.id)


def _note_fact(ledger: Ledger, kind: EventKind) -> None:
    match kind:
        case kinds.ToolInvoked() | kinds.ToolCompleted():
            ledger.calls.track(kind)
        case kinds.InferenceSubmitted(raw_estimated_input_tokens=raw):
            tokens = kind.estimated_input_tokens if raw is None else raw
            ledger.submitted_tokens[kind.manifest_hash] = tokens
        case kinds.ProviderReceipt():
            ledger.receipts.append(kind)
            if kind.input_tokens is not None:
                ledger.anchor = kind
        case kinds.PendingAllocated():
            ledger.pending[kind.pending_id] = kind.resource
        case kinds.ToolLayoutChanged():
            check_layout(kind, ledger.box)
            ledger.layouts[kind.tool_instance] = list(kind.box_ids)
        case kinds.SessionConfigured():
            ledger.configure(kind.kind, kind.effective_context_tokens)
        case kinds.SourceTerminated():
            ledger.source_terminated = True
        case kinds.HistoryIngressStarted():
            ledger.history_ingress_started = True
        case kinds.SessionCompleted():
            ledger.completed_session_object = kind.session_object_id
