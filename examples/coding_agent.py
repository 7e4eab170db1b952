"""A coding agent that makes 10,000 tool calls in a 32,000-token window.

Run it with `python examples/coding_agent.py [CALLS [DIRECTORY or URL]]`. It needs the `dev` extra
and no key: the real `anthropic` and `openai` SDKs talk to the strict local server in `stand_in.py`.

`work` is the whole agent. Below it are its providers, its tools, and a user who stops a reply,
approves a call after a restart, kills the agent inside a tool, and changes the provider.
"""

import multiprocessing
import random
import sys
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import cycle
from pathlib import Path
from signal import SIGKILL
from tempfile import TemporaryDirectory
from typing import Any

import anthropic
import openai
from stand_in import Json, Model, StandIn

from kcode_session_history import Session, SessionHistory
from kcode_session_history.chatend import MessageFormat, ToolCall

WINDOW = 32_000
LIMIT = 28_000
"""The rest of the window is left for the reply, and for error in the estimate."""
TASK = "Move the shop to the new payments API, and keep every test green."
TOOLS = {"read_file": "path", "run_tests": "only", "screenshot": "page", "deploy": "target"}
"""Each tool, with its one argument."""
NEEDS_APPROVAL = {"deploy"}


def work(history: SessionHistory, session: Session, provider: "Provider", tools: "Tools") -> None:
    """Work until the model has no more calls, a call needs approval, or the user says stop."""
    format = provider.format
    session.repair_unfinished_tools()  # The last process may have been killed.
    while True:
        for call in session.state.tool_calls():
            if call.status == "awaiting_approval":
                continue
            session.start_tool_call(call.id)  # After a crash, it will not be run again.
            output = session.state.recall(call.arguments) if call.name == "recall" else tools(call)
            session.add_messages(provider.result(call.id, output), format=format)
        if session.state.tool_calls():
            return  # They await approval, for days if need be.

        session.fit(LIMIT, format=format, compact=provider.summarize)
        with (
            provider.stream(session.state.request(format)) as stream,
            session.streaming_reply(format=format) as draft,
        ):
            for text in provider.text_of(stream):
                draft.write(text)
                if history.pending_stop(session.id):
                    return  # The text so far becomes the reply.
            reply = provider.reply_of(stream)
            draft.finish(reply, needs_approval=NEEDS_APPROVAL)
        session.record_usage(reply)
        if not session.state.tool_calls():
            return


class Provider(ABC):
    """What differs between the APIs. The session converts the conversation itself."""

    format: MessageFormat

    def __init__(self, session: Session) -> None:
        self.tools = [*map(self.define, TOOLS), session.state.recall_tool(self.format)]

    def summarize(self, messages: list[Json]) -> str:
        """Ask the model for a summary of the messages that are being folded."""
        prompt = [user(TASK), *messages, user("Summarize the work so far.")]
        with self.stream(self.without_calls(prompt)) as stream:
            return "".join(self.text_of(stream))

    @abstractmethod
    def stream(self, request: Json) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def text_of(self, stream: Any) -> Iterator[str]: ...

    @abstractmethod
    def reply_of(self, stream: Any) -> Any: ...

    @abstractmethod
    def without_calls(self, messages: list[Json]) -> Json: ...

    @abstractmethod
    def define(self, tool: str) -> Json: ...

    @abstractmethod
    def result(self, call_id: str, output: str | bytes) -> list[Json]: ...


class AnthropicMessages(Provider):
    format = "anthropic"

    def __init__(self, session: Session, url: str) -> None:
        super().__init__(session)
        direct = anthropic.DefaultHttpxClient(trust_env=False)  # No proxy can reach the stand-in.
        self.client = anthropic.Anthropic(base_url=url, api_key="none", http_client=direct)

    def stream(self, request: Json) -> AbstractContextManager[Any]:
        return self.client.messages.stream(
            model="claude-sonnet-4-6",
            max_tokens=2048,
            thinking={"type": "adaptive"},
            tools=self.tools,
            **request,
        )

    def text_of(self, stream: Any) -> Iterator[str]:
        return stream.text_stream

    def reply_of(self, stream: Any) -> Any:
        return stream.get_final_message()

    def without_calls(self, messages: list[Json]) -> Json:
        return {"messages": messages, "tool_choice": {"type": "none"}}

    def define(self, tool: str) -> Json:
        return {"name": tool, "input_schema": schema(tool)}

    def result(self, call_id: str, output: str | bytes) -> list[Json]:
        content: Any = output
        if isinstance(output, bytes):
            source = {"type": "base64", "media_type": "image/png", "data": base64(output)}
            content = [{"type": "image", "source": source}]
        return [user([{"type": "tool_result", "tool_use_id": call_id, "content": content}])]


class OpenAIProvider(Provider):
    def __init__(self, session: Session, url: str) -> None:
        super().__init__(session)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=direct)


class OpenAIResponses(OpenAIProvider):
    format = "openai-responses"

    def stream(self, request: Json) -> AbstractContextManager[Any]:
        return self.client.responses.stream(model="gpt-5", store=False, tools=self.tools, **request)

    def text_of(self, stream: Any) -> Iterator[str]:
        return (event.delta for event in stream if event.type == "response.output_text.delta")

    def reply_of(self, stream: Any) -> Any:
        return stream.get_final_response()

    def without_calls(self, messages: list[Json]) -> Json:
        return {"input": messages, "tool_choice": "none"}

    def define(self, tool: str) -> Json:
        return {"type": "function", "name": tool, "parameters": schema(tool), "strict": False}

    def result(self, call_id: str, output: str | bytes) -> list[Json]:
        content: Any = output
        if isinstance(output, bytes):
            content = [{"type": "input_image", "image_url": data_url(output)}]
        return [{"type": "function_call_output", "call_id": call_id, "output": content}]


class OpenAIChat(OpenAIProvider):
    format = "openai-chat"

    def stream(self, request: Json) -> AbstractContextManager[Any]:
        return self.client.chat.completions.stream(
            model="gpt-5", stream_options={"include_usage": True}, tools=self.tools, **request
        )

    def text_of(self, stream: Any) -> Iterator[str]:
        return (event.delta for event in stream if event.type == "content.delta")

    def reply_of(self, stream: Any) -> Any:
        return stream.get_final_completion()

    def without_calls(self, messages: list[Json]) -> Json:
        return {"messages": messages, "tool_choice": "none"}

    def define(self, tool: str) -> Json:
        return {"type": "function", "function": {"name": tool, "parameters": schema(tool)}}

    def result(self, call_id: str, output: str | bytes) -> list[Json]:
        result = {"role": "tool", "tool_call_id": call_id}
        if isinstance(output, str):
            return [{**result, "content": output}]
        image = {"type": "image_url", "image_url": {"url": data_url(output)}}
        return [{**result, "content": "The image follows."}, user([image])]  # Only a user has one.


def user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def schema(tool: str) -> Json:
    properties = {TOOLS[tool]: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": [*properties]}


def base64(data: bytes) -> str:
    return b64encode(data).decode()


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64(png)}"


class Tools:
    """Pretend tools, whose output has a realistic size. They only write to a scratch directory."""

    def __init__(self, directory: Path) -> None:
        self.deployments, self.hanging = directory / "deployments", directory / "hanging"

    def __call__(self, call: ToolCall) -> str | bytes:
        return getattr(self, call.name)(**call.arguments)

    def read_file(self, path: str) -> str:
        lines = 5000 if path == "package-lock.json" else random.Random(path).randint(5, 40)
        return "".join(f"{n}: total += price(order, {n})  # {path}\n" for n in range(lines))

    def run_tests(self, only: str) -> str:
        if only == "test_that_hangs":
            self.hanging.touch()
            time.sleep(3600)
        return f"{only}: 12 passed"

    def screenshot(self, page: str) -> bytes:
        return b"\x89PNG\r\n\x1a\n\0" + random.Random(page).randbytes(100_000)

    def deploy(self, target: str) -> str:
        with self.deployments.open("a") as file:
            print(target, file=file)
        return f"Deployed to {target}."


# The rest plays the user. Each run of the agent is a new process, which knows only the store.

PLOT = ("stop", "approval", "kill", "change of provider") * 3
SLOW_IMPORTS = ["anthropic.resources", "openai.resources", "kcode_session_history.wiring"]


def agent_process(location: str, id: str, provider: Any, url: str, tools: Tools) -> None:
    with SessionHistory.open(location) as history, history.open_session(id) as session:
        work(history, session, provider(session, url), tools)


def watch(agent: Any, history: SessionHistory, session: Session, tools: Tools) -> None:
    """Follow the agent from another process. Stop it if it rambles, and kill it if it hangs."""
    while agent.is_alive():
        agent.join(0.05)
        session.refresh()
        if len(session.state.draft or "") > 200 and not history.pending_stop(session.id):
            history.request_stop(session.id, idempotency_id=f"stop at {session.state.next_id}")
        if tools.hanging.exists():
            tools.hanging.unlink()
            agent.kill()
    session.refresh()


def play(location: str, server: StandIn, tools: Tools) -> Counter[str]:
    """Run the agent again and again until its work is finished, and count what happened."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_IMPORTS)
    providers = cycle([AnthropicMessages, OpenAIResponses, OpenAIChat])
    provider, happened = next(providers), Counter[str]()
    with SessionHistory.open(location) as history:
        session = history.create_session(effective_context_tokens=WINDOW)
        system = {"role": "system", "content": "You are a careful coding agent."}
        session.add_messages([system, user(TASK)], format=provider.format)
        while True:
            arguments = location, session.id, provider, server.url, tools
            agent = processes.Process(target=agent_process, args=arguments, daemon=True)
            agent.start()
            watch(agent, history, session, tools)
            if agent.exitcode == -SIGKILL:
                happened["kills"] += 1
            elif agent.exitcode:
                raise SystemExit("the agent failed")
            elif stop := history.pending_stop(session.id):
                happened["stops"] += 1
                history.complete_stop(stop.id)
                session.add_messages([user("Less talk, please.")], format=provider.format)
            elif waiting := session.state.tool_calls():
                happened["approvals"] += 1
                session.approve(waiting[0].id)
            elif not server.model.is_finished:
                happened["changes of provider"] += 1
                provider = next(providers)
                session.add_messages([user("Yes, go on.")], format=provider.format)
            else:
                history.finish(session.id)
                return happened


def main(calls: int = 10_000, location: str | None = None, plot: Sequence[str] = PLOT) -> Json:
    """Play the whole story, and return its figures."""
    model = Model(calls, plot)
    with TemporaryDirectory() as scratch, StandIn(model, WINDOW, TASK).running() as server:
        tools = Tools(Path(scratch))
        happened = play(location or f"{scratch}/data", server, tools)
        happened["deployments"] = len(tools.deployments.read_text().splitlines())
    return {"tool calls": model.calls_made, **happened, "refused": server.refused, **server.seen}


if __name__ == "__main__":
    figures = main(*map(int, sys.argv[1:2]), *sys.argv[2:3])
    for name, figure in figures.items():
        print(f"{name:40}{figure:8,}")
