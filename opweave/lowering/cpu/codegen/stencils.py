"""Emits `Stencils`."""

import itertools

from opweave.dialect.core.scalar import Loop
from opweave.kernel.steps import is_long, is_multiple
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.prefetching import prefetch_ahead
from opweave.lowering.cpu.schedules.accesses import SHORT
from opweave.lowering.cpu.schedules.products import tiles_of
from opweave.lowering.cpu.schedules.stencils import Stencils, shifted, unrolled_loops
from opweave.lowering.cpu.schedules.sweeps import with_lanes


def emit_stencils(frame: Frame, schedule: Stencils) -> None:
    frame.kernel, lane = with_lanes(frame.kernel, schedule.lanes)
    code, row, count = frame.code, schedule.row, schedule.count
    others = [loop for loop in frame.kernel.stages[0].outer if loop not in (lane, row)]
    groups, first = tiles_of(row, count)
    with frame.tasks([*others, groups]):
        frame.values[row] = start = frame.size(first)
        if is_multiple(row.extent, count):
            return _sweep(frame, schedule, lane, count)
        with code.when(code.word(start + count) <= frame.size(row.extent)) as otherwise:
            _sweep(frame, schedule, lane, count)
        with otherwise(), code.loop(start, frame.size(row.extent)) as frame.values[row]:
            _sweep(frame, schedule, lane, 1)


def _sweep(frame: Frame, schedule: Stencils, lane: Loop, count: int) -> None:
    """Positions are spelled as shifts of the stages, so that equal loads are one node."""
    (stage, *epilogue), row = frame.kernel.stages, schedule.row
    width, unrolled = schedule.width(stage, frame.machine), unrolled_loops(stage, schedule.count)
    extent, whole = frame.size(lane.extent), is_multiple(lane.extent, width)
    frame.values |= dict.fromkeys(unrolled, 0)
    for lanes in frame.vectors(lane, 0, extent, width, whole):
        neutral = frame.at().scalar(stage.neutral)
        totals = [frame.code.variable(neutral, lanes=width) for _ in range(count)]
        with frame.loops([loop for loop in stage.inner if loop not in unrolled], {}):
            at = frame.at(lanes)
            last = [(loop, int(loop.extent) - 1) for loop in unrolled]
            edge = [shifted(stage, (row, i), *last) for i in range(count)]
            prefetch_ahead(
                frame, at, edge if is_long(row.extent, SHORT) else edge[-1:], stage.loops
            )
            for point in itertools.product(*(range(int(loop.extent)) for loop in unrolled)):
                for i, total in enumerate(totals):
                    term = shifted(stage, (row, i), *zip(unrolled, point, strict=True))
                    frame.evaluate(at, [term], {stage.target: total}, may_skip=False)
        for i, total in enumerate(totals):
            at = frame.at(lanes)
            at.held[stage.target] = total.get()
            moved = [shifted(later, (row, i)) for later in epilogue]
            prefetch_ahead(frame, at, moved, stage.outer)
            frame.evaluate(at, moved, {})
