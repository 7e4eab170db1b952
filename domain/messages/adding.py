"""Decide: turns messages into boxes and tool events."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from kcode_session_history.domain.chatend.boxes import BoxOwner, trusted_content
from kcode_session_history.domain.chatend.decide import Draft, trusted_box_created
from kcode_session_history.domain.chatend.events import (
    BoxRetired,
    ToolCompleted,
    ToolInvoked,
    trusted_event,
)
from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.checks import require_count, require_filled, require_list
from kcode_session_history.domain.errors import ConflictError, InvalidInputError
from kcode_session_history.domain.json_values import MAX_DEPTH, FrozenDict, freeze
from kcode_session_history.domain.messages import packing
from kcode_session_history.domain.messages.entries import Entry
from kcode_session_history.domain.messages.formats import dialects
from kcode_session_history.domain.messages.parts import Call, Reading, Result
from kcode_session_history.domain.messages.transcript import TOOL_INSTANCE, Transcript
from kcode_session_history.domain.values import NOTHING

_BOXES = {
    "system": ("System message", BoxOwner.SYSTEM),
    "developer": ("Developer message", BoxOwner.SYSTEM),
    "user": ("User message", BoxOwner.USER),
    "assistant": ("Assistant message", BoxOwner.KENNEDY),
}


def as_json(given: object, field: str) -> Any:
    """Take JSON in which an SDK's objects may stand for any part."""
    try:
        return freeze(given, field)
    except InvalidInputError:
        return freeze(_dumped(given, MAX_DEPTH), field)


def require_messages(messages: Iterable[object]) -> list[Any]:
    """Take a list of messages as JSON."""
    if isinstance(messages, BaseModel):
        raise InvalidInputError(f"messages must be a list, not {type(messages).__name__}")
    given = require_list(messages, "messages")
    return [as_json(message, f"messages[{index}]") for index, message in enumerate(given)]


def add_messages(
    draft: Draft, items: list[Any], format: str, *, strict: bool = True, pinned: bool = False
) -> list[BoxId]:
    """Add a box for each message. A refusal names the message by its index."""
    format = dialects.require_format(format) if strict else require_filled(format, "format")
    box_ids = []
    for index, item in enumerate(items):
        try:
            box_ids.append(add_message(draft, item, format, strict=strict, pinned=pinned))
        except (InvalidInputError, ConflictError) as error:
            raise type(error)(f"messages[{index}]: {error}") from None
    return box_ids


def add_message(
    draft: Draft, item: Any, format: str, *, strict: bool = True, pinned: bool = False
) -> BoxId:
    """Add the box of a message from `as_json`, then an event for each call that it touches."""
    reading = dialects.read(item, format)
    if strict and (problem := dialects.problem(item, format, reading)):
        raise InvalidInputError(problem)
    text, record = packing.pack(item, format, reading)
    metadata = {packing.KEY: record, "pinned": True} if pinned else {packing.KEY: record}
    # Every piece of it has been checked, and a second walk would double the cost of a turn.
    content = trusted_content(text, NOTHING, FrozenDict(metadata))
    box_id = draft.next_id
    created = trusted_box_created("box_created", box_id, *_box_for(reading, box_id), content)
    draft.events.append(trusted_event(box_id, draft.recorded_at, created))
    for part in reading.parts:
        if isinstance(part, Call):
            if strict or part.id not in draft.calls.identified:
                _open(draft, part, box_id)
        elif isinstance(part, Result):
            if call := draft.calls.identified.get(part.id):
                _close(draft, call, {"ok": part.ok, "boxId": box_id})
            elif strict:
                raise ConflictError(
                    f"tool call {part.id!r:.80} is not open: it was never made, or has its result"
                )
    return box_id


def pop_messages(draft: Draft, count: int | None) -> list[Any]:
    """Retire the newest messages. Their open calls close, and the calls that they answered open."""
    count = None if count is None else require_count(count, "count")
    with (ledger := draft.result()).lock:
        transcript = ledger.view(Transcript)
        popped = {box_id: transcript.entries[box_id] for box_id in transcript.box_ids(count)}
        for box_id in popped:
            draft.add(BoxRetired(box_id=box_id))
        for call in draft.calls.all():
            match call.tool_instance == TOOL_INSTANCE and call.arguments:
                case {"boxId": int(box_id)} if box_id in popped:
                    _close(draft, call, {"ok": False, "boxId": box_id, "retired": True})
        _reopen_calls(draft, transcript, popped)
        return transcript.items(count)


def _reopen_calls(draft: Draft, transcript: Transcript, popped: Mapping[BoxId, Entry]) -> None:
    unanswered: set[str] = set()
    oldest = min(popped, default=draft.next_id)
    for entry in reversed(transcript.entries.values()):
        if entry.box_id < oldest and not unanswered:
            return
        stays = entry.box_id not in popped
        for part in entry.halves:
            if isinstance(part, Result) and not stays:
                unanswered.add(part.id)
            elif part.id in unanswered:
                unanswered.remove(part.id)
                if stays and isinstance(part, Call) and part.id not in draft.calls.identified:
                    _open(draft, part, entry.box_id)


def _box_for(reading: Reading, box_id: BoxId) -> tuple[str, BoxOwner]:
    if reading.role == "tool":
        return "Tool result", BoxOwner.tool(TOOL_INSTANCE, str(box_id))
    return _BOXES[reading.role]


def _open(draft: Draft, call: Call, box_id: BoxId) -> None:
    draft.add(
        ToolInvoked(
            tool_instance=TOOL_INSTANCE,
            tool_name=call.name,
            arguments={"boxId": box_id},
            invocation_id=call.id,
        )
    )


def _close(draft: Draft, call: ToolInvoked, outcome: Mapping[str, object]) -> None:
    draft.add(
        ToolCompleted(
            tool_instance=call.tool_instance,
            tool_name=call.tool_name,
            outcome=outcome,
            invocation_id=call.invocation_id,
        )
    )


def _dumped(value: Any, levels_left: int) -> object:
    """Turn an SDK's objects into the JSON that the SDK itself would send."""
    if isinstance(value, BaseModel):
        if callable(to_param := getattr(value, "to_param", None)):
            return _dumped(to_param(), levels_left - 1)
        hidden = getattr(value, "__api_exclude__", None)
        return value.model_dump(
            mode="json", by_alias=True, exclude_unset=True, exclude=hidden, warnings=False
        )
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if levels_left > 0 and isinstance(value, Mapping):
        return {key: _dumped(item, levels_left - 1) for key, item in value.items()}
    if levels_left > 0 and isinstance(value, list | tuple):
        return [_dumped(item, levels_left - 1) for item in value]
    return value
