"""Runs the state machines as one pure function.

A machine here has no callbacks, and its guards only read booleans, the *facts*. So its answer
depends on nothing but (state, trigger, facts) and is computed once. That also keeps instances
away from threads, which cannot share one.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

from statemachine import State, StateMachine
from statemachine.exceptions import TransitionNotAllowed

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.errors import ConflictError


class Machine(StateMachine):
    """A state machine that refuses illegal triggers and lists the facts that it reads."""

    facts: ClassVar[tuple[str, ...]] = ()


class LifecycleMachine(Machine):
    """A session, from its start to its archive."""

    facts = ("autonomous", "due", "lane_free", "may_retry", "may_requeue")

    new = State(initial=True)
    active = State()
    ingress_pending = State()
    ingress_in_progress = State()
    ingress_failed = State()
    completed = State("Complete", value="complete", final=True)

    start = new.to(active)
    enqueue_ingress = new.to(ingress_pending)
    accept_input = active.to.itself()
    request_ingress = active.to(ingress_pending)
    start_ingress = ingress_pending.to(ingress_in_progress, cond=["due", "lane_free"])
    fail_ingress = (
        ingress_in_progress.to(ingress_pending, cond="may_retry")
        | ingress_in_progress.to(ingress_failed)
    )  # fmt: skip
    release_ingress = (
        ingress_in_progress.to(ingress_pending, cond="may_requeue")
        | ingress_in_progress.to(ingress_failed)
    )  # fmt: skip
    retry_ingress = ingress_failed.to(ingress_pending)
    complete = active.to(completed, cond="autonomous") | ingress_in_progress.to(completed)


class CommandMachine(Machine):
    """A command, from its arrival to its outcome."""

    facts = ("is_head", "abandoned")

    pending = State(initial=True)
    processing = State()
    completed = State("Complete", value="complete", final=True)

    claim = pending.to(processing, cond="is_head") | processing.to.itself(cond="abandoned")
    release = processing.to(pending)
    complete = processing.to(completed)


class BoxMachine(Machine):
    """The life of a box."""

    hydrated = State(initial=True)
    dehydrated = State()
    summarized = State()
    retired = State(final=True)

    update = hydrated.to.itself() | dehydrated.to.itself() | summarized.to.itself()
    rename = hydrated.to.itself() | dehydrated.to.itself() | summarized.to.itself()
    dehydrate = dehydrated.from_(hydrated, dehydrated, summarized)
    summarize = summarized.from_(hydrated, dehydrated, summarized)
    rehydrate = hydrated.from_(hydrated, dehydrated, summarized)
    retire = retired.from_(hydrated, dehydrated, summarized)


def next_box_phase(box_id: BoxId, phase: str, trigger: str) -> str:
    """Give a box's phase after a trigger, or refuse the trigger."""
    following = advance(BoxMachine, phase, trigger)
    if following is None:
        raise ConflictError(f"cannot {trigger} box {box_id}: it is {phase}")
    return following


@cache
def advance(machine: type[Machine], state: str, trigger: str, **facts: bool) -> str | None:
    """Give the state that a trigger leads to, or `None` if it is illegal."""
    model: Any = SimpleNamespace(state=state, **dict.fromkeys(machine.facts, False) | facts)
    try:
        machine(model).send(trigger)
    except TransitionNotAllowed:
        return None
    return str(model.state)
