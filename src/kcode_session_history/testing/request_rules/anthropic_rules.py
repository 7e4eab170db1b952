"""Why Anthropic's Messages API would refuse a request."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from kcode_session_history.testing.request_rules.shapes import (
    IMAGE_TYPES,
    Faults,
    Json,
    at,
    check_size,
    is_list_of_objects,
    object_at,
    objects_in,
    text_at,
)

MAX_BYTES = 32_000_000
_KEYS = {
    "user": {"role", "content"},
    "assistant": {"role", "content"},
    "system": {"role", "content", "output_config", "clear_at"},
}
_THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_SYSTEM_BLOCKS = ("text", "tool_addition", "tool_removal")
_ONLY_IN = {
    **dict.fromkeys((*_THINKING, *_SERVER_CALLS, "tool_use"), "assistant"),
    **dict.fromkeys(("tool_result", "image", "document"), "user"),
}
_OPENAI_PARTS = ("image_url", "file", "refusal", "input_text", "output_text", "input_image")


@dataclass(frozen=True)
class AnthropicTurn:
    """Neighbouring messages of one role, which the server reads as one."""

    place: str
    role: str
    blocks: list[Json]

    def of_type(self, *types: str) -> list[Json]:
        """Return the blocks that have one of these types."""
        return [block for block in self.blocks if block.get("type") in types]

    @property
    def ends_the_reply(self) -> bool:
        """Whether this turn says something new, so that a paused server tool cannot go on."""
        if self.role == "system":
            return bool(self.of_type("text"))
        return self.role == "user" and self.blocks != self.of_type("tool_result")


def check_anthropic(request: Json) -> Faults:
    """Yield every reason to refuse a request."""
    yield from check_size(request, MAX_BYTES)
    yield from at("system", _check_system_prompt(request.get("system")))
    messages = request.get("messages")
    if not messages or not is_list_of_objects(messages):
        yield "messages must be a list of at least one message"
        return
    for index, message in enumerate(messages):
        is_prefill = index == len(messages) - 1 and message.get("role") == "assistant"
        yield from at(f"messages[{index}]", _check_message(message, is_prefill))
    turns = _turns(messages)
    yield from _check_system_turns(turns)
    yield from _check_replies(turns)
    yield from _check_results(turns)
    yield from _check_server_tools(turns)
    yield from _check_signed_compaction(turns)


def _blocks(content: object) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return objects_in(content)


def _only_configures(message: Json) -> bool:
    is_system = message.get("role") == "system"
    return is_system and not message.get("content") and bool(message.get("output_config"))


def _turns(messages: Sequence[Json]) -> list[AnthropicTurn]:
    # A system message that only configures may stand anywhere.
    spoken = [pair for pair in enumerate(messages) if not _only_configures(pair[1])]
    turns = []
    for role, group in groupby(spoken, lambda pair: text_at(pair[1], "role")):
        pairs = list(group)
        blocks = [block for _, message in pairs for block in _blocks(message.get("content"))]
        turns.append(AnthropicTurn(f"messages[{pairs[0][0]}]", role, blocks))
    return turns


def _check_system_prompt(system: object) -> Faults:
    if system is None or isinstance(system, str):
        return
    if not is_list_of_objects(system):
        yield "it must be a string or a list of text blocks"
    for block in objects_in(system):
        if block.get("type") == "text":
            yield from _check_block(block)
        else:
            yield f"it cannot hold a block of type {block.get('type')!r}"


def _check_message(message: Json, is_prefill: bool) -> Faults:
    role, content = text_at(message, "role"), message.get("content")
    if role not in _KEYS:
        yield f"the role cannot be {role!r}"
        return
    for key in sorted(set(message) - _KEYS[role]):
        yield f"a message cannot have the key {key!r}"
    if _only_configures(message):
        return
    if not isinstance(content, str) and not is_list_of_objects(content):
        yield "content must be a string or a list of blocks"
    elif not content and not is_prefill:
        yield "the message is empty"
    blocks = _blocks(content)
    for block in blocks:
        yield from _check_role(text_at(block, "type"), role)
        yield from _check_block(block)
    if is_prefill and blocks and text_at(blocks[-1], "text")[-1:].isspace():
        yield "a prefill cannot end in whitespace"


def _check_role(kind: str, role: str) -> Faults:
    if _ONLY_IN.get(kind, role) != role or (role == "system" and kind not in _SYSTEM_BLOCKS):
        yield f"a message of the {role} cannot hold a block of type {kind!r}"


def _check_block(block: Json) -> Faults:
    kind, source = text_at(block, "type"), object_at(block, "source")
    inline_type = source.get("media_type") if source.get("type") == "base64" else None
    if not kind or kind in _OPENAI_PARTS:
        yield f"a block cannot have the type {kind!r}"
    elif kind == "text" and not text_at(block, "text").strip():
        yield "a text block is blank"
    elif kind == "thinking" and not text_at(block, "signature"):
        yield "thinking has no signature"
    elif kind == "redacted_thinking" and not text_at(block, "data"):
        yield "redacted thinking has no data"
    elif kind == "compaction" and block.get("content") == "":
        yield "a compaction block is empty"
    elif kind in ("image", "document") and not source:
        yield f"the {kind} has no source"
    elif kind == "image" and inline_type not in (None, *IMAGE_TYPES):
        yield f"an image cannot be {inline_type!r}"
    elif kind == "document" and inline_type not in (None, "application/pdf"):
        yield f"a base64 document cannot be {inline_type!r}"
    elif kind in ("tool_use", *_SERVER_CALLS):
        yield from _check_call(block)
    elif kind == "tool_result":
        yield from _check_result(block)


def _check_call(call: Json) -> Faults:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text_at(call, "id")):
        yield f"the call ID {call.get('id')!r} may only use letters, digits, _ and -"
    if not text_at(call, "name"):
        yield "a call has no name"
    if not isinstance(call.get("input"), Mapping):
        yield "a call's input must be an object"


def _check_result(result: Json) -> Faults:
    content = result.get("content", "")
    if not isinstance(content, str) and not is_list_of_objects(content):
        yield "a result's content must be a string or a list of blocks"
    for block in objects_in(content):
        yield from _check_block(block)
    if "status" in result and "is_error" in result:
        yield "a result cannot have both status and is_error"
    if result.get("is_error") or result.get("status") == "failed":
        blocks = _blocks(content)
        if not blocks or not all(text_at(block, "text").strip() for block in blocks):
            yield "an error result must be text that is not empty"


def _check_system_turns(turns: Sequence[AnthropicTurn]) -> Faults:
    if all(turn.role == "system" for turn in turns):
        yield "no message is from the user or the assistant"
    roles = [None, *(turn.role for turn in turns), None]
    for before, turn, after in zip(roles, turns, roles[2:], strict=False):
        if turn.role == "system" and before != "user":
            yield f"{turn.place}: a system message must follow a user turn"
        if turn.role == "system" and after == "user":
            yield f"{turn.place}: a system message must come before a reply or the end"


def _check_replies(turns: Sequence[AnthropicTurn]) -> Faults:
    for turn in turns:
        if turn.blocks and turn.blocks[-1].get("type") in _THINKING:
            yield f"{turn.place}: a reply cannot end in thinking"
        ids = Counter(text_at(call, "id") for call in turn.of_type("tool_use", *_SERVER_CALLS))
        for call_id in (call_id for call_id, count in ids.items() if count > 1):
            yield f"{turn.place}: the call ID {call_id!r} is used twice in one turn"


def _check_results(turns: Sequence[AnthropicTurn]) -> Faults:
    waiting: set[str] = set()
    running: set[str] = set()
    for turn in [*turns, AnthropicTurn("the end", "user", [])]:
        results = turn.of_type("tool_result")
        if turn.blocks[: len(results)] != results:
            yield f"{turn.place}: results must come first in their turn"
        for result in results:
            call_id = text_at(result, "tool_use_id")
            if call_id not in waiting | running:
                yield f"{turn.place}: the result for {call_id!r} has no call that waits for it"
            waiting.discard(call_id)
            running.discard(call_id)
            if result.get("status") == "running":
                running.add(call_id)
        for call_id in sorted(waiting):
            yield f"{turn.place}: the result of the call {call_id!r} is missing"
        waiting = {text_at(call, "id") for call in turn.of_type("tool_use")}


def _check_server_tools(turns: Sequence[AnthropicTurn]) -> Faults:
    called: set[str] = set()
    waiting: set[str] = set()
    answered = {text_at(block, "tool_use_id") for turn in turns for block in turn.blocks}
    for turn in turns:
        if turn.ends_the_reply:
            for call_id in sorted(waiting - answered):
                yield f"{turn.place}: the server tool call {call_id!r} was left without a result"
            waiting.clear()
        for block in turn.blocks:
            kind, caller = text_at(block, "type"), text_at(object_at(block, "caller"), "tool_id")
            if caller and caller not in called:
                yield f"{turn.place}: the server tool call {caller!r}, a caller, is missing"
            if kind in _SERVER_CALLS:
                called.add(text_at(block, "id"))
                waiting.add(text_at(block, "id"))
            elif kind.endswith("_tool_result"):
                call_id = text_at(block, "tool_use_id")
                if call_id not in called:
                    yield f"{turn.place}: the server tool result for {call_id!r} has no call"


def _check_signed_compaction(turns: Sequence[AnthropicTurn]) -> Faults:
    placed = [(turn.place, block) for turn in turns for block in turn.blocks]
    for place, block in placed[1:]:
        if block.get("type") == "compaction" and block.get("signature"):
            yield f"{place}: a signed compaction block must come first"
