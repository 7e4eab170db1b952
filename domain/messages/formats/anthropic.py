"""The messages of Anthropic's Messages API, and what it refuses."""

import re
from collections.abc import Iterable
from typing import Any

from kcode_session_history.domain.messages.parts import (
    IMAGE_TYPES,
    REASONING,
    Call,
    Item,
    Media,
    Other,
    Part,
    Path,
    ProviderSummary,
    Reading,
    Result,
    Text,
    TurnItems,
    all_words,
    media_type_of,
    replaced,
    text_or_blocks,
    unknown,
    with_changed,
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

MAX_REQUEST_BYTES = 32_000_000

_THINKING = ("thinking", "redacted_thinking")
_ROLES = ("system", "user", "assistant")
_MEDIA_TYPES = {
    "image": IMAGE_TYPES,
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
    if item.get("content") is None and not (role == "system" and "output_config" in item):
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


def mend(item: Item, *, keep_reasoning: bool) -> Item:
    """Return a message that the API takes. One that needs no change is returned itself."""
    if item["role"] != "system" and len(item) > 2:
        item = {"role": item["role"], "content": item["content"]}
    if not isinstance(content := item.get("content"), list):
        return item
    return with_changed(item, "content", content, _mended_blocks(content, keep_reasoning))


def lay_out(turn: TurnItems) -> list[Item]:
    """Put a turn in order: the reply, then results before any other block, then the rest."""
    reply, results = [*filter(_has_content, turn.reply)], [*filter(_has_content, turn.results)]
    if len(reply) > 1 and ((turn.is_converted and results) or any(map(_ends_in_thinking, reply))):
        reply = [{"role": "assistant", "content": _blocks(reply)}]
    while reply and _ends_in_thinking(reply[-1]):
        last = reply.pop()
        reply += filter(_has_content, [{**last, "content": last["content"][:-1]}])
    blocks = _blocks(results)
    ordered = sorted(blocks, key=lambda block: block.get("type") != "tool_result")
    if ordered != blocks or (turn.is_converted and len(results) > 1):
        results = [{"role": "user", "content": ordered}]
    messages = reply + results
    messages += _placed(filter(_has_content, turn.rest), messages, turn.is_first)
    if turn.is_last and messages and messages[-1]["role"] == "assistant":
        messages[-1] = _without_trailing_space(messages[-1])
    elif (
        turn.is_last
        and turn.reply
        and not (turn.results or turn.rest)
        and turn.reply[-1]["content"] == ""
    ):
        messages.append(turn.reply[-1])  # An empty prefill is allowed.
    return messages


def request(messages: list[Item]) -> dict[str, Any]:
    """Return the SDK's keywords. The leading system messages become `system`."""
    count = next(
        (n for n, it in enumerate(messages) if it["role"] != "system" or "output_config" in it),
        len(messages),
    )
    system = _blocks(messages[:count])
    return ({"system": system} if system else {}) | {"messages": messages[count:]}


def reply_of(response: Item) -> list[Item] | None:
    """Return the message of a whole response."""
    if response.get("type") == "message" and ("usage" in response or "stop_reason" in response):
        return [{"role": response.get("role"), "content": response.get("content")}]
    return None


def _placed(rest: Iterable[Item], before: list[Item], is_first: bool) -> list[Item]:
    """Place later system messages. One must follow a user's, and come last before the reply."""
    leading, others, systems = [], [], []
    for message in rest:
        if message["role"] != "system":
            others.append(message)
        elif is_first and not (before or others):
            leading.append(message)
        else:
            systems.append(message)
    if (others or before or [{"role": ""}])[-1]["role"] != "user":
        texts = (
            [it for it in _blocks([message]) if it.get("type") == "text"] for message in systems
        )
        systems = [{"role": "user", "content": text} for text in texts if text]
    return leading + others + systems


def _mended_blocks(blocks: list[Any], keep_reasoning: bool = False) -> list[Any]:
    return [mended for block in blocks if (mended := _mended_block(block, keep_reasoning))]


def _mended_block(block: Any, keep_reasoning: bool) -> Any:
    match block:
        case {"type": "text", "text": str(text)}:
            return block if text.strip() else None
        case {"type": "thinking" | "redacted_thinking"}:
            return (
                block if keep_reasoning and (block.get("signature") or block.get("data")) else None
            )
        case {"type": "image", "source": {"type": "base64", "media_type": str(name)} as source} if (
            name not in IMAGE_TYPES
        ):
            if media_type_of(name) not in IMAGE_TYPES:
                return {"type": "text", "text": "[image]"}
            return {**block, "source": {**source, "media_type": media_type_of(name)}}
        case {"type": "tool_result"}:
            if isinstance(content := block.get("content"), list):
                block = with_changed(block, "content", content, _mended_blocks(content))
            return _as_error(block) if _is_error(block) else block
    return block


def _is_error(result: Item) -> bool:
    return result.get("is_error") is True or result.get("status") == "failed"


def _as_error(result: Item) -> Item:
    """An error result holds text, and nothing else."""
    parts = _content(result.get("content"), (), "tool")
    text = all_words(parts)
    if text.strip() and all(type(part) is Text for part in parts):
        return result
    return {**result, "content": text if text.strip() else "The call failed."}


def _has_content(message: Item) -> bool:
    content = message.get("content")
    return (
        bool(content.strip() if isinstance(content, str) else content) or "output_config" in message
    )


def _ends_in_thinking(message: Item) -> bool:
    content = message["content"]
    return isinstance(content, list) and content[-1].get("type") in _THINKING


def _without_trailing_space(prefill: Item) -> Item:
    content = prefill["content"]
    path = ("content",) if isinstance(content, str) else ("content", len(content) - 1, "text")
    text = content if isinstance(content, str) else content[-1].get("text")
    return (
        replaced(prefill, path, text.rstrip())
        if isinstance(text, str) and text[-1].isspace()
        else prefill
    )


def _server_caller(block: Item) -> str | None:
    caller = block.get("caller")
    tool_id = caller.get("tool_id") if isinstance(caller, dict) else None
    return tool_id if isinstance(tool_id, str) else None


def _blocks(items: list[Item]) -> list[Any]:
    blocks: list[Any] = []
    for content in (item.get("content") or [] for item in items):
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
            return Call(key, name, path, given, (*path, "input"), needs=_server_caller(block))
        case {"type": "tool_result", "tool_use_id": str(key)} if role == "user":
            status = block.get("status")
            parts = _content(block.get("content"), (*path, "content"), "tool")
            return Result(key, path, parts, ok=not _is_error(block), running=status == "running")
        case {"type": "thinking" | "redacted_thinking"}:
            return REASONING
        case {"type": "compaction", "content": str(text)} if text:
            return ProviderSummary(text, must_lead=bool(block.get("signature")))
        case {"type": "server_tool_use" | "mcp_tool_use" as kind, "id": str(key)}:
            return Other(kind, path, gives=key, needs=_server_caller(block))
        case {"type": str(kind), "tool_use_id": str(key)} if kind.endswith("_tool_result"):
            return Other(kind, path, needs=key)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return Text(text, (*path, "source", "data"))
        case {"type": "image" | "document" as kind, "source": {"type": "base64" | "url" | "file"}}:
            fields = (block["source"].get(key) for key in ("url", "media_type", "data"))
            url, media_type, data = (field if isinstance(field, str) else "" for field in fields)
            return Media(
                "image" if kind == "image" else "file", url, media_type_of(media_type), data
            )
    return unknown(block)


def _block(part: Part, role: str) -> Item | None:
    if isinstance(part, Call) and part.portable:
        arguments = part.arguments_object()
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    if isinstance(part, Result) and part.portable:
        blocks = [block for inner in part.parts if (block := _block(inner, role))]
        result: Item = {"type": "tool_result", "tool_use_id": part.id}
        result["content"] = text_or_blocks(blocks)
        return result if part.ok else _as_error(result | {"is_error": True})
    if isinstance(part, Media) and role == "user" and (source := _source(part)):
        return {"type": "image" if part.kind == "image" else "document", "source": source}
    # The API refuses a blank text block.
    return {"type": "text", "text": text} if (text := words(part)).strip() else None


def _source(media: Media) -> Item | None:
    if media.data and media.media_type in _MEDIA_TYPES.get(media.kind, ()):
        return {"type": "base64", "media_type": media.media_type, "data": media.data}
    return {"type": "url", "url": media.url} if media.url.startswith("http") else None
