"""Schedules for an `ow.tiled` kernel: several contractions that share their rows, the queries."""

from collections.abc import Iterator
from dataclasses import dataclass

from opweave.dialect.core.scalar import Loop
from opweave.kernel.loops import stride
from opweave.kernel.stages import Kernel, Stage
from opweave.lowering.cpu.schedules.accesses import SHORT, accesses_of, vector_width
from opweave.lowering.cpu.schedules.costs import Calls, CpuSchedule, Work
from opweave.lowering.cpu.schedules.counting import Counter
from opweave.lowering.cpu.schedules.products import lanes_of
from opweave.runtime.cpu.machine import Machine


@dataclass(frozen=True)
class AttentionTiles(CpuSchedule):
    """A task has as many rows, which are its lanes, as fill `vectors` registers."""

    vectors: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["AttentionTiles"]:
        yield from map(AttentionTiles, range(machine.registers // 8, 0, -1))

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        lanes, rows = lanes_of(machine, kernel.stages[0]), calls.trips(kernel.shared[-1])
        tiles = -(-rows // (lanes * self.vectors))
        work = Work(calls.points(kernel.shared[:-1]) * tiles)
        # A band wastes half a tile on its diagonal, which matters when there are few tiles.
        swept = (tiles + (kernel.band is not None)) * self.vectors / rows
        loads = {1: 1.6, 3: 1.15}.get(self.vectors, 1 + 0.4 / self.vectors)
        sums = sum(calls.points(stage.loops) for stage in kernel.stages if stage.is_contraction)
        work["product"] = swept * loads * sums
        work["operand"] = work["product"] / self.vectors / 2
        return work


@dataclass(frozen=True)
class AttentionRows(CpuSchedule):
    """For too few rows to fill the lanes. A task is one row, and each stage has its own lanes."""

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["AttentionRows"]:
        if not isinstance(rows := kernel.shared[-1].extent, int) or rows <= SHORT:
            yield AttentionRows()

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        work = Work(calls.points(kernel.shared))
        for stage in kernel.stages:
            lane = lane_of(kernel, stage)
            nest = [loop for loop in (*stage.outer, *stage.inner) if loop is not lane]
            width = vector_width([stage], machine, lane, lane.extent) if lane else 1
            Counter(kernel, machine, calls, work).sweep(
                [stage], nest, lane, width, narrow_tail=False
            )
            if lane in stage.inner:
                work["fold"] += calls.points(stage.outer) * (width - 1).bit_length()
        return work


def lane_of(kernel: Kernel, stage: Stage) -> Loop | None:
    """Of the stage's own loops, the one along which most of its tensors lie."""
    own = [loop for loop in reversed(stage.loops) if loop not in kernel.shared]
    offsets = [access.offset for access in accesses_of(kernel, [stage])]
    return min(own, key=lambda x: sum(stride(at, x) not in (0, 1) for at in offsets), default=None)
