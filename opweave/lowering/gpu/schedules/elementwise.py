"""Schedules for kernels without reductions: neighbouring threads take neighbouring vectors."""

from collections.abc import Iterator
from dataclasses import dataclass

from opweave import dims
from opweave.dialect.core.scalar import Loop
from opweave.kernel.loops import stride
from opweave.kernel.stages import Kernel, extent_of
from opweave.lowering.gpu.schedules.accesses import (
    TYPICAL_DIM,
    accesses_of,
    closest_loop,
    longest_run,
    most_sites,
    typical,
    whole_run,
)
from opweave.lowering.schedules import Schedule, misfit, points, power_of_two
from opweave.runtime.gpu.target import Target

THREADS = 256
IN_FLIGHT = 4  # Elements that a thread must be loading at once, to cover the memory's latency.


def _stored_along(kernel: Kernel) -> Loop | None:
    stores = [(x.target, x.offset) for x in kernel.stages if x.target in kernel.outputs]
    return closest_loop(stores, kernel.loops)


def _read_across(kernel: Kernel, lane: Loop | None) -> Loop | None:
    """The loop along which the accesses lie that are scattered along `lane`, if both are long."""
    if lane is None:
        return None
    scattered = [
        x for x in accesses_of(kernel.stages) if stride(x[1], lane) not in (-1, 0, 1, 2, None)
    ]
    across = (
        closest_loop(scattered, sorted(kernel.loops, key=lambda x: x is lane))
        if scattered
        else None
    )
    is_apart = (
        across and across is not lane and min(typical(across.extent), typical(lane.extent)) > 8
    )
    return across if is_apart else None


@dataclass(frozen=True)
class Elementwise(Schedule):
    """A thread takes a `run` of elements along the loop `lanes`, `repeats` times."""

    lanes: Loop | None
    run: int
    threads: int
    repeats: int

    @staticmethod
    def _best(kernel: Kernel, target: Target, lane: Loop | None) -> "Elementwise":
        if lane is None:
            return Elementwise(None, 1, 1, 1)
        most = min(most_sites(kernel.stages, target), 8)
        run = (longest_run if len(kernel.loops) == 1 else whole_run)(
            accesses_of(kernel.stages), lane, most
        )
        runs = typical(dims.ceil_divide(extent_of(kernel.loops), run))
        repeats = max(min(IN_FLIGHT, most) // run, 1) if runs >= 8 * THREADS * target.units else 1
        return Elementwise(
            lane, run, min(THREADS, target.most_threads, power_of_two(runs)), repeats
        )

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator["Elementwise"]:
        lanes: list[Loop | None] = [*kernel.loops]
        for lane in lanes or [None]:
            yield (best := Elementwise._best(kernel, target, lane))
            yield Elementwise(lane, 1, best.threads, 2 if lane else 1)

    def cycles(self, kernel: Kernel, target: Target) -> float:
        best = Elementwise._best(kernel, target, self.lanes)
        apart = (
            4
            if self.lanes is not _stored_along(kernel)
            else 2
            if _read_across(kernel, self.lanes)
            else 1
        )
        sizes = misfit((self.run, best.run), (self.repeats, best.repeats))
        return apart * sizes * points(kernel, TYPICAL_DIM)


@dataclass(frozen=True)
class Transposed(Schedule):
    """A thread reads a rectangle along `across`, and writes it along `lanes`."""

    lanes: Loop
    across: Loop
    height: int
    width: int

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator["Transposed"]:
        lane, accesses = _stored_along(kernel), accesses_of(kernel.stages)
        if lane and (across := _read_across(kernel, lane)):
            for side in (4, 1) if most_sites(kernel.stages, target) >= 8 else (1,):
                yield Transposed(
                    lane, across, *(whole_run(accesses, x, side) for x in (across, lane))
                )

    def cycles(self, kernel: Kernel, target: Target) -> float:
        return misfit((self.height, 4), (self.width, 4)) * points(kernel, TYPICAL_DIM)
