"""The ledger: the mutable state inside a `Chatend`, and the fold that builds it from events.

Replay is tolerant. It refuses only an event that cannot be given a meaning. The stricter rules for
new events are in `decide`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from threading import RLock
from typing import Any, Self, TypeVar

from kcode_session_history.domain.chatend import events as kinds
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
from kcode_session_history.domain.chatend.cost import Pricing
from kcode_session_history.domain.chatend.events import BoxChange, BoxCreated, Event, PendingKind
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId, PendingId
from kcode_session_history.domain.chatend.metadata import SessionKind, SessionMetadata
from kcode_session_history.domain.chatend.objects import ObjectAccess
from kcode_session_history.domain.chatend.tool_calls import OpenCalls
from kcode_session_history.domain.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
)
from kcode_session_history.domain.json_values import FrozenList
from kcode_session_history.domain.machines import next_box_phase
from kcode_session_history.domain.values import unchecked

V = TypeVar("V", bound="View")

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
    hidden_by_fit: bool = False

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


class View(ABC):
    """Something that is derived from one ledger's events. Get one with `Ledger.view`."""

    def __init__(self, ledger: "Ledger") -> None:
        self.ledger = ledger
        self.position = 0
        """The number of events that the view has taken in."""

    @abstractmethod
    def apply(self, events: list[Event]) -> None:
        """Take in the events after `position`. The ledger has applied them already."""

    def branch(self, ledger: "Ledger") -> Self:
        """Copy this view for a branch of its ledger. The containers' members are shared."""
        twin = copy(self)
        vars(twin).update(_containers_of(self), ledger=ledger)
        return twin


@dataclass(eq=False)
class Ledger:
    """What a session's events add up to. Hold `lock` to read it while another thread writes."""

    initial_metadata: SessionMetadata
    pricing: Pricing = field(default_factory=Pricing)
    objects: ObjectAccess | None = None
    """Reads the session's objects, unless the ledger is detached from any store."""
    metadata: SessionMetadata = field(init=False)
    events: list[Event] = field(default_factory=list)
    boxes: dict[BoxId, Box] = field(default_factory=dict)
    stale: set[BoxId] = field(default_factory=set)
    pending: dict[PendingId, PendingKind] = field(default_factory=dict)
    tool_boxes: dict[str, list[BoxId]] = field(default_factory=dict)
    layouts: dict[str, list[BoxId]] = field(default_factory=dict)
    calls: OpenCalls = field(default_factory=OpenCalls)
    submitted_tokens: dict[str, int] = field(default_factory=dict)
    anchor: kinds.ProviderReceipt | None = None
    """The newest receipt that counted its input. Token estimates are calibrated by it."""
    source_terminated: bool = False
    history_ingress_started: bool = False
    completed_session_object: str | None = None
    commit: Event | None = None
    """The newest record of a commit to the outside database."""
    views: dict[type, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.metadata = self.initial_metadata
        self.lock = RLock()

    @property
    def length(self) -> int:
        """The number of events."""
        return len(self.events)

    @property
    def stage(self) -> str:
        """The state of the `LogMachine`, if the log is not sealed."""
        if not self.source_terminated:
            return "live"
        return "in_ingress" if self.history_ingress_started else "source_ended"

    def apply(self, events: Iterable[Event]) -> Self:
        """Fold in events that are already stored. One that has no meaning here is damage."""
        with self.lock:
            before = len(self.events), self.metadata
            try:
                _evolve(self, events)
            except CorruptionError:
                raise
            except BaseException:  # An event may be half applied.
                length, metadata = before
                vars(self).update(vars(self.at(length)), lock=self.lock, metadata=metadata)
                raise
        return self

    def forget_views(self) -> None:
        """Drop the views, after an exception that may have left one half updated."""
        with self.lock:
            self.views = {}

    def view(self, kind: type[V]) -> V:
        """Return a view that is up to date. A view does no work until somebody asks for it."""
        with self.lock:
            # It is taken out meanwhile, so that an exception leaves no half-updated view behind.
            view: V = self.views.pop(kind, None) or kind(self)
            if view.position < len(self.events):
                view.apply(self.events[view.position :])
                view.position = len(self.events)
            self.views[kind] = view
            return view

    def at(self, length: int) -> "Ledger":
        """Replay the first events into a new ledger."""
        return Ledger(self.initial_metadata, self.pricing, self.objects).apply(self.events[:length])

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
        """Return a ledger with more events. It is valid only until this one changes."""
        with self.lock:
            twin = copy(self)
            vars(twin).update(_containers_of(self), calls=self.calls.copy())
            twin.tool_boxes = {tool: ids.copy() for tool, ids in self.tool_boxes.items()}
            twin.views = {kind: self.view(kind).branch(twin) for kind in list(self.views)}
            touched = {event.kind.box_id for event in events if isinstance(event.kind, BoxChange)}
            for box_id in touched & self.boxes.keys():
                box = self.boxes[box_id]
                twin.boxes[box_id] = replace(box, occurrences=box.occurrences.copy())
            return twin.apply(events)


def _containers_of(owner: object) -> dict[str, Any]:
    """Copy the attributes that are lists, dicts or sets."""
    return {name: it.copy() for name, it in vars(owner).items() if type(it) in (list, dict, set)}


def _evolve(ledger: Ledger, events: Iterable[Event]) -> None:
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
                    _apply_other(ledger, event)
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
    box.phase = next_box_phase(box.id, box.phase, change.trigger)
    box.occurrences.append(event_id)
    match change:
        case kinds.CanonicalUpdated():
            box.content, box.canonical_event = change.content, event_id
        case kinds.BoxDehydrated():
            box.compact = _dehydrated(box.canonical_event, "dehydrated")
            box.hidden_by_fit = change.by_fit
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


def _apply_other(ledger: Ledger, event: Event) -> None:
    match kind := event.kind:
        case kinds.ToolInvoked() | kinds.ToolCompleted():
            ledger.calls.track(kind)
        case kinds.InferenceSubmitted(raw_estimated_input_tokens=raw):
            tokens = kind.estimated_input_tokens if raw is None else raw
            ledger.submitted_tokens[kind.manifest_hash] = tokens
        case kinds.ProviderReceipt() if kind.input_tokens is not None:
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
        case kinds.KwebCommitted():
            ledger.commit = event
        case kinds.SessionCompleted():
            ledger.completed_session_object = kind.session_object_id
