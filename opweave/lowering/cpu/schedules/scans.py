"""Schedules for scans and sorts, whose elements depend on one another."""

from collections.abc import Iterator
from dataclasses import dataclass

from opweave.dialect.core.scalar import Loop
from opweave.kernel.stages import Kernel
from opweave.lowering.cpu.schedules.lanes import ASSUMED_DIM, cycles_along
from opweave.lowering.schedules import Schedule, points
from opweave.runtime.cpu.machine import Machine


@dataclass(frozen=True)
class Scan(Schedule):
    """The lanes run along the scan itself, or side by side along another loop."""

    lanes: Loop | None

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["Scan"]:
        yield from map(Scan, [*reversed(kernel.loops), None])

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        return cycles_along(kernel, self.lanes, machine) * (1 if self.lanes else machine.lanes)


@dataclass(frozen=True)
class MergeSort(Schedule):
    """A task is one row."""

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["MergeSort"]:
        yield MergeSort()

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        count = points(kernel, ASSUMED_DIM)
        return 8.0 * count * count.bit_length()
