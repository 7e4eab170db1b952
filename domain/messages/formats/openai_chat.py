"""The messages of OpenAI's Chat Completions API."""

import re
from functools import reduce
from typing import Any

from kcode_session_history.domain.messages.parts import (
    ROLES,
    Call,
    Item,
    Media,
    Part,
    Path,
    Reading,
    Result,
    Text,
    all_words,
    media_at,
    replaced,
    text_or_blocks,
    unknown,
    words,
)

OWN_KEYS = frozenset({"tool_calls", "tool_call_id", "function_call"})
OWN_PARTS = frozenset({"image_url", "file"})
CALL_ID = re.compile(r".{1,40}")
# The older function calls have no ID, so their name pairs them.
_BY_NAME = "function:"


def read(item: Item) -> Reading:
    """Tell what a message holds."""
    role, parts = item.get("role"), _content(item.get("content"))
    if role == "assistant":
        if isinstance(refusal := item.get("refusal"), str):
            parts.append(Text(refusal, ("refusal",)))
        if isinstance(calls := item.get("tool_calls"), list):
            parts += [_call(call, ("tool_calls", index)) for index, call in enumerate(calls)]
        match item.get("function_call"):
            case {"name": str(name), "arguments": str(text)}:
                path = ("function_call",)
                parts.append(Call(_BY_NAME + name, name, path, text, (*path, "arguments")))
    elif role == "tool" and isinstance(call_id := item.get("tool_call_id"), str):
        return Reading("tool", [Result(call_id, (), parts)])
    elif role == "function" and isinstance(function := item.get("name"), str):
        return Reading("tool", [Result(_BY_NAME + function, (), parts)])
    return Reading(role if role in ROLES else "user", parts)


def problem(item: Item, reading: Reading) -> str | None:
    """Say why the API would refuse a message, where that is plain."""
    role, calls = item.get("role"), item.get("tool_calls") or []
    if role not in (*ROLES, "tool", "function"):
        return f"role must be system, developer, user, assistant or tool, not {role!r:.40}"
    if role in ("tool", "function") and reading.role != "tool":
        return "a tool result needs a tool_call_id" if role == "tool" else "it needs a name"
    if item.get("content") is None and role not in ("assistant", "function"):
        return "it has no content"
    if not isinstance(calls, list) or any(type(_call(call, ())) is not Call for call in calls):
        return "each of tool_calls needs an id, and a function with a name and arguments as text"
    return None


def write(reading: Reading) -> list[Item]:
    """Say a message of another format in this one."""
    items = [
        {"role": "tool", "tool_call_id": part.id, "content": all_words(part.parts)}
        for part in reading.parts
        if isinstance(part, Result) and part.portable
    ]
    role = "user" if reading.role == "tool" else reading.role
    content = all_words(reading.parts) if role != "user" else _user_content(reading)
    calls = [
        {
            "id": part.id,
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments_text()},
        }
        for part in reading.parts
        if isinstance(part, Call) and part.portable
    ]
    if calls:
        return [{"role": role, "content": content or None, "tool_calls": calls}]
    return [*items, {"role": role, "content": content}] if content else [*items]


def shorten(item: Item, reading: Reading, body: str) -> Item:
    """Put a short body in place of all that a message says. Its calls keep their IDs."""
    short = {**item, "content": body}
    for key in ("refusal", "audio", "annotations", "reasoning", "reasoning_content"):
        short.pop(key, None)
    for part in reading.parts:
        if isinstance(part, Call) and part.arguments_path:
            short = replaced(short, part.arguments_path, "" if part.freeform else "{}")
    return short


def join(reply: list[Item], results: list[Item], converted: bool) -> list[Item]:
    """Lay out a reply and its results: one message has all the calls, and results come next."""
    start = 0 if converted else next((n for n, m in enumerate(reply) if m.get("tool_calls")), -1)
    results = sorted(results, key=lambda item: item.get("role") == "user")
    return [*reply[:start], reduce(_merged, reply[start:]), *results]


def _merged(first: Item, second: Item) -> Item:
    text = all_words(part for item in (first, second) for part in _content(item.get("content")))
    calls = [call for item in (first, second) for call in _list(item.get("tool_calls"))]
    return {**first, "content": text or None} | ({"tool_calls": calls} if calls else {})


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _content(content: object) -> list[Part]:
    if isinstance(content, str):
        return [Text(content, ("content",))]
    return [_part(part, ("content", index)) for index, part in enumerate(_list(content))]


def _part(part: object, path: Path) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return Text(text, (*path, "text"))
        case {"type": "refusal", "refusal": str(text)}:
            return Text(text, (*path, "refusal"))
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return media_at("image", url)
        case {"type": "file", "file": dict(file)}:
            return media_at("file", file.get("file_data"), file.get("filename"))
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return Media("audio", data=data)
    return unknown(part)


def _call(call: object, path: Path) -> Part:
    match call:
        case {"id": str(call_id), "function": {"name": str(name), "arguments": str(text)}}:
            return Call(call_id, name, path, text, (*path, "function", "arguments"))
        case {"id": str(call_id), "custom": {"name": str(name), "input": str(text)}}:
            return Call(call_id, name, path, text, (*path, "custom", "input"), freeform=True)
        case {"id": str(call_id), "type": str(kind)} if kind not in ("function", "custom"):
            return Call(call_id, kind, path, {})
    return unknown(call)


def _user_content(reading: Reading) -> str | list[Item]:
    blocks: list[Item] = []
    for part in reading.parts:
        if isinstance(part, Media) and part.kind == "image" and part.address:
            blocks.append({"type": "image_url", "image_url": {"url": part.address}})
        elif isinstance(part, Media) and part.kind == "file" and part.data:
            file = {"filename": part.name or "file", "file_data": part.address}
            blocks.append({"type": "file", "file": file})
        elif text := words(part):
            blocks.append({"type": "text", "text": text})
    return text_or_blocks(blocks)
