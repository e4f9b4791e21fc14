"""Which families of schedules can run a kernel, and how they rank."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opweave.kernel.stages import Kernel
from opweave.lowering.cpu.schedules.attention import AttentionRows, AttentionTiles
from opweave.lowering.cpu.schedules.by_size import choose_by_size
from opweave.lowering.cpu.schedules.costs import CALLS, CpuSchedule, likely_calls
from opweave.lowering.cpu.schedules.fourier import Butterflies
from opweave.lowering.cpu.schedules.matrix_tiles import MatrixTiles
from opweave.lowering.cpu.schedules.products import (
    QuantizedPanels,
    RegisterTiles,
    as_product,
)
from opweave.lowering.cpu.schedules.scans import Scan, Sort
from opweave.lowering.cpu.schedules.stencils import Stencils
from opweave.lowering.cpu.schedules.sweeps import Pieces, Rows, Scalars, Tiles, Updates
from opweave.lowering.schedules import Schedule
from opweave.runtime.cpu.machine import Machine

_BY_KIND: dict[str, tuple[Any, ...]] = {
    "map": (Rows, Tiles, Pieces, Scalars),
    "reduce": (RegisterTiles, MatrixTiles, Rows, Tiles, Stencils),
    "scan": (Scan,),
    "scatter": (Tiles, Pieces, Updates, Scalars),
    "sequence": (Tiles, Scalars),
    "sort": (Sort,),
    "attention": (AttentionTiles, AttentionRows),
    "panels": (QuantizedPanels,),
    "fourier": (Butterflies,),
}


def candidates(kernel: Kernel, machine: Machine) -> Iterator[CpuSchedule]:
    marks = {"attention": kernel.shared, "panels": kernel.panel, "fourier": kernel.fourier}
    kind = next((kind for kind, mark in marks.items() if mark), kernel.stages[0].kind)
    for family in _BY_KIND[kind]:
        yield from family.candidates(kernel, machine)


def ranked(kernel: Kernel, machine: Machine, found: Sequence[CpuSchedule]) -> list[Schedule]:
    """The cheapest first. That may be a choice among the others by a symbolic size."""
    calls, count = likely_calls(kernel), CALLS if kernel.sizes else 1
    costs = np.array([np.broadcast_to(x.costs(kernel, machine, calls), count) for x in found])
    order: list[Schedule] = [found[i] for i in np.log(costs).sum(1).argsort(kind="stable")]
    product = not (kernel.shared or kernel.panel) and as_product(kernel)
    sizes = [*(loop.extent for loop in kernel.loops), *([product[1].rows] if product else [])]
    if symbolic := [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]:
        order.insert(0, choose_by_size(found, costs, symbolic, calls))
    return [*dict.fromkeys(order)]
