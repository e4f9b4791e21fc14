"""Schedules for reductions and matrix-vector products: several threads share each row."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opweave import dims
from opweave.dialect.core.scalar import Loop
from opweave.dims import Size
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_long, steps_of
from opweave.lowering.gpu.schedules.accesses import (
    TYPICAL_DIM,
    accesses_of,
    closest_loop,
    ending_with,
    most_sites,
    typical,
    whole_run,
)
from opweave.lowering.schedules import BySize, Schedule, misfit, points, power_of_two
from opweave.runtime.gpu.target import Target

THREADS = 256
KEPT = 32  # Elements of a row that a thread can keep in registers.
SPAN = 16  # Runs that a thread takes from its part of a row, when workgroups share the row.
MOST_TRIPS = 256
LONG, LONGEST = 2**13, 2**18  # Rows of a symbolic length are tuned for each side of the first.


def reduced_loops(kernel: Kernel) -> tuple[Loop, ...]:
    return next(stage.inner for stage in kernel.stages if stage.inner)


@dataclass(frozen=True)
class Rows(Schedule):
    """A workgroup has `slots` times `lanes` threads. A slot has `rows` rows, read in `run`s.

    Neighbouring threads follow the loop `closest`. If it `splits`, several workgroups share a row.
    """

    closest: Loop
    lanes: int
    slots: int
    rows: int
    run: int
    unroll: int
    splits: bool = False

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
        if not any(stage.inner for stage in kernel.stages):
            return
        length = extent_of(reduced_loops(kernel))
        long = _variants(best_rows(kernel, target, _assumed_length(length)))
        if isinstance(length, int):
            yield from long
            return
        short = _variants(best_rows(kernel, target, min(typical(length), LONG)))
        yield from (BySize(length, LONG, *pair) for pair in zip(short, long, strict=True))

    def cycles(self, kernel: Kernel, target: Target) -> float:
        best = best_rows(kernel, target, _assumed_length(extent_of(reduced_loops(kernel))))
        sizes = misfit((self.lanes, best.lanes), (self.unroll, best.unroll))
        return sizes * (1 if self.splits == best.splits else 2) * points(kernel, TYPICAL_DIM)

    def loops(self, kernel: Kernel) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
        """The outer loops and the inner ones, in the order in which threads take them."""
        inner = reduced_loops(kernel)
        outer = [loop for loop in kernel.loops if loop not in inner]
        return ending_with(outer, self.closest), ending_with(inner, self.closest)

    def blocks(self, kernel: Kernel) -> Size:
        return dims.ceil_divide(extent_of(self.loops(kernel)[0]), self.slots * self.rows)


def _assumed_length(length: Size) -> int:
    return length if isinstance(length, int) else LONGEST


def _variants(best: Rows) -> list[Rows]:
    return [best, replace(best, lanes=best.lanes // 2 or 1), replace(best, unroll=1, splits=False)]


@functools.lru_cache(maxsize=8)
def best_rows(kernel: Kernel, target: Target, length: int) -> Rows:
    """For rows of about `length`."""
    inner = reduced_loops(kernel)
    outer = tuple(loop for loop in kernel.loops if loop not in inner)
    swept = [stage for stage in kernel.stages if inner[0] in stage.loops]
    accesses, most = accesses_of(swept), min(most_sites(swept, target), KEPT)
    closest = closest_loop(accesses, [*outer, *inner])
    assert closest is not None
    by_column, run = closest in outer, whole_run(accesses, closest, min(most, 16))
    rows, run = (run, 1) if by_column else (1, run)
    slots, runs = typical(extent_of(outer)) // rows, max(length, 1) // run
    passes = sum(bool(step.loops) for step in steps_of(kernel.stages, outer))
    fewest_slots = min(power_of_two(slots), max(16 // rows, 4)) if by_column else 1
    widest = min(target.most_threads, 512 if by_column else 1024) // fewest_slots
    lanes = 1 if by_column else min(power_of_two(runs) // 2 or 1, target.neighbours)
    while lanes < widest and (
        runs > lanes * MOST_TRIPS
        or (passes > 1 and runs * run * rows > lanes * KEPT // (2 if lanes < THREADS else 1))
        or (slots * lanes < 2 * THREADS * target.units and runs > lanes)
    ):
        lanes *= 2
    slots = max(min(min(THREADS, target.most_threads) // lanes, power_of_two(slots)), fewest_slots)
    found = Rows(closest, lanes, slots, rows, run, max(most // rows // run, 1))
    is_few = not isinstance(blocks := found.blocks(kernel), int) or blocks < target.units
    is_worth_it = length > LONG and is_long(extent_of(inner), 2 * lanes * run * SPAN)
    return replace(found, splits=is_few and is_worth_it and passes == 1)
