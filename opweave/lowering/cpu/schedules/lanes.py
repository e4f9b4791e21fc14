"""Which loop the vector lanes run along, how many there are, and what that costs.

Costs are in vector instructions. A symbolic dim is taken to be `ASSUMED_DIM`.
"""

from collections.abc import Sequence

from opweave import dims
from opweave.dialect.core.scalar import Loop
from opweave.dims import Size
from opweave.kernel.loops import stride
from opweave.kernel.stages import Kernel, Stage
from opweave.kernel.steps import is_long
from opweave.lowering.schedules import points, power_of_two
from opweave.runtime.cpu.machine import Machine

ASSUMED_DIM = 64
GATHER, STAGED, FOLD = 16, 3, 12  # For a vector: of scattered elements, turned, and summed across.


def is_transposed(offset: Size, lane: Loop, row: Loop, bits: int) -> bool:
    """Whether an access walks memory along `row` instead of the lanes, and can be staged."""
    across = stride(offset, lane)
    steady = across is not None and not any(leaf.varies for leaf in dims.leaves(across))
    return (
        bits == 32
        and steady
        and across not in (0, 1)
        and stride(offset, row) == 1
        and is_long(row.extent, 3)
    )


def vector_width(stages: Sequence[Stage], machine: Machine, extent: Size) -> int:
    """Lanes for a sweep: several registers' worth while they fit, to hide each op's latency."""
    nodes = {
        node for stage in stages for node in stage.nodes if node.op not in ("constant", "index")
    }
    widest = max((node.dtype.bits for node in nodes if node.loops), default=32)
    sums = sum(stage.kind == "reduce" for stage in stages)
    unroll = 4 if len(nodes) <= 10 and sums <= 2 else 2 if len(nodes) <= 80 else 1
    if any(node.dtype.bits < 32 and node.op == "load" for node in nodes) and not machine.has_masks:
        unroll = 1  # Without mask registers, a tail of narrow elements is a branch for each lane.
    width = machine.lanes * unroll // (2 if widest == 64 else 1)
    return min(width, power_of_two(extent)) if isinstance(extent, int) else width


def outer_loops(kernel: Kernel) -> list[Loop]:
    inner = {loop for stage in kernel.stages for loop in stage.inner}
    return [loop for loop in kernel.loops if loop not in inner]


def cycles_along(kernel: Kernel, lane: Loop | None, machine: Machine) -> float:
    """The cost of a kernel with lanes along `lane`, or with none."""
    deepest = max(len(stage.loops) for stage in kernel.stages)
    stages = [stage for stage in kernel.stages if len(stage.loops) == deepest]
    inner = [loop for stage in stages for loop in stage.inner]
    # A dot product has no other work for the transposed copy to hide behind.
    staged = 3 * STAGED if any(stage.is_contraction for stage in stages) else STAGED

    def access(offset: Size, bits: int) -> float:
        if lane is None or stride(offset, lane) in (0, 1):
            return 1
        rows = () if lane in inner else inner[-1:] or kernel.loops
        return staged if any(is_transposed(offset, lane, row, bits) for row in rows) else GATHER

    cost = 0.0
    for stage in stages:
        loads = (x for x in stage.loads() if x.detail in kernel.inputs)
        cost += len(stage.nodes) / 2 + sum(access(x.indices[0], x.dtype.bits) for x in loads)
        if stage.target in kernel.outputs:
            cost += 1.5 * access(stage.offset, stage.target.dtype.bits)
    if lane is None:
        return (cost + 4) * points(kernel, ASSUMED_DIM)
    extent = lane.extent if isinstance(lane.extent, int) and lane.extent else 4 * machine.lanes
    folds = FOLD * sum(lane in stage.inner for stage in stages)
    return (cost * -(-extent // machine.lanes) + folds + 4) / extent * points(kernel, ASSUMED_DIM)
