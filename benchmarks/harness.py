"""Times contenders side by side, and collects the rows of the report."""

import gc
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

SUITES = {}


def suite(function):
    """Register `function(directory, scale)`, which yields rows. `scale` is 1 or 10."""
    SUITES[function.__name__] = function
    return function


def race(contenders, *, rounds=9, calls=5, prepare=None, average=statistics.median):
    """Return each contender's seconds for a call. They take turns, so noise hits all alike."""
    samples = defaultdict(list)
    for round_number in range(rounds + 1):
        if prepare:
            prepare()
        for name, call in contenders.items():
            if calls == 1 or average is statistics.fmean:
                gc.collect()  # one contender's garbage is not the next one's cost
            for _ in range(calls):
                start = time.perf_counter()
                result = call()
                elapsed = time.perf_counter() - start
                del result
                if round_number:  # the first round warms up
                    samples[name].append(elapsed)
    return {name: average(times) for name, times in samples.items()}


def format_time(amount, unit):
    steps = {
        "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")],
        "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")],
    }
    size, name = next((step for step in steps[unit] if abs(amount) >= step[0]), steps[unit][-1])
    return f"{figure(amount / size)} {name}"


def figure(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.{1 if number >= 10 else 2}f}"


@dataclass
class Row:
    """Ours beside another figure. The ratio is a cost with `within`, or else a speed-up."""

    name: str
    ours: float
    beside: str
    theirs: float
    at_least: float | None = None
    within: float | None = None
    goal: float | None = None
    unit: str = "s"

    @property
    def ratio(self):
        return self.ours / self.theirs if self.within else self.theirs / self.ours

    def meets(self, bar):
        return self.ratio <= bar if self.within else self.ratio >= bar

    def cells(self):
        bar, prefix = self.within or self.at_least, "≤ " if self.within else "≥ "

        def verdict(bar):
            return f"{prefix}{bar:g}x {'met' if self.meets(bar) else '**missed**'}" if bar else ""

        return [
            self.name,
            format_time(self.ours, self.unit),
            f"{self.beside}: {format_time(self.theirs, self.unit)}",
            f"{figure(self.ratio)}x {'of it' if self.within else 'as fast'}",
            verdict(bar),
            verdict(self.goal),
        ]


def beside_peers(name, times, bars):
    """Give a row for each peer in `times`. `bars` has `(at least, goal)` for those with targets."""
    for peer, theirs in times.items():
        if peer != "ours":
            at_least, goal = bars.get(peer, (None, None))
            yield Row(name, times["ours"], peer, theirs, at_least=at_least, goal=goal)


def growth(name, times, *, linear):
    """Compare the largest size in `times` with the smallest. Twice the job's growth is allowed."""
    small, large = min(times), max(times)
    allowed = 2 * large // small if linear else 2
    return Row(f"{name}, {large:,}", times[large], f"at {small:,}", times[small], within=allowed)
