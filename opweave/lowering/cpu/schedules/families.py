"""Which families of schedules can run a kernel."""

from collections.abc import Iterator
from typing import Any

from opweave.kernel.stages import Kernel
from opweave.lowering.cpu.schedules.products import AttentionTiles, QuantizedPanels, RegisterTiles
from opweave.lowering.cpu.schedules.scans import MergeSort, Scan
from opweave.lowering.cpu.schedules.sweeps import Rows, Scalars, Tiles
from opweave.lowering.schedules import Schedule
from opweave.runtime.cpu.machine import Machine

_BY_KIND: dict[str, tuple[Any, ...]] = {
    "map": (Rows, Tiles, Scalars),
    "reduce": (RegisterTiles, Rows, Tiles),
    "scan": (Scan,),
    "scatter": (Tiles, Scalars),
    "sequence": (Tiles, Scalars),
    "sort": (MergeSort,),
    "attention": (AttentionTiles,),
    "panels": (QuantizedPanels,),
}


def candidates(kernel: Kernel, machine: Machine) -> Iterator[Schedule]:
    kind = "attention" if kernel.shared else "panels" if kernel.panel else kernel.stages[0].kind
    for family in _BY_KIND[kind]:
        yield from family.candidates(kernel, machine)
