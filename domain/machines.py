"""Runs the state machines as one pure function.

A machine here has no callbacks, and its guards only read booleans, the *facts*. So its answer
depends on nothing but (state, trigger, facts) and is computed once. That also keeps instances
away from threads, which cannot share one.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

from statemachine import StateMachine
from statemachine.exceptions import TransitionNotAllowed


class Machine(StateMachine):
    """A state machine that refuses illegal triggers and lists the facts that it reads."""

    facts: ClassVar[tuple[str, ...]] = ()


@cache
def advance(machine: type[Machine], state: str, trigger: str, **facts: bool) -> str | None:
    """Give the state that a trigger leads to, or `None` if it is illegal."""
    model: Any = SimpleNamespace(state=state, **dict.fromkeys(machine.facts, False) | facts)
    try:
        machine(model).send(trigger)
    except TransitionNotAllowed:
        return None
    return str(model.state)
