"""How a conversation lies in a session.

Each entry is a note with its message's skeleton and the IDs of the boxes that hold its items.
Each version of the record is a note too, and the last one wins. The active boxes are the items of
the current branch, followed by any that `FitHistory` has added for a run that is not yet saved.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_core import to_json, to_jsonable_python

from kcode_session_history.adapters.pydantic_ai import _skeletons
from kcode_session_history.adapters.pydantic_ai._skeletons import FORMAT, Json
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.aggregate import Chatend
from kcode_session_history.domain.chatend.decide import Draft
from kcode_session_history.domain.chatend.events import BoxCreated, Note
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.checks import adapter, describe
from kcode_session_history.domain.errors import NotFoundError, UnsupportedFormatError
from kcode_session_history.domain.messages import packing
from kcode_session_history.domain.messages.adding import (
    add_messages,
    pop_messages,
    require_messages,
)

T = TypeVar("T")

FRAMEWORK = "pydantic-ai"
_ENTRY, _RECORD = "pydantic_ai.entry", "pydantic_ai.record"


class UnknownEntryError(NotFoundError, KeyError):
    """No conversation has an entry. Pydantic AI's own store raises a `KeyError` too."""


class Entry(NamedTuple):
    """A `ConversationEntry`, taken apart."""

    id: str
    parent_id: str | None
    skeleton: Json
    items: list[Json]


def taken_apart(entries: Sequence[ConversationEntry]) -> list[Entry]:
    """Prepare entries for a log."""
    messages = _skeletons.as_json([entry.message for entry in entries])
    pairs = zip(entries, messages, strict=True)
    return [
        Entry(entry.id, entry.parent_id, *_skeletons.split(message)) for entry, message in pairs
    ]


def put_together(entries: Sequence[Entry]) -> list[ConversationEntry]:
    """Give new objects, which the caller may change."""
    joined = [_skeletons.join(entry.skeleton, entry.items) for entry in entries]
    pairs = zip(entries, _parse(ModelMessagesTypeAdapter, joined), strict=True)
    return [ConversationEntry(id=it.id, parent_id=it.parent_id, message=new) for it, new in pairs]


def read_record(session: Session) -> ConversationRecord | None:
    """Get a session's record, unless it has none or was deleted."""
    kinds = (event.kind for event in reversed(session.state.events))
    value = next((it.value for it in kinds if type(it) is Note and it.label == _RECORD), None)
    return None if value is None else _parse(adapter(ConversationRecord), value)


def note_record(draft: Draft, record: ConversationRecord | None) -> None:
    """Replace the record, or delete it."""
    draft.add(Note(label=_RECORD, value=to_jsonable_python(record, bytes_mode="base64")))


class Log:
    """An index of one session's entries, which takes in only the events that are new."""

    def __init__(self, state: Chatend) -> None:
        self.entries: dict[str, Entry] = {}
        self._state = state
        self._items: dict[BoxId, Json] = {}
        self._seen = 0

    @classmethod
    def of(cls, session: Session) -> "Log":
        """Give a handle's index, up to date."""
        log = _logs.get(session) or _logs.setdefault(session, cls(session.state))
        for event in session.state.events[log._seen :]:
            if type(event.kind) is Note and event.kind.label == _ENTRY:
                log._index(event.kind.value)
            log._seen = event.id
        return log

    def item(self, box_id: BoxId) -> Json:
        """Give the item that a box was made from, however the box is shown now."""
        if box_id not in self._items:
            created = self._state.events[box_id - 1].kind
            assert isinstance(created, BoxCreated)
            record = packing.record_of(created.content)
            assert record is not None
            self._items[box_id] = packing.unpack(created.content.text, record)[1]
        return self._items[box_id]

    def history(
        self, head_id: str | None, limit: int | None = None, new: Sequence[Entry] = ()
    ) -> list[Entry]:
        """List the entries that lead to one, or the last few. They may be among `new`."""
        coming = {entry.id: entry for entry in new}
        found: list[Entry] = []
        while head_id is not None and len(found) != limit:
            entry = self.entries.get(head_id) or coming.pop(head_id, None)
            if entry is None:
                raise UnknownEntryError(head_id)
            found.append(entry)
            head_id = entry.parent_id
        return found[::-1]

    def move_to(self, draft: Draft, history: Sequence[Entry]) -> None:
        """Make a history the active boxes, and note those of its entries that are new."""
        boxes = iter(self._activate(draft, [item for entry in history for item in entry.items]))
        first_with: dict[str, str] = {}
        for entry in history:
            own, skeleton = list(islice(boxes, len(entry.items))), entry.skeleton
            # Every request repeats its instructions, which can be long.
            text = skeleton.get("instructions")
            first = first_with.setdefault(text, entry.id) if text else entry.id
            if entry.id not in self.entries:
                note: Json = {"id": entry.id, "parentId": entry.parent_id, "boxes": own}
                if first != entry.id:
                    note["instructionsOf"], skeleton = first, skeleton | {"instructions": None}
                draft.add(Note(label=_ENTRY, value=note | {"message": skeleton}))

    def show(self, draft: Draft, head_id: str | None, items: Sequence[Json]) -> list[BoxId]:
        """Give an active box for each item of a request. Those not yet saved go at the end."""
        wanted = [item for entry in self.history(head_id) for item in entry.items]
        unused: dict[bytes, deque[int]] = defaultdict(deque)
        for place, item in enumerate(wanted):
            unused[to_json(item)].append(place)
        places = []
        for item in items:
            if alike := unused[to_json(item)]:
                places.append(alike.popleft())
            else:
                places.append(len(wanted))
                wanted.append(item)
        boxes = self._activate(draft, wanted)
        return [boxes[place] for place in places]

    def _index(self, note: Json) -> None:
        skeleton, items = note["message"], [self.item(box_id) for box_id in note["boxes"]]
        if first := note.get("instructionsOf"):
            skeleton = skeleton | {"instructions": self.entries[first].skeleton["instructions"]}
        self.entries[note["id"]] = Entry(note["id"], note["parentId"], skeleton, items)

    def _activate(self, draft: Draft, items: list[Json]) -> list[BoxId]:
        """Make the active boxes hold these items, keeping as many of the first as already do."""
        active, kept = self._state.stored_message_ids(), 0
        while kept < min(len(active), len(items)) and self.item(active[kept]) == items[kept]:
            kept += 1
        pop_messages(draft, len(active) - kept)
        new = require_messages(items[kept:])
        return active[:kept] + add_messages(draft, new, FORMAT, strict=False)


_logs: WeakKeyDictionary[Session, Log] = WeakKeyDictionary()


def _parse(kind: TypeAdapter[T], value: object) -> T:
    try:
        return kind.validate_json(to_json(value))
    except ValidationError as error:
        raise UnsupportedFormatError(
            f"this release of Pydantic AI cannot read the conversation: {describe(error)}"
        ) from None
