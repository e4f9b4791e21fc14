"""Schedules for maps, reductions, scatters and sequences: vectors along one of their loops."""

from collections.abc import Iterator
from dataclasses import dataclass

from opweave.dialect.core.scalar import Loop
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import last_reads, steps_of
from opweave.lowering.cpu.schedules.lanes import (
    cycles_along,
    is_transposed,
    outer_loops,
    vector_width,
)
from opweave.lowering.schedules import Schedule, misfit, power_of_two
from opweave.runtime.cpu.machine import Machine

STAGED_ROWS = 64
WIDEST_BLOCK = 8192


@dataclass(frozen=True)
class Tiles(Schedule):
    """A task has `block` positions of a loop that is not reduced, and walks the inner loops.

    It also walks `across`, the second loop that a transposed access needs to be turned in blocks.
    """

    lanes: Loop
    across: Loop | None
    block: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Tiles"]:
        for lane in reversed(outer_loops(kernel)):
            across = _across(kernel, lane)
            yield Tiles(lane, across, _best_block(kernel, machine, lane, across))
            yield Tiles(lane, across, vector_width(kernel.stages, machine, lane.extent))

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        best = _best_block(kernel, machine, self.lanes, self.across)
        return cycles_along(kernel, self.lanes, machine) * misfit((self.block, best))


def _across(kernel: Kernel, lane: Loop) -> Loop | None:
    stages = kernel.stages
    if any(stage.inner for stage in stages):
        return None
    loads = (x for stage in stages for x in stage.loads() if x.detail in kernel.inputs)
    offsets = [(x.indices[0], x.dtype.bits) for x in loads]
    offsets += [(s.offset, s.target.dtype.bits) for s in stages if s.target in kernel.outputs]
    rows = (row for row in kernel.loops if row is not lane)
    return next((x for x in rows if any(is_transposed(at, lane, x, n) for at, n in offsets)), None)


def _best_block(kernel: Kernel, machine: Machine, lane: Loop, across: Loop | None) -> int:
    stages, outer = kernel.stages, outer_loops(kernel)
    others = [loop for loop in outer if loop not in (lane, across)]
    steps, width = steps_of(stages, [*others, lane]), vector_width(stages, machine, lane.extent)
    kept = last_reads(steps)
    keeps_rows = any(
        s.kind == "map" and s.target in kept and len(s.loops) > len(outer) for s in stages
    )
    if not any(step.loops for step in steps):
        block = WIDEST_BLOCK
    elif keeps_rows or not any(stage.inner for stage in stages):
        block = STAGED_ROWS
    else:  # Wide enough to read memory in long runs, while leaving some tasks.
        count = lane.extent * extent_of(others)
        wanted = count // 4 if isinstance(count, int) else 256
        block = min(1024, power_of_two(wanted))
    if isinstance(lane.extent, int):
        block = min(block, -(-lane.extent // width) * width)
    return max(block, width)


@dataclass(frozen=True)
class Rows(Schedule):
    """A task is one row, with lanes along a reduced loop, in up to `registers` at a time."""

    lanes: Loop
    registers: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Rows"]:
        outer = outer_loops(kernel)
        for lane in reversed(kernel.loops) if not kernel.is_in_place else ():
            yield from (Rows(lane, registers) for registers in (4, 1) if lane not in outer)

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        return cycles_along(kernel, self.lanes, machine) * misfit((self.registers, 4))


@dataclass(frozen=True)
class Scalars(Schedule):
    """No vectors: a task is one point of the outer loops. It is not for reductions."""

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Scalars"]:
        if not any(stage.kind == "reduce" for stage in kernel.stages):
            yield Scalars()

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        return cycles_along(kernel, None, machine) * machine.lanes  # Tasks this small are dear.
