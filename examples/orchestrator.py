"""A small orchestration service: commands in, turns out, a stop, an end, and ingress.

Run it with `python examples/orchestrator.py [DIRECTORY or URL]`. The model is scripted, so it needs
no key. Any number of `Orchestrator`s and workers may serve one store, from any process.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle
from tempfile import TemporaryDirectory
from threading import Event
from uuid import uuid4

from kcode_session_history import (
    ConflictError,
    IngressJob,
    IngressWorker,
    NotFoundError,
    Phase,
    SessionCommand,
    SessionHistory,
)
from kcode_session_history.chatend import BoxOwner, CustomEvent

POLL_SECONDS = 0.01

logger = logging.getLogger("orchestrator")

Model = Callable[[str], Iterator[str]]
"""Takes the model input, and streams the words of a reply."""


class Answered(CustomEvent, label="answered"):
    """The newest question has its reply."""

    box: int


class Orchestrator:
    """Answers each session's commands, in order."""

    def __init__(self, history: SessionHistory, model: Model) -> None:
        self.history = history
        self.model = model
        self._shutdown = Event()

    def run(self) -> None:
        while not self._shutdown.wait(POLL_SECONDS):
            self.step()

    def stop(self) -> None:
        self._shutdown.set()

    def step(self) -> None:
        for head in self.history.claimable_commands():
            try:
                with self.history.processing(head.id) as claim:
                    claim.outcome = self._handle(claim.command)
            except (ConflictError, NotFoundError):
                pass  # Another orchestrator got there first, or has taken the command over.
            except Exception:
                # The attempt is counted, and the command is retried a few times at most.
                logger.exception("command %s failed", head.id)
        # A stop is done with once the turn that it cancelled, if any, is over.
        for stop in self.history.stop_heads():
            with suppress(NotFoundError):
                turn = stop.command_id and self.history.get_command(stop.command_id)
                if stop.scope == "turn" and (not turn or turn.status == "complete"):
                    self.history.complete_stop(stop.id)

    def _handle(self, command: SessionCommand) -> dict[str, object]:
        match command.kind, command.payload:
            case "message", {"text": str(text)}:
                return self._take_turn(command, text)
            case "end", _:
                self.history.request_ingress(command.conversation_id)
                return {"ended": True}
        # No retry could help, so the client is told at once.
        return {"error": {"code": "malformed", "message": "send a message with text, or an end"}}

    def _take_turn(self, command: SessionCommand, text: str) -> dict[str, object]:
        # After a crash the command comes again. Each batch is written once, however often it runs.
        with self.history.open_session(command.conversation_id) as session:
            with session.batch(f"{command.id}:question") as batch:
                batch.create_box("User message", BoxOwner.USER, text)

            if not session.state.has_batch(f"{command.id}:reply"):
                words = []
                for word in self.model(session.state.render()):
                    if self.history.get_command(command.id).cancel_requested:
                        return {"stopped": True}
                    words.append(word)
                with session.batch(f"{command.id}:reply") as batch:
                    box = batch.create_box("Reply", BoxOwner.AGENT, " ".join(words))
                    batch.record(Answered(box=box))
            reply = session.state.boxes[session.state.last_event_of(Answered).box]
            return {"reply": reply.canonical.content.text}


def remember(job: IngressJob) -> None:
    """The ingress handler. A real one would write to a knowledge base."""
    for box in job.session.state.boxes.values():
        if box.owner == BoxOwner.USER:
            job.check()
            with job.session.batch(f"remember:{box.id}") as batch:
                text = f"The user asked: {box.canonical.content.text}"
                batch.create_box("Memory", BoxOwner.AGENT, text)


def scripted_model(prompt: str) -> Iterator[str]:
    if "every wave" not in prompt:
        yield from ("Low", "tide", "is", "at", "12:31.")
        return
    for word in cycle(["And", "another."]):
        time.sleep(POLL_SECONDS)
        yield word


def client(history: SessionHistory) -> None:
    """What a browser would do, through the HTTP routes."""
    id = history.start(idempotency_id=str(uuid4()), effective_context_tokens=200_000).value.id

    def send(kind: str, **payload: str) -> str:
        key = str(uuid4())
        return history.enqueue_command(id, idempotency_id=key, kind=kind, payload=payload).value.id

    question = send("message", text="When is low tide?")
    print("turn 1:", wait_for(lambda: history.get_command(question).outcome))

    question = send("message", text="Describe every wave.")
    wait_for(lambda: history.get_command(question).status == "processing")
    history.request_stop(id, idempotency_id=str(uuid4()))
    print("turn 2:", wait_for(lambda: history.get_command(question).outcome))

    send("end")
    wait_for(lambda: history.get(id).phase is Phase.COMPLETE)
    print("archived:", [box.name for box in history.read(id).state.boxes.values()])


def wait_for(condition: Callable[[], object], seconds: float = 60) -> object:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the service did not answer")
        time.sleep(POLL_SECONDS)
    return result


def main(location: str | None = None) -> None:
    with ExitStack() as stack:
        location = location or stack.enter_context(TemporaryDirectory())
        history = stack.enter_context(SessionHistory.open(location))
        pool = stack.enter_context(ThreadPoolExecutor())
        worker = IngressWorker(history, remember, poll_seconds=POLL_SECONDS)
        for service in (Orchestrator(history, scripted_model), worker):
            stack.callback(pool.submit(service.run).result)  # raises what the service raised
            stack.callback(service.stop)
        client(history)


if __name__ == "__main__":
    main(*sys.argv[1:2])
