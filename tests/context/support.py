"""Messages in each format, and ways to wait."""

import json
import random
import time
from base64 import b64encode

FORMATS = ANTHROPIC, CHAT, RESPONSES = "anthropic", "openai-chat", "openai-responses"
SIZE = {"effective_context_tokens": 200_000}


def user(content):
    return {"role": "user", "content": content}


def said(content):
    return {"role": "assistant", "content": content}


def call(format, id, name="delete", **arguments):
    if format == ANTHROPIC:
        return said([{"type": "tool_use", "id": id, "name": name, "input": arguments}])
    function = {"name": name, "arguments": json.dumps(arguments)}
    if format == CHAT:
        return said(None) | {"tool_calls": [{"id": id, "type": "function", "function": function}]}
    return {"type": "function_call", "call_id": id, **function}


def result(format, id, content):
    if format == ANTHROPIC:
        return user([{"type": "tool_result", "tool_use_id": id, "content": content}])
    if format == CHAT:
        return {"role": "tool", "tool_call_id": id, "content": content}
    return {"type": "function_call_output", "call_id": id, "output": content}


def data_of(seed, size=60_000):
    return random.Random(seed).randbytes(size)


def base64_of(seed, size=60_000):
    return b64encode(data_of(seed, size)).decode()


def image(format, data):
    if format == ANTHROPIC:
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}
    url = f"data:image/png;base64,{data}"
    if format == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def screenshot(seed, size=60_000):
    return user([image(ANTHROPIC, base64_of(seed, size))])


def log_bytes(history, session_id):
    return sum(map(len, history.stored_json(session_id)))


def eventually(condition, seconds=10):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def refreshed(session):
    session.refresh()
    return session.state
