"""Schedules for scans, scatters, sequences and sorts, whose elements depend on one another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.gpu.schedules.accesses import (
    TYPICAL_DIM,
    accesses_of,
    closest_loop,
    most_sites,
    typical,
)
from opweave.lowering.schedules import Schedule, points, power_of_two
from opweave.runtime.gpu.target import Target

THREADS = 256
MOST_IN_ORDER = 8  # Updates that may meet, up to which one thread had best make them all.


@dataclass(frozen=True)
class Scan(Schedule):
    """A workgroup has `slots` rows. The `lanes` threads of a row each take a `run` at a time."""

    lanes: int
    slots: int
    run: int

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator["Scan"]:
        (stage,) = kernel.stages
        length, count = extent_of(stage.inner), power_of_two(typical(extent_of(stage.outer)))
        run = min(4, most_sites([stage], target), power_of_two(typical(length)))
        widest = min(1024 if is_long(length, 2**14) else THREADS, target.most_threads)
        for lanes in (min(power_of_two(typical(length)) // run, widest), 1):
            if lanes > 1 or not (target.cuts_loops and typical(length) > 2**12):
                yield Scan(lanes, min(max(min(THREADS, widest) // lanes, 1), count), run)

    def cycles(self, kernel: Kernel, target: Target) -> float:
        # With many columns side by side, a thread for each reads the memory in order.
        (stage,) = kernel.stages
        by_column = closest_loop(accesses_of([stage]), stage.loops) not in stage.inner
        is_busy = by_column and typical(extent_of(stage.outer)) >= THREADS * target.units // 4
        return (2 if self.lanes > 1 else 1 if is_busy else 8) * points(kernel, TYPICAL_DIM)


@dataclass(frozen=True)
class Updates(Schedule):
    """Updates that may meet are made in order by one thread, by atomics, or after bidding."""

    method: Literal["in order", "atomics", "bids"]

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator["Updates"]:
        (stage,) = kernel.stages
        if stage.kind == "sequence" or not is_long(extent_of(stage.inner), 2**10):
            yield Updates("in order")
        if stage.kind == "scatter":
            yield Updates("atomics" if stage.combiner else "bids")

    def cycles(self, kernel: Kernel, target: Target) -> float:
        turns = max(typical(extent_of(kernel.stages[0].inner)), 2)
        cost = {"in order": turns, "atomics": MOST_IN_ORDER + 0.5, "bids": MOST_IN_ORDER + 0.5}
        return cost[self.method] * points(kernel, TYPICAL_DIM)


@dataclass(frozen=True)
class MergeSort(Schedule):
    """Keys are ranked within blocks of `threads`, and then runs are merged, a phase at a time."""

    threads: int

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator["MergeSort"]:
        yield from map(MergeSort, (128, 32))

    def cycles(self, kernel: Kernel, target: Target) -> float:
        rounds = (typical(extent_of(kernel.stages[0].inner)) // self.threads).bit_length()
        return (1.0 + rounds) * points(kernel, TYPICAL_DIM)
