"""Why OpenAI's Responses API would refuse a request."""

from collections.abc import Sequence

from kcode_session_history.testing.request_rules.shapes import (
    OPENAI_MAX_BYTES,
    Faults,
    Json,
    at,
    check_image_url,
    check_openai_call_id,
    check_size,
    is_list_of_objects,
    object_at,
    objects_in,
    text_at,
)

_INPUT_PARTS = ("input_text", "input_image", "input_file", "input_audio")
_PARTS = {
    **dict.fromkeys(("user", "system", "developer"), _INPUT_PARTS),
    "assistant": ("output_text", "refusal"),
}
_REQUIRED: dict[str, dict[str, type | tuple[type, ...]]] = {
    "message": {"content": (str, list)},
    "reasoning": {"summary": list},
    "compaction": {"encrypted_content": str},
    "function_call": {"call_id": str, "name": str, "arguments": str},
    "function_call_output": {"call_id": str, "output": (str, list)},
    "custom_tool_call": {"call_id": str, "name": str, "input": str},
    "custom_tool_call_output": {"call_id": str, "output": (str, list)},
    "computer_call_output": {"call_id": str, "output": dict},
    "shell_call_output": {"call_id": str, "output": list},
    "apply_patch_call_output": {"call_id": str, "status": str},
}
_CALLS = (
    *("function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call"),
    *("apply_patch_call", "tool_search_call", "program", "clock_call"),
    *("video_metadata_call", "video_read_call"),
)


def check_responses(request: Json) -> Faults:
    """Yield every reason to refuse a request."""
    yield from check_size(request, OPENAI_MAX_BYTES)
    items = request.get("input")
    server_holds_more = bool(request.get("previous_response_id") or request.get("conversation"))
    if isinstance(items, str) or (server_holds_more and not items):
        return
    if not items or not is_list_of_objects(items):
        yield "input must be a string, or a list of at least one item"
        return
    for index, item in enumerate(items):
        yield from at(f"input[{index}]", _check_item(item))
    yield from _check_item_ids(items)
    yield from _check_reasoning(items)
    yield from _check_outputs(items, server_holds_more)


def _kind(item: Json) -> str:
    return text_at(item, "type") or ("message" if "role" in item else "item_reference")


def _is_output(item: Json) -> bool:
    return _kind(item).endswith("_output")


def _call_id(item: Json) -> str:
    # The SDK's output of a local shell names its call in `id`.
    key = "id" if _kind(item) == "local_shell_call_output" and "call_id" not in item else "call_id"
    return text_at(item, key)


def _check_item(item: Json) -> Faults:
    kind = _kind(item)
    for key, wanted in _REQUIRED.get(kind, {}).items():
        if not isinstance(item.get(key), wanted):
            yield f"an item of type {kind!r} needs a valid {key!r}"
    if isinstance(item.get("call_id"), str):
        yield from check_openai_call_id(item["call_id"])
    if kind == "item_reference" and not text_at(item, "id"):
        yield "an item needs a type, a role or an ID"
    elif kind == "message":
        yield from _check_parts(item.get("content"), text_at(item, "role"))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        yield from _check_parts(item.get("output"), "user")


def _check_parts(content: object, role: str) -> Faults:
    if role not in _PARTS:
        yield f"the role cannot be {role!r}"
        return
    for part in objects_in(content):
        if part.get("type") not in _PARTS[role]:
            yield f"a part of type {part.get('type')!r} does not suit the role {role!r}"
        elif part["type"] == "input_image":
            yield from check_image_url(text_at(part, "image_url"))


def _check_item_ids(items: Sequence[Json]) -> Faults:
    seen = set()
    for index, item in enumerate(items):
        item_id = text_at(item, "id")
        if item_id and item_id in seen and _kind(item) != "local_shell_call_output":
            yield f"input[{index}]: the item ID {item_id!r} is used twice"
        seen.add(item_id)


def _check_reasoning(items: Sequence[Json]) -> Faults:
    for index, item in enumerate(items):
        after = items[index + 1] if index + 1 < len(items) else None
        if _kind(item) == "reasoning" and (after is None or not _is_the_models(after)):
            yield f"input[{index}]: reasoning is not followed by the item that came with it"


def _is_the_models(item: Json) -> bool:
    if "role" in item:
        return bool(item["role"] == "assistant")
    return not _is_output(item) and _kind(item) != "mcp_approval_response"


def _ran_on_the_server(item: Json) -> bool:
    environment = text_at(object_at(item, "environment"), "type")
    return item.get("execution") == "server" or environment.startswith("container")


def _check_outputs(items: Sequence[Json], server_holds_more: bool) -> Faults:
    waiting: dict[str, tuple[int, Json]] = {}
    callers = set()
    for index, item in enumerate(items):
        call_id, caller = _call_id(item), text_at(object_at(item, "caller"), "caller_id")
        if caller and caller not in waiting and caller not in callers and not server_holds_more:
            yield f"input[{index}]: the program {caller!r}, a caller, is missing"
        callers.add(caller)
        if _kind(item) in _CALLS and call_id:
            if call_id in waiting:
                yield f"input[{index}]: the call ID {call_id!r} is already waiting for an output"
            waiting[call_id] = index, item
        elif _is_output(item) and call_id:
            had_call = waiting.pop(call_id, None) is not None
            if not (had_call or server_holds_more or _ran_on_the_server(item)):
                yield f"input[{index}]: the output for {call_id!r} has no call that waits for it"
    for call_id, (index, call) in waiting.items():
        is_running = call.get("async") is True or call_id in callers
        if not is_running and not _ran_on_the_server(call):
            yield f"input[{index}]: the output of the call {call_id!r} is missing"
