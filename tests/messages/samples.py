"""A conversation in each format, and checks that an export is one that its provider takes."""

from collections.abc import Iterator
from functools import cache

from pydantic import TypeAdapter

FORMATS = ["openai-chat", "openai-responses", "anthropic"]
PIXELS = "iVBORw0KGgo" * 400
IMAGE = f"data:image/png;base64,{PIXELS}"


def call(format, call_id, name="weather", arguments='{"city":"Oslo"}'):
    if format == "openai-responses":
        return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
    if format == "anthropic":
        given = TypeAdapter(dict).validate_json(arguments)
        block = {"type": "tool_use", "id": call_id, "name": name, "input": given}
        return {"role": "assistant", "content": [block]}
    function = {"name": name, "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(format, call_id, text="Sleet"):
    if format == "openai-responses":
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    if format == "anthropic":
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "user", "content": [block]}
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def reasoning(name="rs_1", secret="gAAAA"):
    return {"id": name, "type": "reasoning", "summary": [], "encrypted_content": secret}


SYSTEM = {"role": "system", "content": "Be terse."}
OSLO, ROME = '{"city":"Oslo"}', '{"city":"Roma","days":2.0}'
SLEET, SUN = "Sleet, 2 °C. " * 30, "Sun. " * 90

CONVERSATIONS = {
    "openai-chat": [
        SYSTEM,
        {
            "content": [
                {"text": "Where is it warmer?", "type": "text"},
                {"type": "image_url", "image_url": {"detail": "low", "url": IMAGE}},
            ],
            "name": "ada",
            "role": "user",
        },
        {
            "role": "assistant",
            "tool_calls": call("openai-chat", "a")["tool_calls"]
            + call("openai-chat", "b", arguments=ROME)["tool_calls"],
            "content": "Checking.",
            "refusal": None,
        },
        result("openai-chat", "a", SLEET),
        result("openai-chat", "b", [{"type": "text", "text": SUN}]),
        assistant("In Rome."),
    ],
    "openai-responses": [
        SYSTEM,
        {
            "content": [
                {"text": "Where is it warmer?", "type": "input_text"},
                {"type": "input_image", "detail": "low", "image_url": IMAGE},
            ],
            "role": "user",
        },
        reasoning(secret="gAAAA" * 100),
        {
            "id": "msg_1",
            "content": [{"annotations": [], "text": "Checking.", "type": "output_text"}],
            "role": "assistant",
            "status": "completed",
            "type": "message",
        },
        {"id": "fc_1", **call("openai-responses", "a")},
        {"id": "fc_2", **call("openai-responses", "b", arguments=ROME)},
        result("openai-responses", "a", SLEET),
        result("openai-responses", "b", [{"type": "input_text", "text": SUN}]),
        assistant("In Rome."),
    ],
    "anthropic": [
        SYSTEM,
        {
            "content": [
                {"text": "Where is it warmer?", "type": "text"},
                {
                    "type": "image",
                    "source": {"type": "base64", "data": PIXELS, "media_type": "image/png"},
                    "cache_control": {"type": "ephemeral"},
                },
            ],
            "role": "user",
        },
        assistant(
            [
                {"signature": "c2lnbmVk" * 60, "thinking": "Ask twice.", "type": "thinking"},
                {"type": "text", "text": "Checking."},
                *call("anthropic", "a")["content"],
                *call("anthropic", "b", arguments=ROME)["content"],
            ]
        ),
        user(
            result("anthropic", "a", SLEET)["content"]
            + result("anthropic", "b", [{"type": "text", "text": SUN}])["content"]
        ),
        assistant("In Rome."),
    ],
}


def without_thinking(messages):
    def kept(content):
        is_list = isinstance(content, list)
        return [it for it in content if it["type"] != "thinking"] if is_list else content

    return [it | {"content": kept(it["content"])} if "content" in it else it for it in messages]


@cache
def _sdk_type(format):
    if format == "anthropic":
        from anthropic.types import MessageParam as Param
    elif format == "openai-chat":
        from openai.types.chat import ChatCompletionMessageParam as Param
    else:
        from openai.types.responses import ResponseInputItemParam as Param
    return TypeAdapter(Param)


def _spent(value):
    """The SDKs declare lists as iterables, which pydantic only checks as they are read."""
    if isinstance(value, dict):
        return {key: _spent(item) for key, item in value.items()}
    return [_spent(item) for item in value] if isinstance(value, list | Iterator) else value


def halves(message):
    """Return the IDs of a message's calls, and those of its results."""
    content = message.get("content")
    parts = [message, *(content if isinstance(content, list) else [])]
    calls = [each["id"] for each in message.get("tool_calls") or []]
    calls += [part["id"] for part in parts if part.get("type") == "tool_use"]
    results = [
        part[key] for part in parts for key in ("tool_use_id", "tool_call_id") if key in part
    ]
    if "call_id" in message:
        (results if message["type"].endswith("_output") else calls).append(message["call_id"])
    return calls, results


def assert_sendable(messages, format):
    """Each message fits the SDK's type, and each call has one result, where the API wants it."""
    waiting, answering = [], False
    for message in messages:
        # The SDK's type drops a key that it does not know, so equality also finds those.
        assert _spent(_sdk_type(format).validate_python(message)) == message
        calls, results = halves(message)
        if format != "openai-responses" and waiting and not results:
            assert (format, message["role"], answering) == ("anthropic", "assistant", False)
        for call_id in results:
            waiting.remove(call_id)
        if format == "anthropic" and waiting and results:
            assert len(results) == len(message["content"])
        waiting, answering = waiting + calls, bool(results)
    assert waiting == []
