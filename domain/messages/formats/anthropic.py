"""The messages of Anthropic's Messages API."""

import re
from typing import Any

from kcode_session_history.domain.messages.parts import (
    REASONING,
    Call,
    Item,
    Media,
    Part,
    Path,
    Reading,
    Result,
    Text,
    text_or_blocks,
    unknown,
    words,
)

OWN_KEYS: frozenset[str] = frozenset()
OWN_PARTS = frozenset(
    {
        "document",
        "image",
        "redacted_thinking",
        "search_result",
        "server_tool_use",
        "thinking",
        "tool_result",
        "tool_use",
    }
)
CALL_ID = re.compile(r"[A-Za-z0-9_-]+")

_ROLES = ("system", "user", "assistant")
_MEDIA_TYPES = {
    "image": ("image/jpeg", "image/png", "image/gif", "image/webp"),
    "file": ("application/pdf",),
}
_SEE_ABOVE = "[shortened with the result above]"


def read(item: Item) -> Reading:
    """Tell what a message holds."""
    role = item.get("role")
    role = role if role in _ROLES else "user"
    parts = _content(item.get("content"), ("content",), role)
    return Reading("tool" if parts and type(parts[0]) is Result else role, parts)


def problem(item: Item, reading: Reading) -> str | None:
    """Say why the API would refuse a message, where that is plain."""
    if (role := item.get("role")) not in _ROLES:
        return f"role must be system, user or assistant, not {role!r:.40}"
    if item.get("content") is None:
        return "it has no content"
    if unknown({"type": "tool_use"}) in reading.parts:
        return "a tool_use needs an id, a name and an object as input, in an assistant message"
    if unknown({"type": "tool_result"}) in reading.parts:
        return "a tool_result needs a tool_use_id, in a user message"
    return None


def write(reading: Reading) -> list[Item]:
    """Say a message of another format in this one."""
    role = {"tool": "user", "developer": "system"}.get(reading.role, reading.role)
    blocks = [block for part in reading.parts if (block := _block(part, role))]
    return [{"role": role, "content": text_or_blocks(blocks)}] if blocks else []


def shorten(item: Item, reading: Reading, body: str) -> Item:
    """Put a short body in place of all that a message says. Calls and results keep their IDs."""
    content = item.get("content")
    if not isinstance(content, list):
        return {**item, "content": body}
    calls, results = (
        [block for block, part in zip(content, reading.parts, strict=True) if type(part) is kind]
        for kind in (Call, Result)
    )
    blocks = [{**block, "content": _SEE_ABOVE if n else body} for n, block in enumerate(results)]
    blocks = blocks or [{"type": "text", "text": body}]
    return {**item, "content": blocks + [{**block, "input": {}} for block in calls]}


def join(reply: list[Item], results: list[Item], converted: bool) -> list[Item]:
    """Lay out a reply and its results: one message each, and results before any other block."""
    if converted and results and len(reply) > 1:
        reply = [{"role": "assistant", "content": _blocks(reply)}]
    blocks = _blocks(results)
    ordered = sorted(blocks, key=lambda block: unknown(block).label != "tool_result")
    if len(results) > 1 and (converted or ordered != blocks):
        results = [{"role": "user", "content": ordered}]
    return reply + results


def _blocks(items: list[Item]) -> list[Any]:
    blocks: list[Any] = []
    for content in (item.get("content") for item in items):
        blocks += content if isinstance(content, list) else [{"type": "text", "text": content}]
    return blocks


def _content(content: object, path: Path, role: str) -> list[Part]:
    if isinstance(content, str):
        return [Text(content, path)]
    blocks = content if isinstance(content, list) else []
    return [_part(block, (*path, index), role) for index, block in enumerate(blocks)]


def _part(block: Any, path: Path, role: str) -> Part:
    match block:
        case {"type": "text", "text": str(text)}:
            return Text(text, (*path, "text"))
        case {"type": "tool_use", "id": str(key), "name": str(name), "input": dict(given)} if (
            role == "assistant"
        ):
            return Call(key, name, path, given, (*path, "input"))
        case {"type": "tool_result", "tool_use_id": str(key)} if role == "user":
            parts = _content(block.get("content"), (*path, "content"), "tool")
            return Result(key, path, parts, ok=block.get("is_error") is not True)
        case {"type": "thinking" | "redacted_thinking"}:
            return REASONING
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return Text(text, (*path, "source", "data"))
        case {"type": "image" | "document" as kind, "source": {"type": "base64" | "url" | "file"}}:
            fields = (block["source"].get(key) for key in ("url", "media_type", "data"))
            texts = (field if isinstance(field, str) else "" for field in fields)
            return Media("image" if kind == "image" else "file", *texts)
    return unknown(block)


def _block(part: Part, role: str) -> Item | None:
    if isinstance(part, Call) and part.portable:
        arguments = part.arguments_object()
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    if isinstance(part, Result) and part.portable:
        blocks = [block for inner in part.parts if (block := _block(inner, role))]
        result: Item = {"type": "tool_result", "tool_use_id": part.id}
        result["content"] = text_or_blocks(blocks)
        return result if part.ok else result | {"is_error": True}
    if isinstance(part, Media) and role == "user" and (source := _source(part)):
        return {"type": "image" if part.kind == "image" else "document", "source": source}
    # The API refuses a blank text block.
    return {"type": "text", "text": text} if (text := words(part)).strip() else None


def _source(media: Media) -> Item | None:
    if media.data and media.media_type in _MEDIA_TYPES.get(media.kind, ()):
        return {"type": "base64", "media_type": media.media_type, "data": media.data}
    return {"type": "url", "url": media.url} if media.url.startswith("http") else None
