"""Tries every state, trigger and fact of the state machines, and every run of ingress attempts."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import NamedTuple, TypeVar

from kcode_session_history.domain.control.retry import RetryPolicy
from kcode_session_history.domain.errors import ConflictError
from kcode_session_history.domain.machines import (
    BoxMachine,
    CommandMachine,
    LifecycleMachine,
    Machine,
    advance,
)
from kcode_session_history.testing.control_scenarios import Step, Steps

N = TypeVar("N", bound=Hashable)

_STEPS = [
    Step("request_ingress"),
    Step("start_ingress"),
    Step("fail_ingress"),
    Step("fail_ingress", retryable=False),
    Step("release_ingress"),
    Step("interrupted"),
    Step("retry_ingress"),
    Step("complete"),
]


class Case(NamedTuple):
    """A trigger in a state, with the facts that hold. `target` is `None` if it is refused."""

    state: str
    trigger: str
    facts: frozenset[str]
    target: str | None


class _Situation(NamedTuple):
    phase: str
    failures: int
    deaths: int


_Edge = tuple[_Situation, str, _Situation]


@dataclass(frozen=True)
class MachineReport:
    """What `check_machines` went through."""

    cases: Mapping[str, list[Case]]
    """Every case of the `lifecycle`, `command` and `box` machines."""
    situations: int
    """The combinations of phase, failure count and death count that a session can be in."""
    most_attempts: int
    """The most attempts that can fail or die before somebody must retry by hand."""


def check_machines(retry_policy: RetryPolicy | None = None) -> MachineReport:
    """Prove that all work can end, that nothing follows the end, and that nothing loops unattended.

    Without a manual retry, failures are bounded whatever else happens. Deaths count in a row, so
    they are bounded unless a live claimer gives the session back between them.
    """
    machines = {"lifecycle": LifecycleMachine, "command": CommandMachine, "box": BoxMachine}
    cases = {name: _cases(machine) for name, machine in machines.items()}
    for name, found in cases.items():
        moves = {(case.state, case.target) for case in found if case.target}
        _check_ends(
            {case.state for case in found}, moves, "retired" if name == "box" else "complete"
        )

    edges = _explore(retry_policy or RetryPolicy())
    situations = {situation for edge in edges for situation in (edge[0], edge[2])}
    names = {it: "complete" if it.phase == "complete" else repr(it) for it in situations}
    _check_ends(set(names.values()), {(names[a], names[b]) for a, _, b in edges}, "complete")
    unattended = [edge for edge in edges if edge[1] != "retry_ingress"]
    for before, step, after in unattended:
        if after.failures < before.failures + (step == "fail_ingress"):
            raise AssertionError(f"{step} leads from {before} to {after}, and forgets a failure")
    most = _most_attempts([edge for edge in unattended if edge[1] != "release_ingress"])
    return MachineReport(cases, len(situations), most)


def _cases(machine: type[Machine]) -> list[Case]:
    states = [str(state.value) for state in machine.states]
    triggers = sorted(
        {str(event.id) for state in machine.states for event in state.transitions.unique_events}
    )
    cases = []
    combinations = product((False, True), repeat=len(machine.facts))
    for state, trigger, holds in product(states, triggers, combinations):
        facts = dict(zip(machine.facts, holds, strict=True))
        target = advance(machine, state, trigger, **facts)
        cases.append(Case(state, trigger, frozenset(filter(facts.get, facts)), target))
    return cases


def _check_ends(states: set[N], moves: set[tuple[N, N]], end: N) -> None:
    if leaving := {after for before, after in moves if before == end}:
        raise AssertionError(f"{end} leads on to {leaving}")
    can_end = {end}
    while more := {before for before, after in moves if after in can_end} - can_end:
        can_end |= more
    if stuck := states - can_end:
        raise AssertionError(f"{end} cannot be reached from {stuck}")


def _explore(policy: RetryPolicy) -> set[_Edge]:
    """Take every step, through the real decisions, from every situation that can be reached."""
    first = Steps(policy)
    first.take(Step("start"))
    waiting, seen, edges = [first], {_situation(first)}, set()
    while waiting:
        before = waiting.pop()
        for step in _STEPS:
            before.clock.advance(policy.delay)
            after = copy(before)
            after.control = copy(before.control)
            with suppress(ConflictError):
                after.take(step)
                reached = _situation(after)
                if max(reached.failures, reached.deaths) > policy.max_attempts:
                    raise AssertionError(f"{step.name} goes past the budget, to {reached}")
                edges.add((_situation(before), step.name, reached))
                if reached not in seen:
                    seen.add(reached)
                    waiting.append(after)
    return edges


def _situation(steps: Steps) -> _Situation:
    record = steps.control.record
    return _Situation(record.phase, record.ingress_failure_count, record.ingress_interruptions)


def _most_attempts(edges: Iterable[_Edge]) -> int:
    """Give the most failures and deaths on any path. There is no answer if a path loops."""
    into: dict[_Situation, list[tuple[_Situation, str]]] = {}
    for before, step, after in edges:
        into.setdefault(after, []).append((before, step))
    order = TopologicalSorter({after: [it[0] for it in ways] for after, ways in into.items()})
    most: dict[_Situation, int] = {}
    try:
        for after in order.static_order():
            ways = into.get(after, [])
            counts = (most[at] + (step in ("fail_ingress", "interrupted")) for at, step in ways)
            most[after] = max(counts, default=0)
    except CycleError as error:
        raise AssertionError(f"attempts can repeat for ever: {error.args[1]}") from None
    return max(most.values())
