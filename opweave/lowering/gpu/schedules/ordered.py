"""Schedules for scans, scatters, sequences and sorts, whose elements depend on one another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.gpu.schedules.accesses import (
    TYPICAL_DIM,
    accesses_of,
    closest_loop,
    most_sites,
    typical,
)
from opweave.lowering.gpu.schedules.rows import LONG, LONGEST
from opweave.lowering.schedules import BySize, Schedule, assumed, points, power_of_two
from opweave.runtime.gpu.target import Target

THREADS = 256
MOST_SELECTED = 256
MOST_IN_ORDER = 8  # Updates that may meet, up to which one thread had best make them all.


@dataclass(frozen=True)
class Scan(Schedule):
    """A workgroup has `slots` rows. The `lanes` threads of a row each take a `run` at a time.

    With a `span`, rows are cut into parts of so many trips, and a slot has one part.
    """

    lanes: int
    slots: int
    run: int
    span: int = 0

    @staticmethod
    def by_rows(stage: Stage, target: Target) -> "Scan":
        length, count = extent_of(stage.inner), power_of_two(typical(extent_of(stage.outer)))
        run = min(4, most_sites([stage], target), power_of_two(typical(length)))
        threads = min(THREADS, target.most_threads)
        lanes = min(power_of_two(typical(length)) // run, threads)
        return Scan(lanes, min(threads // lanes, count), run)

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
        (stage,) = kernel.stages
        length, count = extent_of(stage.inner), power_of_two(typical(extent_of(stage.outer)))
        wide, threads = Scan.by_rows(stage, target), min(THREADS, target.most_threads)
        for whole, parts, limit in [
            (wide, Scan(threads, 1, wide.run, 4), LONG),
            (Scan(1, min(threads, count), wide.run), Scan(1, threads, wide.run, 16), 256),
        ]:
            if whole.lanes > 1 or not (target.cuts_loops and typical(length) > 2**12):
                yield whole
            if is_long(length, limit):
                yield parts if isinstance(length, int) else BySize(length, limit, whole, parts)

    def cycles(self, kernel: Kernel, target: Target) -> float:
        (stage,) = kernel.stages
        rows, busy = extent_of(stage.outer), THREADS * target.units
        # With columns side by side, a thread for each reads the memory in order.
        closest = closest_loop(accesses_of([stage]), stage.loops)
        by_column = closest is not None and closest in stage.outer and typical(closest.extent) >= 8
        scattering = 1 if by_column == (self.lanes == 1) else 8
        # Parts read everything twice. Rows of a symbolic number may be few.
        idling = 1.5 if self.span else max(busy / (assumed(rows, 1) * self.lanes), 1)
        return scattering * idling * points(kernel, TYPICAL_DIM)


@dataclass(frozen=True)
class Updates(Schedule):
    """Updates that may meet are made in order by one thread, by atomics, or after bidding."""

    method: Literal["in order", "atomics", "bids"]

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
        (stage,) = kernel.stages
        is_wide = stage.combiner and stage.target.dtype.size_in_bytes == 8
        can_meet = stage.kind == "scatter" and (target.has_wide_atomics or not is_wide)
        if not (can_meet and is_long(extent_of(stage.inner), 2**10)):
            yield Updates("in order")
        can_bid = target.has_wide_atomics or not is_long(extent_of(stage.inner), 2**31 - 1)
        if can_meet and (stage.combiner or can_bid):
            yield Updates("atomics" if stage.combiner else "bids")
        elif can_meet:  # A bid has only 32 bits.
            yield BySize(extent_of(stage.inner), 2**31 - 1, Updates("bids"), Updates("in order"))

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


@dataclass(frozen=True)
class Selection(Schedule):
    """A workgroup has `slots` rows, whose `lanes` threads each keep up to `held` keys in registers.

    It takes `levels` phases to narrow a row down to what one workgroup then chooses from.
    """

    lanes: int
    slots: int
    held: int
    levels: int

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
        (stage,) = kernel.stages
        length, count = extent_of(stage.inner), stage.sorted_count
        threads, held = min(THREADS, target.most_threads), min(most_sites([stage], target), 16)
        if not isinstance(count, int) or not 0 < count <= MOST_SELECTED or count == length:
            return
        held = max(held, power_of_two(4 * count) // threads)  # So that each level narrows.

        def for_rows_of(length: int) -> Selection:
            lanes, levels = min(power_of_two(-(-length // held)), threads), 0
            while length > threads * held:
                length, levels = -(-length // (threads * held)) * count, levels + 1
            rows = power_of_two(typical(extent_of(stage.outer)))
            return Selection(lanes, min(threads // lanes, rows), held, levels)

        if isinstance(length, int):
            yield for_rows_of(length)
        else:
            yield BySize(length, LONG, for_rows_of(threads * held), for_rows_of(LONGEST))

    def cycles(self, kernel: Kernel, target: Target) -> float:
        # In the time of a round of merging, each key can be offered for this many ranks.
        return typical(kernel.stages[0].sorted_count) / 16 * points(kernel, TYPICAL_DIM)
