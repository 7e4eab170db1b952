"""Decide: turns a caller's wish into a valid batch of events, without changing any state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from kcode_session_history.domain.chatend import events as kinds
from kcode_session_history.domain.chatend.box_table import Box
from kcode_session_history.domain.chatend.boxes import (
    BoxContent,
    BoxOwner,
    BoxRepresentation,
    Summarized,
    as_content,
)
from kcode_session_history.domain.chatend.custom import CustomEvent
from kcode_session_history.domain.chatend.events import Event, EventKind, PendingKind, trusted_event
from kcode_session_history.domain.chatend.identifiers import BoxId, EventId, PendingId
from kcode_session_history.domain.chatend.ledger import Ledger, View, check_layout
from kcode_session_history.domain.chatend.objects import NewObject, ObjectAccess, encoded
from kcode_session_history.domain.chatend.views.folds import Folds
from kcode_session_history.domain.checks import (
    adapter,
    check_storable,
    coerce,
    require_count,
    require_filled,
    require_list,
    require_mapping,
    require_text,
)
from kcode_session_history.domain.errors import ConflictError, InvalidInputError, NotFoundError
from kcode_session_history.domain.machines import LogMachine, advance, next_box_phase
from kcode_session_history.domain.values import unchecked

V = TypeVar("V", bound=View)

_box_created = unchecked(kinds.BoxCreated)
_box_dehydrated = unchecked(kinds.BoxDehydrated)


class Draft:
    """A batch under construction. Each event is checked against the ledger and those before it."""

    __slots__ = (
        "_contents",
        "_phases",
        "_result",
        "_stage",
        "_views",
        "calls",
        "events",
        "ledger",
        "objects",
        "recorded_at",
    )

    def __init__(self, ledger: Ledger, recorded_at: str) -> None:
        self.ledger = ledger
        self.recorded_at = recorded_at
        self.events: list[Event] = []
        self.calls = ledger.calls
        self._phases: dict[BoxId, str] = {}
        self._contents: dict[BoxId, BoxContent] = {}
        self._stage: str | None = None
        self._result = ledger
        self._views: dict[type, Any] = {}
        self.objects: dict[EventId, NewObject] = {}
        """The data of the objects that the batch allocates."""

    @property
    def next_id(self) -> EventId:
        """The ID that the next event gets."""
        return self.ledger.length + len(self.events) + 1

    def result(self) -> Ledger:
        """Return the state that the batch so far leads to, for decisions that need a view of it."""
        if new := self.events[self._result.length - self.ledger.length :]:
            self._result = self._result.branch(new)
            if self.objects:
                self._result.objects = _DraftObjects(self.objects, self.ledger.objects)
        return self._result

    def rewound(self, count: int) -> "Draft":
        """Return a draft with only the first events of this one."""
        draft = Draft(self.ledger, self.recorded_at)
        for event in self.events[:count]:
            if event.id in self.objects:
                draft.add_object(self.objects[event.id], event.recorded_at)
            else:
                draft.add(event.kind, event.recorded_at)
        return draft

    def view(self, kind: type[V]) -> V:
        """Return a view with the batch so far. It must be one that reads nothing but events."""
        if not self.events:
            return self.ledger.view(kind)
        if kind not in self._views:
            self._views[kind] = self.ledger.view(kind).branch(self.ledger)
        view: V = self._views[kind]
        view.apply(self.events[view.position - self.ledger.length :])
        view.position = self.next_id - 1
        return view

    def add_object(self, new: NewObject, recorded_at: str | None = None) -> PendingId:
        """Add an object whose data is stored with the batch."""
        time = self.recorded_at if recorded_at is None else recorded_at
        event_id = self._add(kinds.PendingAllocated(resource=PendingKind.OBJECT), time)
        self.objects[event_id] = new
        return PendingId.from_event(event_id)

    def add(self, kind: EventKind | CustomEvent, recorded_at: str | None = None) -> EventId:
        """Add any event but an object's allocation."""
        kind = _as_kind(kind)
        if kinds.allocates_object(kind):
            raise InvalidInputError("only stage_object allocates objects")
        time = self.recorded_at if recorded_at is None else recorded_at
        if not isinstance(kind, kinds.BoxCreated):
            return self._add(kind, time)
        if kind.box_id not in (0, self.next_id):
            raise InvalidInputError(f"box_id must be {self.next_id}, the ID of its event")
        return self._create(kind.name, kind.owner, kind.content, time)

    def add_checked(
        self, kind: kinds.ToolInvoked | kinds.ToolCompleted | kinds.ProviderReceipt | kinds.Note
    ) -> EventId:
        """Add an event that was built only from values that are known to be storable."""
        return self._admit(kind, self.recorded_at)

    def add_events(
        self, events: Iterable[Event], objects: Mapping[EventId, NewObject] | None = None
    ) -> None:
        """Add whole events, which must be numbered from `next_id`, and their objects."""
        given = require_list(events, "events")
        if not given:
            raise InvalidInputError("events must hold at least one event")
        for event in (coerce(Event, item) for item in given):
            if event.id != self.next_id:
                raise InvalidInputError(f"event {event.id} should have the ID {self.next_id}")
            time = require_text(event.recorded_at, "recorded_at")
            if objects and event.id in objects and kinds.allocates_object(event.kind):
                self.add_object(objects[event.id], time)
            else:
                self.add(event.kind, time)

    def create_box(self, name: str, owner: BoxOwner, content: BoxContent | str) -> BoxId:
        """Add a new box."""
        return self._create(name, owner, content, self.recorded_at)

    def update_box(self, box_id: BoxId, content: BoxContent | str) -> EventId | None:
        """Replace a box's content, unless it is the same."""
        update = kinds.CanonicalUpdated(box_id=box_id, content=as_content(content))
        box = self.box(box_id)
        if box.active and box.content.same_as(update.content):
            return None
        return self.add(update)

    def dehydrate_boxes(self, box_ids: Iterable[BoxId], by_fit: bool = False) -> list[EventId]:
        """Hide each box."""
        given = [require_count(item, "a box ID") for item in require_list(box_ids, "box_ids")]
        if len(set(given)) != len(given):
            raise InvalidInputError("box_ids lists a box twice")
        # Not through `add`: thousands go at once, and there is nothing in them to validate.
        added = list(range(self.next_id, self.next_id + len(given)))
        for event_id, box_id in zip(added, given, strict=True):
            change = _box_dehydrated(type="box_dehydrated", box_id=box_id, by_fit=by_fit)
            self._move(change)
            self.events.append(trusted_event(event_id, self.recorded_at, change))
        return added

    def apply_representations(self, desired: Mapping[BoxId, BoxRepresentation]) -> list[EventId]:
        """Show each box as desired, in ascending order, skipping those that already are."""
        box_ids = [require_count(key, "a box ID") for key in require_mapping(desired, "desired")]
        added, shown = [], self.result().view(Folds).shown
        for box_id in sorted(box_ids):
            box, wish = self.box(box_id), coerce(BoxRepresentation, desired[box_id])
            summary = box.compact.text if isinstance(box.compact, Summarized) else None
            if (box.phase, summary) != (wish.kind, wish.text) or box_id not in shown:
                added.append(self.add(_change_to(box_id, wish)))
        return added

    def allocate(self, resource: PendingKind, transport: object = None) -> PendingId:
        """Add a pending node or object."""
        allocation = kinds.PendingAllocated(resource=resource, transport=transport)
        return PendingId.from_event(self._add(allocation, self.recorded_at))

    def box(self, box_id: BoxId) -> Box:
        """Get a box with the phase and the content that the batch so far leaves it."""
        index = box_id - self.ledger.length - 1
        new = self.events[index].kind if 0 <= index < len(self.events) else None
        if isinstance(new, kinds.BoxCreated):
            box = _sketch(box_id, new.name, new.owner, new.content, "hydrated")
        else:
            box = self.ledger.box(box_id)
        if box_id not in self._phases:
            return box
        content = self._contents.get(box_id, box.content)
        return _sketch(box_id, box.name, box.owner, content, self._phases[box_id])

    def _create(
        self, name: str, owner: BoxOwner, content: BoxContent | str, recorded_at: str
    ) -> BoxId:
        if type(owner) is not BoxOwner or owner.kind == "tool":
            check_storable(owner := coerce(BoxOwner, owner), "owner.")
        box_id = self.next_id
        self.events.append(
            box_creation(box_id, recorded_at, _name(name), owner, as_content(content))
        )
        return box_id

    def _add(self, kind: EventKind, recorded_at: str) -> EventId:
        check_storable(kind)
        return self._admit(kind, recorded_at)

    def _admit(self, kind: EventKind, recorded_at: str) -> EventId:
        event_id = self.next_id
        match kind:
            case kinds.BoxChange():
                self._admit_change(kind)
            case kinds.ToolInvoked() | kinds.ToolCompleted():
                self._admit_call(kind)
            case kinds.PendingAllocated():
                expected = PendingId.from_event(event_id)
                if kind.pending_id not in ("", expected):
                    raise InvalidInputError(f"pending_id must be {expected}, after its event")
                kind = replace(kind, pending_id=expected)
            case kinds.ToolLayoutChanged():
                check_layout(kind, self.box)
            case kinds.SessionConfigured():
                require_count(kind.effective_context_tokens, "effective_context_tokens", 1)
            case kinds.SourceTerminated():
                self._advance_stage("terminate_source")
            case kinds.HistoryIngressStarted():
                self._advance_stage("start_ingress")
        self.events.append(trusted_event(event_id, recorded_at, kind))
        return event_id

    def _advance_stage(self, trigger: str) -> None:
        stage = advance(LogMachine, self._stage or self.ledger.stage, trigger)
        if stage is None:
            raise ConflictError("history ingress cannot start before the source terminates")
        self._stage = stage

    def _admit_change(self, change: kinds.BoxChange) -> None:
        self._move(change)
        match change:
            case kinds.CanonicalUpdated():
                self._contents[change.box_id] = change.content
            case kinds.BoxRenamed():
                _name(change.name)
            case kinds.BoxSummarized():
                require_filled(change.text, "a summary")

    def _move(self, change: kinds.BoxChange) -> None:
        """Take a box through its machine. The ledger's own box is left alone."""
        box = self.box(change.box_id)
        self._phases[box.id] = next_box_phase(box.id, box.phase, change.trigger)

    def _admit_call(self, kind: kinds.ToolInvoked | kinds.ToolCompleted) -> None:
        if refusal := self.calls.refusal(kind):
            raise refusal
        if self.calls is self.ledger.calls:
            self.calls = self.calls.copy()
        self.calls.track(kind)


@dataclass(frozen=True)
class _DraftObjects:
    """Reads the objects of a batch that is not stored yet, and the session's others."""

    new: Mapping[EventId, NewObject]
    stored: ObjectAccess | None

    def describe(self, name: PendingId) -> tuple[str, int]:
        if new := self.new.get(name.number):
            return new.media_type, len(new.data)
        return self._stored(name).describe(name)

    def as_text(self, name: PendingId, *, is_base64: bool) -> str:
        if new := self.new.get(name.number):
            return encoded(new.data, is_base64=is_base64)
        return self._stored(name).as_text(name, is_base64=is_base64)

    def _stored(self, name: PendingId) -> ObjectAccess:
        if self.stored is None:
            raise NotFoundError(f"this state cannot reach the object {name}")
        return self.stored


def box_creation(
    box_id: BoxId, recorded_at: str, name: str, owner: BoxOwner, content: BoxContent
) -> Event:
    """Return the event that creates a box, from parts that have been checked."""
    kind = _box_created(type="box_created", box_id=box_id, name=name, owner=owner, content=content)
    return trusted_event(box_id, recorded_at, kind)


def _sketch(box_id: BoxId, name: str, owner: BoxOwner, content: BoxContent, phase: str) -> Box:
    """Make a box with only what decisions read: it has no time and no history."""
    return Box(box_id, name, owner, "", content, box_id, [], phase)


def _as_kind(given: object) -> EventKind:
    if type(given) in kinds.EVENT_KINDS:
        return cast(EventKind, given)
    if isinstance(given, CustomEvent):
        return given.to_note()
    kind: EventKind = adapter(EventKind).validate_python(given)
    if type(kind) not in kinds.EVENT_KINDS:
        # It would replay as its base class, without whatever it adds.
        raise InvalidInputError(f"{type(kind).__name__} is not one of the kinds of event")
    return kind


def _name(given: str) -> str:
    if type(given) is str and given.isprintable() and given.strip():
        return given
    name = require_filled(given, "name")
    # A line break would let a name end its header and forge another.
    if name.splitlines() != [name]:
        raise InvalidInputError("name must not have a line break")
    return name


def _change_to(box_id: BoxId, wish: BoxRepresentation) -> EventKind:
    if wish.text is not None:
        return kinds.BoxSummarized(box_id=box_id, text=wish.text)
    if wish.kind == "dehydrated":
        return kinds.BoxDehydrated(box_id=box_id)
    return kinds.BoxRehydrated(box_id=box_id)
