"""The cost model. A schedule counts its work by kind, and each kind has a price.

A symbolic size is unknown, so the counts are arrays, with an entry for each of many likely calls.
"""

import abc
import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from opweave import dims
from opweave.dialect.core.scalar import Loop
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.kernel.stages import Kernel, extent_of
from opweave.lowering.cpu.schedules.prices import PRICES
from opweave.lowering.schedules import Schedule
from opweave.runtime.cpu.machine import Machine

THREADS = 4  # Code does not depend on the number of threads, so it is chosen for a few.
LAUNCH, WAKING = 300, 2000  # The nanoseconds of any launch, and of sharing out its tasks.
# Added to each call's time, so that calls which are quick anyway count for little.
UNNOTICED = 5000
CALLS = 256
MOST_ELEMENTS, MOST_POINTS = 2**24, 2**32  # Of a tensor and of a stage, in a likely call.

Count: TypeAlias = Any  # A number, or an array of one for each call.


class Calls:
    """Values of the symbolic dims. Calling it with a size gives that size in each call."""

    def __init__(self, values: Mapping[str, Count]) -> None:
        self.values, self._known = values, dict[Size, Count]()

    def __call__(self, size: Size) -> Count:
        if isinstance(size, int):
            return float(size)  # Products of sizes may be too large for NumPy's integers.
        if size not in self._known:
            terms = (math.prod(map(self._atom, m)) * c for m, c in size.terms.items())
            self._known[size] = sum(terms)
        return self._known[size]

    def _atom(self, atom: Atom) -> Count:
        if isinstance(atom, Quotient):
            return self(atom.dividend) // np.maximum(self(atom.divisor), 1)
        return (
            np.maximum(self(atom.value), 0) if isinstance(atom, Clamp) else self.values[atom.text]
        )

    def trips(self, loop: Loop) -> Count:
        count = self(loop.extent)
        return max(count, 1.0) if isinstance(loop.extent, int) else count.clip(1)

    def points(self, loops: Iterable[Loop]) -> Count:
        return math.prod(map(self.trips, loops))


@functools.lru_cache(maxsize=4)
def likely_calls(kernel: Kernel) -> Calls:
    """Every order of magnitude of each dim, in combinations that are not absurdly large."""
    if not kernel.sizes:
        return Calls({})
    rng = np.random.RandomState(0)  # Unlike newer generators, it promises the same numbers.
    # In half of the calls the dims are alike, and in the others one is much longer than the rest.
    shares = rng.random_sample((len(kernel.sizes), CALLS)) ** np.resize([0.3, 2], CALLS)
    bits = shares / shares.max(0) * rng.uniform(3, 21, CALLS)
    bits *= rng.random_sample(bits.shape) > 0.1  # A batch is often one.
    limits = [(dims.product(x.shape), MOST_ELEMENTS) for x in (*kernel.inputs, *kernel.outputs)]
    limits += [(extent_of(stage.loops), MOST_POINTS) for stage in kernel.stages]
    for _ in range(12):
        calls = Calls(dict(zip(kernel.sizes, np.round(2**bits), strict=True)))
        too_large = functools.reduce(np.logical_or, (calls(n) > most for n, most in set(limits)))
        overshoots = [_overshoots(kernel, name, calls) for name in kernel.sizes]
        if not (np.any(too_large) or np.any(overshoots)):
            break
        bits = np.where(overshoots, bits * 0.6, np.where(too_large, bits * 0.85, bits))
    return calls


def _overshoots(kernel: Kernel, name: str, calls: Calls) -> Count:
    """Whether a dim leaves nothing of a loop that it shortens, as `k` may for `n - k`."""
    symbol, found = dims.Symbol.intern(name), np.zeros(CALLS, bool)
    for extent in {loop.extent for loop in kernel.loops}:
        if dims.terms(extent).get((symbol,), 0) < 0:
            found |= calls(extent) < 1
    return found


class Work(collections.defaultdict[str, Count]):
    """How much a kernel does of each kind in `PRICES`, and in how many tasks."""

    def __init__(self, tasks: Count = 1) -> None:
        super().__init__(float)
        self.tasks = tasks

    def nanoseconds(self, prices: Mapping[str, float], threads: int) -> Count:
        # A size such as `n - 2` may be negative, in a call that would be refused.
        alone = np.maximum(sum(count * prices[kind] for kind, count in self.items()), 0)
        tasks = np.maximum(self.tasks, 1)  # Threads even out many of them.
        share = np.where(tasks < 4 * threads, -(-tasks // threads) / tasks, 1 / threads)
        return LAUNCH + np.minimum(alone, WAKING + alone * share)


class CpuSchedule(Schedule):
    @abc.abstractmethod
    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        """What it does, but for moving the kernel's tensors once, which all schedules do."""

    def whole_work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        work = self.work(kernel, machine, calls)
        work["byte"] += calls(kernel.bytes)
        return work

    def costs(self, kernel: Kernel, machine: Machine, calls: Calls) -> Count:
        prices = PRICES[machine.has_masks]
        return UNNOTICED + self.whole_work(kernel, machine, calls).nanoseconds(prices, THREADS)

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        return float(np.exp(np.mean(np.log(self.costs(kernel, machine, likely_calls(kernel))))))
