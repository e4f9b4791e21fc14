"""Asks early for the memory that a sweep will reach, where the hardware alone is slower."""

from collections.abc import Sequence
from typing import cast

from opweave import dims
from opweave.dialect.core.scalar import Computed, Loop
from opweave.dims import Size
from opweave.kernel.loops import stride
from opweave.kernel.stages import Stage
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.code import LINE, Code
from opweave.lowering.cpu.codegen.evaluator import Evaluator
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.schedules.accesses import SHORT, accesses_of, near_offsets

AHEAD_BYTES, AHEAD_STEPS = 2**14, 8
FROM_CACHE, FROM_MEMORY = 512, 2048  # The bytes by which the prefetch of a panel must lead.
PAGE, STREAMS = 4096, 4
STREAMED_BYTES = 2**22  # Less may stay in the cores' own caches.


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


def prefetch_pages(code: Code, first: Reg, length: int) -> None:
    """For a reader that goes straight through memory, and takes `length` bytes at `first`.

    The next few pages are fetched side by side, which is faster than one after another.
    """
    block, address = STREAMS * PAGE, code.pure("llvm.ptrtoint", "i64", 0, [first])
    together = STREAMS if length % (STREAMS * LINE) == 0 else 1
    for done in range(0, length, together * LINE):
        within = (address + done) % block
        page = within // LINE % STREAMS * PAGE if together == 1 else 0
        line = code.offset(first, within // STREAMS - within + page, "i8")
        for stream in range(together):
            code.prefetch(line, 1, level=1, ahead=done + block + stream * PAGE)


def prefetch_in_order(
    frame: Frame, at: Evaluator, stages: Sequence[Stage], nest: Sequence[Loop]
) -> None:
    """For the tensors that no cache holds, and that `nest` and the lanes go straight through."""
    code, loops = frame.code, [at.lanes.loop, *reversed(nest)]
    for _, memory, offset in accesses_of(frame.kernel, stages) if not at.lanes.mask else ():
        size, run = memory.dtype.size_in_bytes, cast(Size, 1)
        for loop in loops:
            if not loop or stride(offset, loop) != run:
                break
            run *= loop.extent
        if is_long(run * size, STREAMED_BYTES) and (length := at.lanes.width * size) >= LINE:
            with code.when(code.word(frame.size(run * size)) > STREAMED_BYTES):
                prefetch_pages(code, at.pointer(frame.places[memory], offset), length)
