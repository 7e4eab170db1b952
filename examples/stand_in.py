"""A strict local stand-in for Anthropic's and OpenAI's servers, with a scripted model behind it.

It speaks HTTP and server-sent events on 127.0.0.1, so the real SDKs talk to it. It answers 400 to:

- a request in which `check_request` finds a fault;
- a request that is over the window;
- Anthropic thinking whose signature does not match all that came before it.
"""

import hashlib
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from threading import Thread
from typing import Any

from kcode_session_history.testing import check_request

Json = dict[str, Any]

FORMATS = {
    "/v1/messages": "anthropic",
    "/v1/responses": "openai-responses",
    "/v1/chat/completions": "openai-chat",
}
IMAGE_DATA = re.compile(r"iVBORw0KGgo[\w+/=]+")
IMAGE_TOKENS = 1100
CHARACTERS_PER_TOKEN = 3.5  # Not the library's four, so its estimates have to be calibrated.


@dataclass
class Reply:
    """What the model says, in no provider's format."""

    words: Iterable[str]
    calls: list[tuple[str, str, Json]] = field(default_factory=list)
    """The ID, the tool and the arguments of each call."""


class Model:
    """Makes tool calls at random, and at even intervals plays the next scene of a plot."""

    def __init__(self, calls: int, plot: Sequence[str]) -> None:
        self.calls_made, self._calls, self.is_finished = 0, calls, False
        self._scenes = [(calls * n // (len(plot) + 1), scene) for n, scene in enumerate(plot, 1)]
        self._random = random.Random(0)

    def reply(self) -> Reply:
        if self._scenes and self.calls_made >= self._scenes[0][0]:
            return self._play(self._scenes.pop(0)[1])
        if (left := self._calls - self.calls_made) > 0:
            at_once = min(self._random.choice([1, 1, 1, 1, 2, 3]), left)
            calls = [self._next_call() for _ in range(at_once)]
            return Reply(["Let me ", "look at ", "the next part."], calls)
        self.is_finished = True
        return Reply(["The work ", "is finished."])

    def _play(self, scene: str) -> Reply:
        if scene == "stop":
            return Reply(ramble())
        if scene == "approval":
            return Reply(["It is ready to ship."], [self._call("deploy", target="staging")])
        if scene == "kill":
            return Reply(["One more check."], [self._call("run_tests", only="test_that_hangs")])
        return Reply(["This part is done. ", "Shall I go on?"])

    def _next_call(self) -> tuple[str, str, Json]:
        number, module = self.calls_made, self._random.randrange(500)
        if number % 25 == 5:
            return self._call("screenshot", page=f"/orders/{module}")
        if number % 50 == 20:
            return self._call("recall", query=f"module_{module}")
        if number % 500 == 40:
            return self._call("read_file", path="package-lock.json")
        if number % 5 == 0:
            return self._call("run_tests", only=f"test_module_{module}")
        return self._call("read_file", path=f"src/module_{module}.py")

    def _call(self, tool: str, **arguments: str) -> tuple[str, str, Json]:
        self.calls_made += 1
        return f"call_{self.calls_made:024}", tool, arguments


def ramble() -> Iterator[str]:
    """Go on until the client hangs up."""
    for number in count(1):
        time.sleep(0.005)
        yield f"Here is idea {number}. "


class StandIn(ThreadingHTTPServer):
    """The server. It judges each request, and counts what it saw in `seen`."""

    def __init__(self, model: Model, window: int, task: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.window, self.task = model, window, task
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen: Counter[str] = Counter()
        self.refused = 0
        self._previous: list[Any] = [None]

    @contextmanager
    def running(self) -> Iterator["StandIn"]:
        with self:
            Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()

    def answer(self, body: Json, format: str) -> Iterator[Json]:
        """Return the events of the reply, or raise `ValueError` with the reasons for a refusal."""
        messages = body.get("messages", body.get("input", []))
        prompt = [format, body.get("system"), body.get("tools"), *messages]
        text, images = IMAGE_DATA.subn("", json.dumps(prompt))
        tokens = round(len(text) / CHARACTERS_PER_TOKEN) + images * IMAGE_TOKENS
        faults = check_request(body, format)
        if tokens + body.get("max_tokens", body.get("max_output_tokens", 0)) > self.window:
            faults.append(f"the prompt is too long: {tokens} tokens, in a window of {self.window}")
        if format == "anthropic" and not faults:
            faults += self._unbound_thinking(prompt)
        if faults:
            self.refused += 1
            raise ValueError("; ".join(faults))

        self.seen.update(["requests", f"requests in {format}"])
        self.seen["requests with the task"] += self.task in text
        self.seen["requests with an image"] += bool(images)
        self.seen["tokens in the largest request"] = max(
            self.seen["tokens in the largest request"], tokens
        )
        number = self.seen["requests"]
        if body.get("tool_choice") in ("none", {"type": "none"}):
            self.seen["requests for a summary"] += 1
            reply = Reply([f"After {self.model.calls_made} tool calls, ", "all is well."])
        else:
            extends = prompt[: len(self._previous)] == self._previous
            self.seen["requests that extend the previous one"] += extends
            self._previous, reply = prompt, self.model.reply()
        if format == "anthropic":
            return anthropic_events(reply, body["model"], tokens, signatures(prompt)[-1])
        if format == "openai-responses":
            return responses_events(reply, body["model"], tokens, number)
        return chat_events(reply, body["model"], tokens)

    def _unbound_thinking(self, prompt: list[Any]) -> Iterator[str]:
        for message, signature in zip(prompt[3:], signatures(prompt)[3:], strict=False):
            for block in message["content"] if isinstance(message["content"], list) else ():
                if block["type"] == "thinking":
                    self.seen["signatures checked"] += 1
                    if block["signature"] != signature:
                        yield "a thinking block is bound to a different conversation"


def signatures(prompt: list[Any]) -> list[str]:
    """Sign each prefix of a prompt, from the empty one to the whole."""
    digest = hashlib.sha256()
    signed = [digest.hexdigest()]
    for item in prompt:
        digest.update(json.dumps(item, sort_keys=True).encode())
        signed.append(digest.hexdigest())
    return signed


class Handler(BaseHTTPRequestHandler):
    server: StandIn
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        format = FORMATS[self.path]
        try:
            events = self.server.answer(body, format)
        except ValueError as refusal:
            error = {"type": "invalid_request_error", "message": str(refusal)}
            self._send(400, "application/json", [json.dumps({"type": "error", "error": error})])
        else:
            self._send(200, "text/event-stream", server_sent(events, format))

    def _send(self, status: int, content_type: str, pieces: Iterable[str]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        with suppress(ConnectionError):  # The client has stopped the reply.
            for piece in pieces:
                self.wfile.write(piece.encode())

    def log_message(self, *_: object) -> None:
        pass


def server_sent(events: Iterable[Json], format: str) -> Iterator[str]:
    for number, event in enumerate(events):
        if format == "openai-responses":
            event["sequence_number"] = number
        name = f"event: {event['type']}\n" if "type" in event else ""
        yield f"{name}data: {json.dumps(event)}\n\n"
    if format == "openai-chat":
        yield "data: [DONE]\n\n"


def halves(arguments: Json) -> list[str]:
    text = json.dumps(arguments)
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def anthropic_events(reply: Reply, model: str, tokens: int, signature: str) -> Iterator[Json]:
    indexes = count()

    def block(start: Json, deltas: Iterable[Json]) -> Iterator[Json]:
        index = next(indexes)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": []}
    usage = {"input_tokens": tokens, "output_tokens": 1}
    yield {"type": "message_start", "message": {**message, "usage": usage}}
    yield from block(
        {"type": "thinking", "thinking": "", "signature": ""},
        [
            {"type": "thinking_delta", "thinking": "What should come next?"},
            {"type": "signature_delta", "signature": signature},
        ],
    )
    yield from block(
        {"type": "text", "text": ""}, ({"type": "text_delta", "text": it} for it in reply.words)
    )
    for id, name, arguments in reply.calls:
        yield from block(
            {"type": "tool_use", "id": id, "name": name, "input": {}},
            ({"type": "input_json_delta", "partial_json": it} for it in halves(arguments)),
        )
    ending = {"stop_reason": "tool_use" if reply.calls else "end_turn"}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 80}}
    yield {"type": "message_stop"}


def responses_events(reply: Reply, model: str, tokens: int, number: int) -> Iterator[Json]:
    output: list[Json] = []

    def event(kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "output_index": len(output), **fields}

    def done(item: Json) -> Iterator[Json]:
        yield event("output_item.done", item=item)
        output.append(item)

    response = {"id": f"resp_{number}", "object": "response", "model": model, "output": output}
    yield {"type": "response.created", "response": response}

    reasoning = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
    yield event("output_item.added", item=reasoning)
    yield from done({**reasoning, "encrypted_content": "gAAAA" * 20})

    message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": []}
    part = {"type": "output_text", "text": "", "annotations": []}
    place = {"item_id": message["id"], "content_index": 0}
    yield event("output_item.added", item=message)
    yield event("content_part.added", part=part, **place)
    for word in reply.words:
        part["text"] += word
        yield event("output_text.delta", delta=word, logprobs=[], **place)
    yield from done({**message, "status": "completed", "content": [part]})

    for id, name, arguments in reply.calls:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        yield event("output_item.added", item={**call, "arguments": ""})
        for half in halves(arguments):
            yield event("function_call_arguments.delta", item_id=call["id"], delta=half)
        yield from done({**call, "arguments": json.dumps(arguments), "status": "completed"})

    usage = {"input_tokens": tokens, "output_tokens": 80, "total_tokens": tokens + 80}
    yield {"type": "response.completed", "response": {**response, "usage": usage}}


def chat_events(reply: Reply, model: str, tokens: int) -> Iterator[Json]:
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": model}

    def chunk(finish_reason: str | None = None, **delta: Any) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield chunk(role="assistant", content="")
    for word in reply.words:
        yield chunk(content=word)
    for index, (id, name, arguments) in enumerate(reply.calls):
        start = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        yield chunk(tool_calls=[{"index": index, **start}])
        for half in halves(arguments):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    yield chunk("tool_calls" if reply.calls else "stop")
    usage = {"prompt_tokens": tokens, "completion_tokens": 80, "total_tokens": tokens + 80}
    yield {**head, "choices": [], "usage": usage}
