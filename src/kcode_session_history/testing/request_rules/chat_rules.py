"""Why OpenAI's Chat Completions API, or a server that imitates it, would refuse a request."""

from collections.abc import Sequence

from kcode_session_history.testing.request_rules.shapes import (
    OPENAI_MAX_BYTES,
    Faults,
    Json,
    at,
    check_image_url,
    check_openai_call_id,
    check_size,
    data_url_type,
    is_list_of_objects,
    object_at,
    objects_in,
    text_at,
)

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MEDIA_PARTS = ("image_url", "input_audio", "file", "document_url", "video_url")
# Imitators have part types of their own, so only those of the other two formats are refused.
_FOREIGN_PARTS = (
    *("image", "document", "tool_use", "tool_result", "redacted_thinking", "server_tool_use"),
    *("compaction", "input_text", "output_text", "input_image", "input_file"),
)


def check_chat(request: Json) -> Faults:
    """Yield every reason to refuse a request."""
    yield from check_size(request, OPENAI_MAX_BYTES)
    messages = request.get("messages")
    if not messages or not is_list_of_objects(messages):
        yield "messages must be a list of at least one message"
        return
    for index, message in enumerate(messages):
        yield from at(f"messages[{index}]", _check_message(message))
    yield from _check_results(messages)
    yield from _check_reasoning_content(messages)


def _is_mistrals(message: Json) -> bool:
    """Return whether Mistral's SDK wrote a reply. That server alone takes empty lists."""
    return "prefix" in message


def _check_message(message: Json) -> Faults:
    role, content = text_at(message, "role"), message.get("content")
    if role not in _ROLES:
        yield f"the role cannot be {role!r}"
    if content is None:
        if role not in ("assistant", "function"):
            yield "the message has no content"
    elif not isinstance(content, str) and not is_list_of_objects(content):
        yield "content must be a string or a list of parts"
    elif not isinstance(content, str) and not content and not _is_mistrals(message):
        yield "the list of parts is empty"
    for part in objects_in(content):
        yield from _check_part(part, role)
    if role == "assistant":
        yield from _check_reply(message)
    elif message.get("tool_calls"):
        yield "only a reply can have calls"


def _check_part(part: Json, role: str) -> Faults:
    kind = text_at(part, "type")
    if not kind or kind in _FOREIGN_PARTS:
        yield f"a part cannot have the type {kind!r}"
    elif kind in _MEDIA_PARTS and role != "user":
        yield f"only a user message can hold a part of type {kind!r}"
    elif kind == "text" and not isinstance(part.get("text"), str):
        yield "a text part has no text"
    elif kind == "image_url":
        yield from check_image_url(text_at(object_at(part, "image_url"), "url"))
    elif kind == "file":
        media_type = data_url_type(text_at(object_at(part, "file"), "file_data"))
        if media_type not in (None, "application/pdf"):
            yield f"a file must be a PDF, not {media_type!r}"


def _check_reply(reply: Json) -> Faults:
    calls = reply.get("tool_calls")
    if calls is not None and not calls and not _is_mistrals(reply):
        yield "tool_calls is empty"
    if calls and not is_list_of_objects(calls):
        yield "tool_calls must be a list of calls"
    has_more = any(reply.get(key) for key in ("tool_calls", "function_call", "audio", "refusal"))
    if reply.get("content") is None and not has_more:
        yield "a reply without calls must have content"
    for call in objects_in(calls):
        yield from _check_call(call)


def _check_call(call: Json) -> Faults:
    yield from check_openai_call_id(text_at(call, "id"))
    kind, key = ("custom", "input") if call.get("type") == "custom" else ("function", "arguments")
    if not text_at(object_at(call, kind), "name"):
        yield "a call has no name"
    if not isinstance(object_at(call, kind).get(key), str):
        yield f"a call's {key} must be a string"


def _check_results(messages: Sequence[Json]) -> Faults:
    waiting: list[str] = []
    for index, message in enumerate([*messages, {}]):
        place = f"messages[{index}]" if index < len(messages) else "the end"
        if message.get("role") == "tool":
            call_id = text_at(message, "tool_call_id")
            if call_id in waiting:
                waiting.remove(call_id)
            else:
                yield f"{place}: the result for {call_id!r} has no call that waits for it"
            continue
        for call_id in waiting:
            yield f"{place}: the result of the call {call_id!r} is missing"
        waiting = [text_at(call, "id") for call in objects_in(message.get("tool_calls"))]
        if len(set(waiting)) < len(waiting):
            yield f"{place}: a call ID is used twice in one reply"


def _check_reasoning_content(messages: Sequence[Json]) -> Faults:
    """Check DeepSeek's and Kimi's rule, in a request that shows by their key that it is theirs."""
    if not any(isinstance(message.get("reasoning_content"), str) for message in messages):
        return
    for index, message in enumerate(messages):
        if message.get("tool_calls") and "reasoning_content" not in message:
            yield f"messages[{index}]: this reply with calls lacks reasoning_content"
