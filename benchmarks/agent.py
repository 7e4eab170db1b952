"""An agent's conversation with tool calls, and the turn that the manual teaches."""

import json
from itertools import count

from benchmarks.workloads import CONTEXT, endless_texts

RESPONSES, ANTHROPIC = "openai-responses", "anthropic"
MODELS = {RESPONSES: "gpt-5", ANTHROPIC: "claude-sonnet-4-5"}


class Script:
    """Makes up a model's replies and its tools' results. Two scripts make the same ones."""

    def __init__(self, format):
        self.format, self._text, self._numbers = format, endless_texts(), count()

    def exchange(self):
        """Return a reply that calls a tool, and the tool's result."""
        number, said, output = next(self._numbers), self._text()[:200], self._text()
        arguments = {"path": f"src/module_{number}.py", "lines": [1, 80]}
        if self.format == ANTHROPIC:
            call = {"type": "tool_use", "id": f"toolu_{number}", "name": "read", "input": arguments}
            result = {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": output}
            reply = {"role": "assistant", "content": [{"type": "text", "text": said}, call]}
            return [reply], [{"role": "user", "content": [result]}]
        ids = {"call_id": f"call_{number}"}
        call = {"type": "function_call", "id": f"fc_{number}", **ids, "name": "read"}
        call |= {"arguments": json.dumps(arguments), "status": "completed"}
        return [call], [{"type": "function_call_output", **ids, "output": output}]

    def conversation(self, size):
        """Return about `size` messages: a question, five calls and an answer, again and again."""
        messages = []
        while len(messages) < size:
            messages.append({"role": "user", "content": self._text()})
            for _ in range(5):
                messages += [message for half in self.exchange() for message in half]
            messages.append(self._answer())
        return [*messages, {"role": "user", "content": self._text()}]

    def _answer(self):
        if self.format == ANTHROPIC:
            return {"role": "assistant", "content": [{"type": "text", "text": self._text()}]}
        part = {"type": "output_text", "text": self._text(), "annotations": []}
        about = {"type": "message", "id": f"msg_{next(self._numbers)}", "status": "completed"}
        return {**about, "role": "assistant", "content": [part]}


def begin(history, script, size):
    session = history.create_session(effective_context_tokens=CONTEXT)
    session.add_messages(script.conversation(size), format=script.format)
    return session


def turn(session, script, *, limit=None, copy=True):
    """Fit, ask, store the reply with its usage, and store the tool's result: two synced writes."""
    format, (reply, result) = script.format, script.exchange()
    fit = session.fit(limit, format=format)
    request = session.state.request(format, copy=copy)
    usage = {"input_tokens": fit.tokens_after, "output_tokens": 60}
    with session.batch() as batch:
        batch.add_messages(reply, format=format)
        batch.record_usage(usage, model=MODELS[format])
    session.add_messages(result, format=format)
    return request


async def sdk_turn(session, script):
    """The same turn in a session of the Agents SDK. It makes two writes too, and has no usage."""
    reply, result = script.exchange()
    items = await session.get_items()
    await session.add_items(reply)
    await session.add_items(result)
    return items
