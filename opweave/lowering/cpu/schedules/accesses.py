"""Where the lanes of a vector lie in memory, which decides how it is loaded or stored.

They may be consecutive, or *near* enough to be shuffled out of a few whole registers. If they lie
far apart but the next row's are beside them, they are *transposed* in blocks. Otherwise each lane
is an access of its own.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Computed, Loop, Memory, Rewriter, Scalar
from opweave.dims import Size
from opweave.kernel.loops import stride
from opweave.kernel.stages import Kernel, Stage
from opweave.kernel.steps import is_long
from opweave.lowering.schedules import power_of_two
from opweave.runtime.cpu.machine import Machine

SHORT = 8  # The longest stride of lanes that are near, and the longest loop that is unrolled.


class Access(NamedTuple):
    key: Scalar | Memory  # The load, or the output.
    memory: Memory
    offset: Size


def accesses_of(kernel: Kernel, stages: Sequence[Stage]) -> Iterator[Access]:
    """What some stages read of the kernel's tensors, and write to them."""
    tensors = {*kernel.inputs, *kernel.outputs}
    for load in dict.fromkeys(x for stage in stages for x in stage.loads()):
        if load.detail in tensors:
            yield Access(load, load.detail, load.indices[0])
    yield from (Access(s.target, s.target, s.offset) for s in stages if s.target in tensors)


@functools.lru_cache(maxsize=4096)
def lane_offsets(index: Size, lane: Loop, width: int, aligned: bool = True) -> Sequence[int] | None:
    """How far each lane's index is from the first's, if that is the same in every vector.

    An `aligned` vector starts at a multiple of `width`, where an index such as `i // 2` repeats.
    """
    if (step := stride(index, lane)) is not None:
        return [step * k for k in range(width)] if isinstance(step, int) else None
    if not aligned or any(isinstance(x, Computed) for x in dims.leaves(index)):
        return None
    vector, own = Loop.named("vector", 2**40), Loop.named("own", width)
    terms = dims.terms(Rewriter({lane: vector.dim * width + own.dim}).index(index))
    moving = dims.Dim.of_terms({m: c for m, c in terms.items() if any(own in a.leaves for a in m)})
    if dims.leaves(moving) - {own}:
        return None
    found = [int(Rewriter({own: k}).index(moving)) for k in range(width)]
    return [offset - found[0] for offset in found]


def near_offsets(index: Size, lane: Loop, width: int, aligned: bool = True) -> Sequence[int] | None:
    offsets = lane_offsets(index, lane, width, aligned)
    return offsets if offsets and max(offsets) - min(offsets) < SHORT * width else None


def is_short(loop: Loop) -> bool:
    return isinstance(loop.extent, int) and 0 < loop.extent <= SHORT


def is_transposed(access: Access, lane: Loop, row: Loop) -> bool:
    """Whether it walks memory along `row` instead of the lanes, and can be turned in blocks."""
    across = stride(access.offset, lane)
    if across is None or scalar.loops_in(across) or stride(access.offset, row) != 1:
        return False
    is_guarded = isinstance(access.key, Scalar) and access.key.args
    is_near = isinstance(across, int) and abs(across) <= SHORT
    steady = not any(leaf.varies for leaf in dims.leaves(across))
    return steady and not is_guarded and not is_near and is_long(row.extent, 3)


def is_interleaved(access: Access, lane: Loop, row: Loop) -> bool:
    """Whether the vectors of all the trips of a short loop `row` together fill a run of memory."""
    fills = stride(access.offset, row) == 1 and stride(access.offset, lane) == row.extent
    return fills and is_short(row)


def vector_width(stages: Sequence[Stage], machine: Machine, lane: Loop, extent: Size) -> int:
    """Lanes for a sweep: several registers' worth while they fit, to hide each op's latency."""
    nodes = {x for stage in stages for x in stage.nodes if x.op not in ("constant", "index")}
    loads = [node for node in nodes if node.op == "load"]
    widest = max((node.dtype.bits for node in nodes if node.loops), default=32)
    sums = sum(stage.kind == "reduce" for stage in stages)
    moving = sum(lane in node.loops for node in nodes)
    unroll = 4 if moving <= 10 and sums <= 2 else 2 if moving <= 80 else 1
    if any(load.dtype.bits < 32 for load in loads) and not machine.has_masks:
        unroll = 1  # Without mask registers, a tail of narrow elements is a branch for each lane.
    if any(_is_gathered(load.indices[0], lane, machine) for load in loads):
        unroll = 1  # More would only be more code.
    width = machine.lanes * unroll // (2 if widest == 64 else 1)
    return min(width, power_of_two(extent)) if isinstance(extent, int) else width


def _is_gathered(offset: Size, lane: Loop, machine: Machine) -> bool:
    return stride(offset, lane) is None and not near_offsets(offset, lane, machine.lanes)
