"""The schedule of kernels without reductions: neighbouring threads take neighbouring vectors."""

from collections.abc import Sequence

from opweave import dims
from opweave.dialect.scalar import Loop
from opweave.lowering.gpu import shapes
from opweave.lowering.gpu.frame import Phases
from opweave.lowering.gpu.sites import Site, below
from opweave.lowering.loops import stride
from opweave.passes.kernel import Stage, extent_of

THREADS = 256
IN_FLIGHT = 4  # Elements that a thread must be loading at once, to cover the memory's latency.


def schedule_elementwise(phases: Phases, stages: Sequence[Stage], loops: Sequence[Loop]) -> None:
    target, accesses = phases.target, shapes.accesses_of(stages)
    stores = [(x.target, x.offset) for x in stages if x.target in phases.kernel.outputs]
    lane, most = shapes.closest_loop(stores, loops), min(shapes.most_sites(stages, target), 8)
    loops, count = shapes.ending_with(loops, lane), extent_of(loops)
    if lane is None:
        with phases.phase(1) as frame, frame.tasks([]):
            return frame.store(stages, [Site()])
    scattered = [x for x in accesses if stride(x[1], lane) not in (-1, 0, 1, 2, None)]
    across = shapes.closest_loop(scattered, loops) if scattered else lane
    if across is not lane and across and min(map(shapes.typical, (across.extent, lane.extent))) > 8:
        return _schedule_transposed(phases, stages, loops, across, most)
    run = (shapes.longest_run if len(loops) == 1 else shapes.whole_run)(accesses, lane, most)
    runs = dims.ceil_divide(count, run)
    threads = min(THREADS, target.most_threads, shapes.power_of_two(shapes.typical(runs)))
    is_large = shapes.typical(runs) >= 8 * THREADS * target.units
    repeats = max(min(IN_FLIGHT, most) // run, 1) if is_large else 1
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


def _schedule_transposed(
    phases: Phases, stages: Sequence[Stage], loops: Sequence[Loop], across: Loop, most: int
) -> None:
    """A thread reads a square's columns and writes its rows, and a subgroup covers a rectangle."""
    *others, lane = (loop for loop in loops if loop is not across)
    accesses, side = shapes.accesses_of(stages), 4 if most >= 8 else 1
    height, width = (shapes.whole_run(accesses, loop, side) for loop in (across, lane))
    blocks = dims.ceil_divide(across.extent, 16 * height), dims.ceil_divide(lane.extent, 8 * width)
    with phases.phase(128) as frame, frame.tasks([extent_of(others), *blocks]) as (rest, y, x):
        row, column = frame.split(frame.thread, [16, 8])
        (base,) = frame.along(others, rest)
        rows = frame.along([across], (y * 16 + row) * height, height)
        columns = frame.along([lane], (x * 8 + column) * width, width)
        frame.store(stages, [base | a | b for a in rows for b in columns])
