"""Counts the work of sweeping stages over their loops, a vector at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.dims import Quotient, Size
from opweave.kernel.loops import stride
from opweave.kernel.stages import Kernel, Stage
from opweave.kernel.steps import is_long, is_multiple
from opweave.lowering.cpu.schedules.accesses import (
    Access,
    accesses_of,
    is_interleaved,
    is_short,
    is_transposed,
    near_offsets,
)
from opweave.lowering.cpu.schedules.costs import Calls, Count, Work
from opweave.runtime.cpu.machine import Machine

LINE = 64  # Bytes in a cache line.
CACHED_BYTES = 2**19  # A smaller tensor stays in a core's own cache.


@dataclass
class Counter:
    kernel: Kernel
    machine: Machine
    calls: Calls
    work: Work

    def registers(self, width: int, bits: int) -> int:
        return max(1, width * bits // (32 * self.machine.lanes))

    def sweep(
        self,
        stages: Sequence[Stage],
        nest: Sequence[Loop],
        lane: Loop | None,
        width: int = 1,
        block: int | None = None,
        row: Loop | None = None,
        share: Count = 1,
        length: Count = None,
        narrow_tail: bool = True,
    ) -> None:
        """`nest` is the other loops, outermost first. They hold the lanes to a `block` at a time.

        Accesses are transposed along `row` if they can be. It may be for a `share` of the rows, and
        a `length` of the lanes.
        """
        work = self.work
        length = (self.calls.trips(lane) if lane else 1) if length is None else length
        rows = self.calls.points(nest) * share
        trips, runs = rows * -(-length // width), rows * -(-length // (block or 2**62))
        tails, lanes = rows * (length % width != 0), self.machine.lanes
        single, steps = trips * (width <= lanes), trips  # Those of one register, and all.
        if lane and narrow_tail and width > lanes and not isinstance(lane.extent, int):
            single, whole = rows * -(-(length % width) // lanes), rows * (length // width)
            tails, steps = single * lanes / width, whole + single
            trips = whole + tails
        elif lane and block == width and not is_multiple(lane.extent, width):
            tails = trips  # The code of the last block serves them all.
        waits = any(stage.kind in ("reduce", "scan", "sequence") for stage in stages)
        work["chain" if waits else "trip"] += steps
        if waits and len(stages) == 1:  # Short chains overlap one another.
            chain = self.calls.points(stages[0].inner) / (width if lane in stages[0].inner else 1)
            work["wait"] += single * np.minimum(chain / 64, 1)
        vectors = scalars = 0
        for node in dict.fromkeys(x for stage in stages for x in stage.nodes):
            if node.op not in ("load", "index") and (lane in node.loops if lane else node.loops):
                vectors += self.registers(width, max(x.dtype.bits for x in (node, *node.args)))
            elif node.op != "index" and nest and nest[-1] in node.loops and lane not in node.loops:
                scalars += 1
        vectors += sum(self.registers(width, s.target.dtype.bits) for s in stages if s.combiner)
        work["vector"] += vectors * trips
        work["term"] += trips * sum(stage.is_contraction for stage in stages)
        work["scalar"] += scalars * (steps if waits or not lane else runs)
        for access in accesses_of(self.kernel, stages):
            work["row"] += runs if lane else 0
            work["byte"] += self._fetched_again(access, [*nest, lane] if lane else nest) * share
            if lane and row and is_transposed(access, lane, row):
                self._turn(access, lane, row, rows * length)
                continue
            if lane and lane in scalar.loops_in(access.offset):
                self.access(access, lane, width, trips, tails, row)
            elif not lane:
                work["element"] += trips
            self.jumps(
                access,
                [*nest, lane] if lane else nest,
                block if row or waits else None,
                rows * length,
            )

    def _fetched_again(self, access: Access, nest: Sequence[Loop]) -> Count:
        """The bytes that left the cache before an outer loop came back to their lines."""
        size = access.memory.dtype.size_in_bytes
        if not is_long(dims.product(access.memory.shape) * size, 2 * CACHED_BYTES):
            return 0
        span = touched = fetched = LINE
        for loop in reversed(nest):
            step, trips = stride(access.offset, loop), self.calls.trips(loop)
            if step is None or any(leaf.varies for leaf in dims.leaves(step)):
                return 0
            span = span + abs(self.calls(step)) * size * (trips - 1)
            is_evicted, touched = touched > 2 * CACHED_BYTES, np.minimum(touched * trips, span)
            fetched = np.where(is_evicted, fetched * trips, touched)
        return fetched - touched

    def _turn(self, access: Access, lane: Loop, row: Loop, elements: Count) -> None:
        """Blocks that are not full cost as much as those that are."""
        side, lengths = self.machine.lanes, map(self.calls.trips, (lane, row))
        self.work["turned"] += elements * math.prod(-(-n // side) * side / n for n in lengths)

    def access(
        self,
        access: Access,
        lane: Loop,
        width: int,
        trips: Count,
        tails: Count = 0,
        row: Loop | None = None,
    ) -> None:
        work, bits, is_store = self.work, access.memory.dtype.bits, isinstance(access.key, Memory)
        offsets, registers = near_offsets(access.offset, lane, width), self.registers(width, bits)
        guards = access.key.args if isinstance(access.key, Scalar) else ()
        masked = trips if any(lane in guard.loops for guard in guards) else tails
        if stride(access.offset, lane) == 1:
            parts = registers
        elif is_store and row and is_interleaved(access, lane, row):
            work["shuffle"] += 2 * (parts := registers) * trips
        elif offsets and not (is_store and not self.machine.has_masks and offsets[-1] != 1 - width):
            parts = registers * -(-(max(offsets) - min(offsets) + 1) // width)
            work["shuffle"] += parts * (trips + 3 * masked)
            masked = trips if is_store and parts > registers else masked
        else:
            work["element"] += width * trips * (1 + _divisions(access.offset, lane))
            return
        work["access"] += parts * trips
        if self.machine.has_masks or bits >= 32:
            work["masked store" if is_store else "masked load"] += (
                masked * parts * min(width * bits / (32 * self.machine.lanes), 1)
            )
        else:
            work["element"] += masked * 2 * width

    def jumps(self, access: Access, nest: Sequence[Loop], block: int | None, count: Count) -> None:
        """Of `count` accesses, those that follow none in memory. `block` limits the last loop.

        A short loop only makes a few streams of one.
        """
        size = access.memory.dtype.size_in_bytes
        is_far = self.calls(dims.product(access.memory.shape)) * size > CACHED_BYTES
        if is_far is False:
            return
        reach, goes_on = LINE // size, True
        run: Count = self.calls.points(filter(is_short, nest[:-1]))
        for loop in (x for x in reversed(nest) if x is nest[-1] or not is_short(x)):
            step, trips = stride(access.offset, loop), self.calls.trips(loop)
            if step is None or any(leaf.varies for leaf in dims.leaves(step)):
                step = 1  # As likely for any schedule.
            step = abs(self.calls(step))
            trips = np.minimum(trips, block) if block and loop is nest[-1] else trips
            goes_on = goes_on & (step <= reach)
            run, reach = np.where(goes_on, run * trips, run), reach + step * (trips - 1)
        is_gathered = bool(nest) and stride(access.offset, nest[-1]) not in (0, 1)
        self.work["stray" if is_gathered else "jump"] += is_far * (1 - goes_on) * count / run


def _divisions(index: Size, lane: Loop) -> int:
    """What each lane's divisions cost, in accesses. One by a constant is a multiplication."""
    quotients = {x for x in dims.atoms(index) if isinstance(x, Quotient) and lane in x.leaves}
    return sum(1 if isinstance(x.divisor, int) else 5 for x in quotients)
