"""The schedule for Fourier transforms of rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opweave.kernel.stages import Kernel
from opweave.lowering.cpu.schedules.costs import Calls, CpuSchedule, Work
from opweave.lowering.cpu.schedules.products import lanes_of
from opweave.runtime.cpu.machine import Machine


@dataclass(frozen=True)
class Butterflies(CpuSchedule):
    """A task has a row in each lane. A pass transforms groups of up to `radix`, or of a prime."""

    radix: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Butterflies"]:
        yield from map(Butterflies, (8, 4))

    def radices(self, length: int) -> list[int]:
        found = []
        while length > 1:
            fitting = (x for x in (*range(self.radix, 1, -1), *range(2, length + 1)))
            found.append(next(x for x in fitting if length % x == 0))
            length //= found[-1]
        return found

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        assert kernel.fourier is not None
        work = Work(-(-calls(kernel.inputs[0].shape[0]) // lanes_of(machine, kernel.stages[0])))
        points, spills = kernel.fourier.points, 4 * self.radix > machine.registers
        work["vector"] = work.tasks * points * 4 * math.log2(points)
        work["access"] = work.tasks * points * (6 if spills else 4) * len(self.radices(points))
        return work
