"""The items of OpenAI's Responses API."""

import re

from pydantic_core import to_json

from kcode_session_history.domain.messages.parts import (
    REASONING,
    ROLES,
    Call,
    Item,
    Media,
    Other,
    Part,
    Path,
    Reading,
    Result,
    Text,
    all_words,
    media_at,
    text_or_blocks,
    unknown,
    words,
)

OWN_KEYS: frozenset[str] = frozenset()
OWN_PARTS = frozenset({"input_text", "output_text", "input_image", "input_file"})
CALL_ID = re.compile(r".{1,64}")

# Calls to the API's built-in tools, which the caller answers with an item of their own kind.
_BUILT_IN_CALLS = frozenset(
    {
        "apply_patch_call",
        "clock_call",
        "computer_call",
        "local_shell_call",
        "program",
        "shell_call",
        "tool_search_call",
        "video_metadata_call",
        "video_read_call",
    }
)
_BUILT_IN_RESULTS = frozenset(
    {f"{kind}_output" for kind in _BUILT_IN_CALLS} | {"tool_search_output"}
)
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
# These steer the API, or other items point to them. As system items, `fit` leaves them alone.
_CONTROLS = frozenset(
    {
        "compaction",
        "compaction_trigger",
        "configuration_update",
        "item_reference",
        "mcp_approval_request",
        "mcp_approval_response",
        "mcp_list_tools",
    }
)


def read(item: Item) -> Reading:
    """Tell what an item holds."""
    kind, role = item.get("type") or "message", item.get("role")
    if kind == "message" and role in ROLES:
        return Reading(role, _content(item, "content"))
    # Not `match`: its patterns would treble the cost, and each item of a session comes through.
    if isinstance(key := item.get("call_id"), str):
        if kind in _RESULTS:
            return Reading("tool", [Result(key, (), _content(item, "output"))])
        if kind in _CALLS:
            freeform = kind == "custom_tool_call"
            path = ("input",) if freeform else ("arguments",)
            name, text = item.get("name"), item.get(path[0])
            if isinstance(name, str) and isinstance(text, str):
                return Reading("assistant", [Call(key, name, (), text, path, freeform)])
    if kind == "reasoning":
        return Reading("assistant", [REASONING])
    if kind == "image_generation_call" and isinstance(data := item.get("result"), str):
        return Reading("assistant", [Media("image", data=data)])
    return _read_built_in(item, unknown(item).label)


def problem(item: Item, reading: Reading) -> str | None:
    """Say why the API would refuse an item, where that is plain."""
    kind, role = item.get("type") or "message", item.get("role")
    if not isinstance(kind, str):
        return "type must be text"
    if kind == "message" and (role is not None or "id" not in item):
        if role not in ROLES:
            return f"role must be system, developer, user or assistant, not {role!r:.40}"
        return "it has no content" if item.get("content") is None else None
    if kind in _CALLS and not isinstance(reading.parts[0], Call):
        return "a call needs a call_id, a name, and its arguments as text"
    if kind in _RESULTS and not isinstance(item.get("output"), str | list):
        return "output must be text or a list"
    return None


def write(reading: Reading) -> list[Item]:
    """Say a message of another format in this one."""
    items: list[Item] = [
        {"type": "function_call_output", "call_id": part.id, "output": _input(part)}
        for part in reading.parts
        if isinstance(part, Result)
    ]
    role = "user" if reading.role == "tool" else reading.role
    if content := _input(reading) if role == "user" else all_words(reading.parts):
        items.append({"role": role, "content": content})
    return items + [
        {
            "type": "function_call",
            "call_id": part.id,
            "name": part.name,
            "arguments": part.arguments_text(),
        }
        for part in reading.parts
        if isinstance(part, Call)
    ]


def shorten(item: Item, reading: Reading, body: str) -> Item:
    """Put a short body in place of all that an item says. One with no room becomes a message."""
    part = reading.parts[0] if reading.parts else None
    if type(part) is Call and part.freeform:
        return {**item, "input": body}
    if type(part) is Call and part.portable:
        return {**item, "arguments": to_json({"note": body}).decode()}
    if type(part) is Result and part.portable:
        return {**item, "output": body}
    if (item.get("type") or "message") != "message" or "role" not in item:
        return {"role": "user" if reading.role == "tool" else reading.role, "content": body}
    if not isinstance(item.get("content"), list):
        return {**item, "content": body}
    if reading.role == "assistant":
        return {**item, "content": [{"type": "output_text", "text": body, "annotations": []}]}
    return {**item, "content": [{"type": "input_text", "text": body}]}


def join(reply: list[Item], results: list[Item], converted: bool) -> list[Item]:
    """Lay out a reply and its results. Each item stands alone."""
    return reply + results


def unlinked(item: Item) -> Item:
    """Take the ID off an item whose reasoning is not sent: by it, the API would ask for that."""
    if "id" in item and item.get("type") in _CALLS:
        return {key: value for key, value in item.items() if key != "id"}
    if "id" in item and item.get("role") == "assistant":
        phase = {"phase": item["phase"]} if "phase" in item else {}
        return {"role": "assistant", "content": all_words(read(item).parts), **phase}
    return item


def _read_built_in(item: Item, kind: str) -> Reading:
    call_id = item.get("call_id", item.get("id") if kind == "local_shell_call_output" else None)
    if isinstance(call_id, str) and kind in _BUILT_IN_CALLS:
        return Reading("assistant", [Call(call_id, kind, ())])
    if isinstance(call_id, str) and kind in _BUILT_IN_RESULTS:
        return Reading("tool", [Result(call_id, (), _content(item, "output"), portable=False)])
    if kind in _CONTROLS or item.get("role") in ("system", "developer"):
        return Reading("system", [Other(kind)])
    if kind.endswith("_output"):
        return Reading("tool", _content(item, "output") if kind in _RESULTS else [Other(kind)])
    return Reading("assistant", [Other(kind)])


def _content(item: Item, key: str) -> list[Part]:
    content = item.get(key)
    if isinstance(content, str):
        return [Text(content, (key,))]
    if isinstance(content, list):
        return [_part(part, (key, index)) for index, part in enumerate(content)]
    return [] if content is None else [_part(content, (key,))]


def _part(part: object, path: Path) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return Text(text, (*path, "text"))
        case {"type": "refusal", "refusal": str(text)}:
            return Text(text, (*path, "refusal"))
        case {"type": "input_image" | "computer_screenshot", **rest}:
            return media_at("image", rest.get("image_url"))
        case {"type": "input_file", **rest}:
            source = rest.get("file_data") or rest.get("file_url")
            return media_at("file", source, rest.get("filename"))
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return Media("audio", data=data)
    return unknown(part)


def _input(whole: Reading | Result) -> str | list[Item]:
    blocks: list[Item] = []
    for part in whole.parts:
        if isinstance(part, Media) and part.kind == "image" and part.address:
            blocks.append({"type": "input_image", "image_url": part.address, "detail": "auto"})
        elif isinstance(part, Media) and part.kind == "file" and part.data:
            name = part.name or "file"
            blocks.append({"type": "input_file", "filename": name, "file_data": part.address})
        elif isinstance(part, Media) and part.kind == "file" and part.url.startswith("http"):
            blocks.append({"type": "input_file", "file_url": part.url})
        elif text := words(part):
            blocks.append({"type": "input_text", "text": text})
    return text_or_blocks(blocks)
