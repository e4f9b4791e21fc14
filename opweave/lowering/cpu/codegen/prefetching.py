"""Asks early for memory that a sweep reaches by strides, which the hardware does not foresee."""

from collections.abc import Sequence

from opweave import dims
from opweave.dialect.core.scalar import Computed, Loop
from opweave.kernel.loops import stride
from opweave.kernel.stages import Stage
from opweave.kernel.steps import is_long
from opweave.lowering.cpu.codegen.evaluator import Evaluator
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.schedules.accesses import SHORT, accesses_of, near_offsets

AHEAD_BYTES, AHEAD_STEPS = 2**14, 8


def prefetch_ahead(
    frame: Frame, at: Evaluator, stages: Sequence[Stage], nest: Sequence[Loop]
) -> None:
    """For each vector at a point, one some steps on in the innermost long loop that moves it."""
    lane, width = at.lanes.loop, at.lanes.width
    for access in accesses_of(frame.kernel, stages):
        size, offset = access.memory.dtype.size_in_bytes, access.offset
        if not (lane and frame.places[access.memory].is_large):
            continue
        offsets, place = near_offsets(offset, lane, width), frame.places[access.memory]
        if (
            not offsets
            or offsets[-1] < 1
            or any(isinstance(x, Computed) for x in dims.leaves(offset))
        ):
            continue
        steps = (
            stride(offset, loop)
            for loop in reversed(nest)
            if loop is not lane and is_long(loop.extent, SHORT)
        )
        if (step := next((x for x in steps if x != 0), None)) is None or place.offset is not None:
            continue
        ahead = (
            max(AHEAD_STEPS, AHEAD_BYTES // abs(step * size))
            if isinstance(step, int)
            else AHEAD_STEPS
        )
        frame.code.prefetch(
            at.pointer(place, offset + ahead * step), (offsets[-1] + 1) * size, level=1
        )
