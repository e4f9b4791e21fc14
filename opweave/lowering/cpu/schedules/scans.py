"""Schedules for scans and sorts, whose elements depend on one another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opweave.dialect.core.scalar import Loop
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.cpu.schedules.accesses import vector_width
from opweave.lowering.cpu.schedules.costs import Calls, CpuSchedule, Work
from opweave.lowering.cpu.schedules.counting import Counter
from opweave.runtime.cpu.machine import Machine

SAMPLE = 512  # The keys by which a row is shared out.


@dataclass(frozen=True)
class Scan(CpuSchedule):
    """The lanes run along the scan itself, or along a `block` of another loop."""

    lanes: Loop | None
    block: int | None = None

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Scan"]:
        (stage,) = kernel.stages
        for lane in reversed(stage.outer):
            width = vector_width([stage], machine, lane, lane.extent)
            blocks = (width, min(width, machine.lanes), 4 * width, 16 * width)
            yield from (Scan(lane, x) for x in blocks if x <= width or is_long(lane.extent, x // 4))
        yield from map(Scan, [*stage.inner, None])

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        (stage,), lane = kernel.stages, self.lanes
        nest = [loop for loop in (*stage.outer, *stage.inner) if loop is not lane]
        work, width = Work(calls.points(stage.outer)), machine.lanes if lane else 1
        if lane and self.block:
            width = vector_width([stage], machine, lane, self.block)
            work.tasks = work.tasks / calls.trips(lane) * -(-calls.trips(lane) // self.block)
        Counter(kernel, machine, calls, work).sweep([stage], nest, lane, width, self.block)
        work["task"] = work.tasks
        if lane in stage.inner:
            work["fold"] = work["chain"] * (width - 1).bit_length()
        elif self.block and self.block > width:
            work["access"] += 4 * work["chain"] * width / machine.lanes
        return work


@dataclass(frozen=True)
class Sort(CpuSchedule):
    """A task is one of the `parts` of a row: the keys between two bounds, which it picks and sorts.

    If it `selects`, the one part ends soon after the last key that is wanted.
    """

    parts: int = 1
    selects: bool = False

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Sort"]:
        (stage,) = kernel.stages
        yield Sort()
        if stage.inner and stage.sorted_count != stage.inner[0].extent:
            yield Sort(selects=True)
        elif is_long(extent_of(stage.inner), SAMPLE):
            yield from map(Sort, (4, 16))

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        (stage,) = kernel.stages
        rows, length = calls.points(stage.outer), calls.points(stage.inner)
        work, picks = Work(rows * self.parts), self.selects or self.parts > 1
        bounding = (
            2 * calls(stage.sorted_count) + 16 if self.selects else SAMPLE * self.parts * picks
        )
        keys = np.minimum(bounding, length) if self.selects else length
        work["digit"] = rows * (3 * (keys + bounding) + picks * keys)
        reads = self.parts + self.selects
        work["vector"] = rows * reads * length * (len(stage.nodes) + 8 * picks) / machine.lanes
        return work
