"""`check_machines`: tries every order in which workers and a client can act on one session."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from graphlib import TopologicalSorter
from itertools import product
from typing import NamedTuple, TypeAlias

from statemachine import StateMachine

from kcode_session_history.domain.checks import require_count, require_list
from kcode_session_history.domain.control.policy import RetryPolicy, Rules
from kcode_session_history.domain.control.records import Phase
from kcode_session_history.domain.machines import MACHINES, advance, facts_of
from kcode_session_history.testing.clock import FakeClock
from kcode_session_history.testing.exhaustive.moves import Move, moves_from
from kcode_session_history.testing.exhaustive.promises import broken_promises, spent
from kcode_session_history.testing.exhaustive.situations import Actor, Situation
from kcode_session_history.testing.fake_surroundings import first_record

__all__ = ["Invariant", "MachineReport", "Situation", "check_machines"]

Invariant: TypeAlias = Callable[[Situation], bool | None]
"""Holds in a situation unless it returns `False` or raises `AssertionError`."""

_FULL_SEARCH_ATTEMPTS = 5  # The situations grow with the square of this.
_NOT_ABOUT_ATTEMPTS = ("write", "request_stop", "finish", "begin to complete")


class Case(NamedTuple):
    """A trigger in a state, with the facts that hold. `target` is `None` if it is refused."""

    state: str
    trigger: str
    facts: frozenset[str]
    target: str | None


@dataclass(frozen=True)
class MachineReport:
    """What `check_machines` went through."""

    cases: Mapping[str, list[Case]]
    """Every case of each machine, by the machine's name."""
    situations: int
    """How many distinct situations were reached."""
    moves: int
    """How many moves were tried in them."""
    most_attempts: int
    """The most attempts at ingress that can fail or die before somebody must retry by hand."""


def check_machines(
    policy: RetryPolicy | None = None, *, workers: int = 2, invariants: Iterable[Invariant] = ()
) -> MachineReport:
    """Check the library's rules, and your invariants, in every situation that a session can reach.

    It also checks that each of those can still complete. A failure is an `AssertionError` with the
    shortest trace that leads to it.

    All the workers act with a budget of at most five attempts. If the policy has more, a second
    search spends all of them, with one worker.
    """
    rules = Rules(RetryPolicy() if policy is None else policy)
    rules = replace(rules, claim_timeout=rules.retry.delay + timedelta(hours=1))
    invariants, budget = require_list(invariants, "invariants"), rules.retry.max_attempts
    capped = replace(rules.retry, max_attempts=min(budget, _FULL_SEARCH_ATTEMPTS))
    searches = [
        _Search(replace(rules, retry=capped), require_count(workers, "workers", 1), invariants)
    ]
    if capped != rules.retry:
        searches.append(_Search(rules, 1, invariants, _NOT_ABOUT_ATTEMPTS))
    for search in searches:
        search.run()
    return MachineReport(
        {name: _cases(machine) for name, machine in MACHINES.items()},
        sum(len(search.reached_by) for search in searches),
        sum(search.moves for search in searches),
        searches[-1].most_attempts(),
    )


class _Search:
    """A breadth-first search, so that the first trace to break a rule is a shortest one."""

    def __init__(
        self,
        rules: Rules,
        workers: int,
        invariants: list[Invariant],
        left_out: Collection[str] = (),
    ) -> None:
        self.reached_by: dict[Hashable, tuple[Situation, Move | None]] = {}
        self.moves = 0
        self._invariants, self._left_out = invariants, left_out
        self._sources: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._cheaper: dict[tuple[int, int], set[tuple[int, int]]] = defaultdict(set)
        self._waiting: deque[Situation] = deque()
        now = FakeClock()()
        actors = tuple(Actor(f"worker {n}", f"worker {n}") for n in range(1, workers + 1))
        for session_type in ("conversation", "free-time"):
            record = first_record("start", "session", session_type, now)
            self._reach(Situation(record, (), (), actors, now, rules), None)

    def run(self) -> None:
        while self._waiting:
            before = self._waiting.popleft()
            key = before.key()
            for move in moves_from(before, self._left_out):
                self.moves += 1
                for promise in broken_promises(move):
                    raise self._failure(promise, before, move)
                if move.after is not None and move.after is not before:
                    self._sources[self._reach(move.after, move)].add(key)
                    if spent(move.after) > spent(before):
                        self._cheaper[spent(move.after)].add(spent(before))
        self._check_completion()

    def most_attempts(self) -> int:
        """Return the length of the longest run of counted attempts."""
        most: dict[tuple[int, int], int] = {}
        for count in TopologicalSorter(self._cheaper).static_order():
            most[count] = max((most[it] + 1 for it in self._cheaper.get(count, ())), default=0)
        return max(most.values())

    def _reach(self, situation: Situation, move: Move | None) -> Hashable:
        # Every arrival is checked, because those with one key can differ in what a user looks at.
        for invariant in self._invariants:
            name = getattr(invariant, "__name__", repr(invariant))
            try:
                holds = invariant(situation)
            except AssertionError as error:
                raise self._failure(
                    f"{name}: {error}", move.before if move else situation, move
                ) from error
            if holds is not None and not holds:
                raise self._failure(name, move.before if move else situation, move)
        if (key := situation.key()) not in self.reached_by:
            self.reached_by[key] = situation, move
            self._waiting.append(situation)
        return key

    def _check_completion(self) -> None:
        can_complete: set[Hashable] = set()
        found: set[Hashable] = {Phase.COMPLETE}
        while found:
            can_complete |= found
            found = {source for key in found for source in self._sources[key]} - can_complete
        for key, (situation, _) in self.reached_by.items():
            if key not in can_complete:
                raise self._failure("every session can still complete", situation, None)

    def _failure(self, promise: str, situation: Situation, last: Move | None) -> AssertionError:
        trace = [last] if last else []
        while move := self.reached_by.get(situation.key(), (None, None))[1]:
            trace.append(move)
            situation = move.before
        steps = [f"the client: start a {situation.record.session_type} session", *reversed(trace)]
        story = "".join(f"\n  {number}. {step}" for number, step in enumerate(steps, 1))
        return AssertionError(f"broken: {promise}{story}")


def _cases(machine: type[StateMachine]) -> list[Case]:
    triggers = {str(it.id) for state in machine.states for it in state.transitions.unique_events}
    cases = []
    for state, trigger in product((str(it.value) for it in machine.states), sorted(triggers)):
        names = facts_of(machine, state, trigger)
        for values in product((False, True), repeat=len(names)):
            facts = dict(zip(names, values, strict=True))
            target = advance(machine, state, trigger, **facts)
            cases.append(Case(state, trigger, frozenset(filter(facts.get, facts)), target))
    return cases
