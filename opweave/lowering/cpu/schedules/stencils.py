"""The schedule for short reductions whose neighbours read the same elements, as windows do."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from opweave.dialect.core.scalar import Loop, Rewriter
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.cpu.schedules.accesses import SHORT, accesses_of, near_offsets
from opweave.lowering.cpu.schedules.costs import Calls, CpuSchedule, Work
from opweave.lowering.cpu.schedules.counting import Counter
from opweave.lowering.cpu.schedules.products import as_product
from opweave.lowering.cpu.schedules.sweeps import lane_choices, outer_loops, with_lanes
from opweave.runtime.cpu.machine import Machine

MOST_TERMS = 1024  # They are added in a row.
MOST_NODES = 640  # Once it is unrolled.


@functools.lru_cache(maxsize=64)
def shifted(stage: Stage, *shifts: tuple[Loop, int]) -> Stage:
    """The stage, so many positions further along some loops."""
    return stage.rewritten(Rewriter({loop: loop.dim + count for loop, count in shifts}))


def unrolled_loops(stage: Stage, count: int) -> tuple[Loop, ...]:
    """The last inner loops, as many as are short and leave code for `count` results small."""
    size, loops = len(stage.nodes) * count, list(stage.inner)
    while loops and not is_long(loops[-1].extent, SHORT):
        if (size := size * int(loops[-1].extent)) > MOST_NODES:
            break
        loops.pop()
    return stage.inner[len(loops) :]


@dataclass(frozen=True)
class Stencils(CpuSchedule):
    """A task makes `count` results along `row` at once, for `registers` of lanes at a time.

    What several of them read is loaded once.
    """

    lanes: tuple[Loop, ...]
    row: Loop
    count: int
    registers: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Stencils"]:
        stage, *epilogue = kernel.stages
        if is_long(extent_of(stage.inner), MOST_TERMS) or extent_of(stage.inner) == 0:
            return
        if any(s.inner or set(s.loops) != set(stage.outer) for s in epilogue):
            return
        if as_product(kernel) and is_long(stage.outer[-1].extent, SHORT):
            return
        for loops in (x for x in lane_choices(kernel, machine) if x[-1] is stage.outer[-1]):
            merged, lane = with_lanes(kernel, loops)
            loads = [*accesses_of(merged, merged.stages[:1])]
            rows = [loop for loop in outer_loops(merged) if loop is not lane]
            if rows and all(near_offsets(x.offset, lane, machine.lanes) for x in loads):
                count = 4 if is_long(rows[-1].extent, 7) else int(rows[-1].extent)
                registers = 2 if 4 * count <= machine.registers // 2 + 2 else 1
                if _is_shared(merged.stages[0], rows[-1]) and count > 1:
                    yield from (Stencils(loops, rows[-1], count, n) for n in {1, registers})

    def width(self, stage: Stage, machine: Machine) -> int:
        return self.registers * machine.lanes * 32 // max(stage.target.dtype.bits, 32)

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        kernel, lane = with_lanes(kernel, self.lanes)
        (stage, *epilogue), rows = kernel.stages, calls.trips(self.row)
        outer = [loop for loop in stage.outer if loop is not lane]
        work = Work(calls.points(outer) / rows * -(-rows // self.count))
        work["task"], counter = work.tasks, Counter(kernel, machine, calls, work)
        width, last = self.width(stage, machine), unrolled_loops(stage, self.count)[-1:]
        offsets = range(int(calls.points(last)))
        copies = [
            shifted(stage, (self.row, i), *((loop, j) for loop in last))
            for i in range(self.count)
            for j in offsets
        ]
        together = (rows - rows % self.count) / rows
        nest = [*outer, *stage.inner]
        counter.sweep(copies, nest, lane, width, share=together / len(copies))
        counter.sweep([stage], nest, lane, width, share=1 - together)
        counter.sweep(epilogue, outer, lane, width)
        return work


def _is_shared(stage: Stage, row: Loop) -> bool:
    """Whether a load ignores the row, or moves along it as it does along an inner loop."""
    loads = [load for load in stage.loads() if load.loops & set(stage.inner)]
    moved = {
        x for loop in stage.inner for i in range(-1, 3) for x in shifted(stage, (loop, i)).loads()
    }
    return bool(loads) and any(x in moved for x in shifted(stage, (row, 1)).loads())
