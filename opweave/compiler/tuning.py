"""Finds each kernel's fastest schedule by timing the candidates in the whole program."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from opweave.kernel.stages import Kernel
from opweave.lowering.schedules import Chooser, Schedule, forcing
from opweave.runtime.profile import Event

MOST_CANDIDATES = 12  # Of each kernel, in the order of their estimates.
TURNS = 9
LEAST_GAIN = 1.03  # Less may be noise.

Run = Callable[[], Sequence[Event]]


@dataclass
class Trials:
    """One kernel's candidates, the untuned choice first, and the times of each in nanoseconds."""

    kernel: Kernel
    ranked: Sequence[Schedule]
    sizes: dict[str, int] = field(default_factory=dict)
    times: dict[Schedule, list[int]] = field(default_factory=lambda: defaultdict(list))

    def candidates(self) -> list[Schedule]:
        """Where the untuned choice depends on a size, only its branch for these sizes changes."""
        others = dict.fromkeys(schedule.chosen(self.sizes) for schedule in self.ranked)
        # The best two of each family come first, since estimates differ most between families.
        before = defaultdict[type, Iterator[int]](itertools.count)
        ordered = sorted(others, key=lambda schedule: next(before[type(schedule)]) > 1)
        return [self.ranked[0].with_chosen(self.sizes, other) for other in ordered]

    def again(self, schedule: Schedule, kernel: Kernel, ranked: Sequence[Schedule]) -> Schedule:
        """The same candidate in another trace, which names anew the sizes that depend on data."""
        if kernel.sizes == self.kernel.sizes:
            return schedule
        sizes = dict(zip(kernel.sizes, map(self.sizes.__getitem__, self.kernel.sizes), strict=True))
        pairs = zip(self.candidates(), Trials(kernel, ranked, sizes).candidates(), strict=False)
        return dict(pairs).get(schedule, ranked[0])

    def nanoseconds(self, schedule: Schedule) -> float:
        """Other work on the machine only ever adds time, so this is a low quartile."""
        return statistics.quantiles(self.times[schedule], method="inclusive")[0]

    def winner(self) -> Schedule:
        untuned = self.ranked[0]
        best = min(self.times, key=self.nanoseconds)
        return best if self.nanoseconds(best) * LEAST_GAIN < self.nanoseconds(untuned) else untuned


def time_candidates(build: Callable[[], Run], most: int = MOST_CANDIDATES) -> dict[str, Trials]:
    """`build` compiles the program, and gives what runs it. Each build tries one of each kernel."""
    found: dict[str, Trials] = {}

    def untuned(kernel: Kernel, ranked: Sequence[Schedule]) -> Schedule:
        return found.setdefault(kernel.name, Trials(kernel, ranked)).ranked[0]

    with forcing(untuned):
        runs = [build()]
    sizes = {event.kernel: dict(event.sizes) for event in runs[0]()}
    for name in found.keys() & sizes:
        found[name].sizes = sizes[name]
    offers = {name: found[name].candidates()[:most] for name in found.keys() & sizes}
    choices = [
        {name: each[number] for name, each in offers.items() if number < len(each)}
        for number in range(max(map(len, offers.values()), default=1))
    ]
    for chosen in choices[1:]:
        with forcing(_choosing(found, chosen)):
            runs.append(build())
    for _ in range(TURNS):  # In turns, so that a busy moment is not blamed on one candidate.
        for chosen, run in zip(choices, runs, strict=True):
            run()
            spent: dict[str, int] = defaultdict(int)
            for event in run():
                spent[event.kernel] += event.end - event.start
            for name, schedule in chosen.items():
                found[name].times[schedule].append(spent[name])
    return found


def _choosing(trials: dict[str, Trials], chosen: dict[str, Schedule]) -> Chooser:
    def choose(kernel: Kernel, ranked: Sequence[Schedule]) -> Schedule:
        if kernel.name not in chosen:
            return ranked[0]
        return trials[kernel.name].again(chosen[kernel.name], kernel, ranked)

    return choose


def winners(trials: dict[str, Trials]) -> Chooser:
    return _choosing(trials, {name: each.winner() for name, each in trials.items() if each.times})
