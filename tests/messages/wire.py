"""Short ways to write what the providers send and receive."""

import gzip
import json
import os
import re

import pytest

ANTHROPIC, CHAT, RESPONSES = FORMATS = "anthropic", "openai-chat", "openai-responses"


def user(*content):
    return _message("user", content)


def reply(*content):
    return _message("assistant", content)


def system(*content):
    return _message("system", content)


def _message(role, content):
    """One string is the content itself; anything else is a list of blocks."""
    is_text = len(content) == 1 and isinstance(content[0], str)
    return {"role": role, "content": content[0] if is_text else list(content)}


def text(words):
    return {"type": "text", "text": words}


def thinking(words="Hm.", signature="c2ln"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def tool_use(id, **more):
    return {"type": "tool_use", "id": id, "name": "read", "input": {}, **more}


def tool_result(id, content="ok", **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def server_use(id):
    return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "tide"}}


def server_result(id, content=()):
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": list(content)}


def image(data="QUJD", media_type="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def image_url(data="QUJD", media_type="image/png"):
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}


def input_image(data="QUJD", media_type="image/png"):
    return {"type": "input_image", "image_url": f"data:{media_type};base64,{data}"}


def chat_calls(*ids, arguments="{}", **more):
    function = {"name": "read", "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": dict(function)} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls, **more}


def chat_result(id, content="ok"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def function_call(call_id, **more):
    return {"type": "function_call", "call_id": call_id, "name": "read", "arguments": "{}", **more}


def function_output(call_id, output="ok", **more):
    return {"type": "function_call_output", "call_id": call_id, "output": output, **more}


def reasoning(id, **more):
    return {"type": "reasoning", "id": id, "summary": [], **more}


def size_of(sent, image_tokens=1600):
    """Return the tokens in a text or in messages, at four bytes each, with images counted apart."""
    if isinstance(sent, str):
        return len(sent.encode()) / 4
    text = json.dumps(sent, ensure_ascii=False, separators=(",", ":"))
    text, images = re.subn("(?:QUJD)+", "", text)
    return len(text.encode()) / 4 + images * image_tokens


def accepted_requests():
    """Return the recorded requests in the file that `ACCEPTED_REQUESTS` names, or skip the test."""
    path = os.environ.get("ACCEPTED_REQUESTS") or pytest.skip("ACCEPTED_REQUESTS is not set")
    with gzip.open(path) as lines:
        recorded = [json.loads(line) for line in lines]
    assert {it["format"] for it in recorded} == set(FORMATS)
    return recorded
