"""Schedules for maps, reductions, scatters and sequences: vectors along one of their loops."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from opweave.dialect.core.scalar import Loop
from opweave.kernel.loops import are_alike, merge_loops, stride
from opweave.kernel.pieces import Piece, cut_along, pieces_of
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_long, last_reads, steps_of
from opweave.lowering.cpu.schedules.accesses import (
    accesses_of,
    is_interleaved,
    is_transposed,
    near_offsets,
    vector_width,
)
from opweave.lowering.cpu.schedules.costs import Calls, CpuSchedule, Work
from opweave.lowering.cpu.schedules.counting import Counter
from opweave.lowering.schedules import power_of_two
from opweave.runtime.cpu.machine import Machine

STAGED_ROWS = 64
STREAMS = 8  # Rows that a wide tile reads side by side: as many as prefetchers follow well.
FEW_LANES = 4  # A piece that is no longer is not worth a mask.
WIDEST_BLOCK = 8192
MOST_PIECES = 81  # Both borders of four axes.


def outer_loops(kernel: Kernel) -> list[Loop]:
    inner = {loop for stage in kernel.stages for loop in stage.inner}
    return [loop for loop in kernel.loops if loop not in inner]


@functools.lru_cache(maxsize=8)
def with_lanes(kernel: Kernel, loops: tuple[Loop, ...]) -> tuple[Kernel, Loop]:
    """The kernel, with one loop in place of those that the lanes run along."""
    return merge_loops(kernel, loops) if len(loops) > 1 else (kernel, loops[0])


@dataclass(frozen=True)
class Tiles(CpuSchedule):
    """A task has `block` positions of a loop that is not reduced, and walks the inner loops.

    The lanes may run along a short loop and the one around it together. A task also walks `across`,
    the second loop that accesses need to be transposed in blocks, or interleaved.
    """

    lanes: tuple[Loop, ...]
    across: Loop | None
    block: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Tiles"]:
        for loops in lane_choices(kernel, machine):
            merged, lane = with_lanes(kernel, loops)
            across = _across(merged, lane)
            width = vector_width(merged.stages, machine, lane, lane.extent)
            for block in (_best_block(merged, lane, across, width), *_widths(width, lane, machine)):
                yield Tiles(loops, across, block)

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        kernel, lane = with_lanes(kernel, self.lanes)
        others = [loop for loop in outer_loops(kernel) if loop not in (lane, self.across)]
        work = Work(calls.points(others) * -(-calls.trips(lane) // self.block))
        work["task"], counter = work.tasks, Counter(kernel, machine, calls, work)
        for step in steps_of(kernel.stages, [*others, lane]):
            width = min(vector_width(step.stages, machine, lane, self.block), self.block)
            block = self.block if step.loops or width == self.block else None
            row = step.loops[-1] if step.loops else None
            counter.sweep(step.stages, [*others, *step.loops], lane, width, block, row)
            if any(stage.kind == "reduce" for stage in step.stages):
                passes = -(-calls.points(step.loops) // pass_height(self.block, width))
                work["pass"] += calls.points(others) * passes * -(-calls.trips(lane) // width)
        return work


def pass_height(block: int, width: int) -> int:
    """The rows of a reduction that a tile adds up in registers. A wide one reads few at a time."""
    return STREAMS if block > 4 * width else STAGED_ROWS


def _widths(widest: int, lane: Loop, machine: Machine) -> list[int]:
    """A symbolic length may be very short."""
    if isinstance(lane.extent, int):
        return [min(x, widest, power_of_two(lane.extent)) for x in (widest, machine.lanes)]
    return [widest, min(widest, machine.lanes), min(widest, 4)]


def lane_choices(kernel: Kernel, machine: Machine) -> list[tuple[Loop, ...]]:
    outer = outer_loops(kernel)
    pairs = (x for x in itertools.pairwise(outer) if _repeats_in_lanes(kernel, machine, x))
    return [*((loop,) for loop in reversed(outer)), *pairs]


def _repeats_in_lanes(kernel: Kernel, machine: Machine, pair: tuple[Loop, Loop]) -> bool:
    """Whether lanes along both loops at once would all be near one another."""
    extent = pair[1].extent
    if not (extent in (2, 4, 8) and extent < machine.lanes and are_alike(kernel, *pair)):
        return False
    merged, lane = with_lanes(kernel, pair)
    every = accesses_of(merged, merged.stages)
    return all(near_offsets(access.offset, lane, machine.lanes) for access in every)


def _across(kernel: Kernel, lane: Loop) -> Loop | None:
    if any(stage.inner for stage in kernel.stages):
        return None
    accesses = [x for x in accesses_of(kernel, kernel.stages) if stride(x.offset, lane) != 1]
    for row in (row for row in kernel.loops if row is not lane):
        if any(is_transposed(x, lane, row) or is_interleaved(x, lane, row) for x in accesses):
            return row
    return None


def _best_block(kernel: Kernel, lane: Loop, across: Loop | None, width: int) -> int:
    stages, outer = kernel.stages, outer_loops(kernel)
    others = [loop for loop in outer if loop not in (lane, across)]
    steps = steps_of(stages, [*others, lane])
    kept = last_reads(steps)
    keeps_rows = any(
        s.kind == "map" and s.target in kept and len(s.loops) > len(outer) for s in stages
    )
    if not any(step.loops for step in steps):
        block = WIDEST_BLOCK
    elif keeps_rows or (across and not any(stage.inner for stage in stages)):
        block = STAGED_ROWS
    else:  # Wide enough to read memory in long runs, while leaving some tasks.
        count = lane.extent * extent_of(others)
        wanted = count // 4 if isinstance(count, int) else 256
        block = min(1024, power_of_two(wanted))
    if isinstance(lane.extent, int):
        block = min(block, -(-lane.extent // width) * width)
    return max(block, width)


@dataclass(frozen=True)
class Pieces(CpuSchedule):
    """A map whose loops are cut wherever it chooses by position, as a concat or a padding does.

    Each piece has code of its own, with the choice made. Tasks are as for `Tiles`.
    """

    lanes: Loop
    block: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Pieces"]:
        loops = set(kernel.loops)
        if not any(stage.inner or set(stage.loops) != loops for stage in kernel.stages):
            if len(all_pieces(kernel)) > 1:
                yield Pieces(kernel.loops[-1], WIDEST_BLOCK)

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        lane, others = self.lanes, kernel.loops[:-1]
        work = Work(calls.points(others) * -(-calls.trips(lane) // self.block))
        work["task"], counter = work.tasks, Counter(kernel, machine, calls, work)
        for piece in all_pieces(kernel):
            start, stop = piece.ranges.get(lane, (0, lane.extent))
            width = vector_width(piece.stages, machine, lane, stop - start)
            lengths = {x: abs(calls(b - a)) for x, (a, b) in piece.ranges.items()}
            share = math.prod(n / calls.trips(x) for x, n in lengths.items() if x is not lane)
            if is_long(stop - start, FEW_LANES):
                counter.sweep(
                    piece.stages, others, lane, width, share=share, length=lengths.get(lane)
                )
            else:
                counter.sweep(piece.stages, others, None, share=share * (stop - start))
        return work


@functools.lru_cache(maxsize=2)
def all_pieces(kernel: Kernel) -> list[Piece]:
    """If cutting every loop makes too many, only the one that is asked about most is cut."""
    found = [*itertools.islice(pieces_of(kernel.stages, kernel.loops), MOST_PIECES + 1)]
    if len(found) > MOST_PIECES:
        return max((cut_along(kernel.stages, loop) for loop in kernel.loops), key=len)
    return found


@dataclass(frozen=True)
class Rows(CpuSchedule):
    """A task is one row, with lanes along a reduced loop, up to `width` at a time."""

    lanes: Loop
    width: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Rows"]:
        outer = outer_loops(kernel)
        for lane in reversed(kernel.loops) if not kernel.is_in_place else ():
            yield from (
                Rows(lane, x)
                for x in _widths(4 * machine.lanes, lane, machine)
                if lane not in outer
            )

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        lane, outer = self.lanes, outer_loops(kernel)
        work = Work(calls.points(outer))
        work["task"], counter = work.tasks, Counter(kernel, machine, calls, work)
        for step in steps_of(kernel.stages, outer):
            if not step.loops:
                counter.sweep(step.stages, outer, None)
                continue
            width = vector_width(step.stages, machine, lane, lane.extent)
            width = min(width, self.width)
            nest = [*outer, *(loop for loop in step.loops if loop is not lane)]
            counter.sweep(step.stages, nest, lane, width, narrow_tail=False)
            sums = sum(stage.kind == "reduce" for stage in step.stages)
            work["fold"] += work.tasks * sums * (width - 1).bit_length()
        return work


@dataclass(frozen=True)
class Updates(CpuSchedule):
    """A scatter whose places and values are computed in vectors, and then stored one by one."""

    lanes: Loop

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Updates"]:
        yield from map(Updates, kernel.stages[0].inner[-1:])

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        (stage,), work = kernel.stages, Work(calls.points(outer_loops(kernel)))
        nest = [loop for loop in (*stage.outer, *stage.inner) if loop is not self.lanes]
        Counter(kernel, machine, calls, work).sweep([stage], nest, self.lanes, machine.lanes)
        work["task"] = work.tasks
        return work


@dataclass(frozen=True)
class Scalars(CpuSchedule):
    """No vectors: a task is one point of the outer loops. It is not for reductions."""

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Scalars"]:
        if not any(stage.kind == "reduce" for stage in kernel.stages):
            yield Scalars()

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        outer = outer_loops(kernel)
        work = Work(calls.points(outer))
        work["task"], counter = work.tasks, Counter(kernel, machine, calls, work)
        for step in steps_of(kernel.stages, outer):
            counter.sweep(step.stages, [*outer, *step.loops], None)
        return work
