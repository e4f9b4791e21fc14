"""Emits `Elementwise` and `Transposed`."""

from opweave import dims
from opweave.kernel.stages import Kernel, extent_of
from opweave.lowering.gpu.codegen.frame import Phases
from opweave.lowering.gpu.codegen.sites import Site, below
from opweave.lowering.gpu.schedules.accesses import ending_with
from opweave.lowering.gpu.schedules.elementwise import Elementwise, Transposed


def emit_elementwise(phases: Phases, kernel: Kernel, schedule: Elementwise) -> None:
    stages, lane = kernel.stages, schedule.lanes
    if lane is None:
        with phases.phase(1) as frame, frame.tasks([]):
            return frame.store(stages, [Site()])
    loops, count = ending_with(kernel.loops, lane), extent_of(kernel.loops)
    run, threads, repeats = schedule.run, schedule.threads, schedule.repeats
    runs = dims.ceil_divide(count, run)
    with (
        phases.phase(threads) as frame,
        frame.tasks([dims.ceil_divide(runs, threads * repeats)]) as (task,),
    ):
        starts = [((task * repeats + i) * threads + frame.thread) * run for i in range(repeats)]
        if dims.divide(lane.extent, run)[1] == 0:
            return frame.store(stages, [x for at in starts for x in frame.along(loops, at, run)])
        for start in starts:
            with frame.code.when(frame.scalar(below(start + run - 1, count))) as at_the_end:
                frame.store(stages, [Site({lane: start + i}) for i in range(run)])
            with at_the_end(), frame.loop(run - 1) as i:
                frame.store(stages, frame.along(loops, start + i))


def emit_transposed(phases: Phases, kernel: Kernel, schedule: Transposed) -> None:
    """A subgroup covers a rectangle of its threads' rectangles."""
    stages, lane, across = kernel.stages, schedule.lanes, schedule.across
    others = [loop for loop in kernel.loops if loop not in (lane, across)]
    height, width = schedule.height, schedule.width
    blocks = dims.ceil_divide(across.extent, 16 * height), dims.ceil_divide(lane.extent, 8 * width)
    with phases.phase(128) as frame, frame.tasks([extent_of(others), *blocks]) as (rest, y, x):
        row, column = frame.split(frame.thread, [16, 8])
        (base,) = frame.along(others, rest)
        rows = frame.along([across], (y * 16 + row) * height, height)
        columns = frame.along([lane], (x * 8 + column) * width, width)
        frame.store(stages, [base | a | b for a in rows for b in columns])
