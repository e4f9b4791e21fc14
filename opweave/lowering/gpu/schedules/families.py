"""Which families of schedules can run a kernel."""

from collections.abc import Iterator
from typing import Any

from opweave.kernel.stages import Kernel
from opweave.lowering.gpu.schedules.attention import AttentionTiles
from opweave.lowering.gpu.schedules.elementwise import Elementwise, Transposed
from opweave.lowering.gpu.schedules.ordered import MergeSort, Scan, Selection, Updates
from opweave.lowering.gpu.schedules.products import MatrixTiles
from opweave.lowering.gpu.schedules.rows import Rows
from opweave.lowering.schedules import Schedule
from opweave.runtime.gpu.target import Target

_BY_KIND: dict[str, tuple[Any, ...]] = {
    "map": (Elementwise, Transposed),
    "reduce": (MatrixTiles, Rows),
    "scan": (Scan,),
    "scatter": (Updates,),
    "sequence": (Updates,),
    "sort": (MergeSort, Selection),
    "attention": (AttentionTiles,),
}


def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
    stage = next((stage for stage in kernel.stages if stage.kind != "map"), kernel.stages[0])
    is_map = stage.kind == "scatter" and not (stage.inner or stage.combiner)  # No two stores meet.
    for family in _BY_KIND["attention" if kernel.shared else "map" if is_map else stage.kind]:
        yield from family.candidates(kernel, target)
