"""Emits `Scan`: the threads of a row scan a stretch of it at a time."""

from opweave import dims
from opweave.dialect.core import scalar
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.arithmetic import combine
from opweave.lowering.gpu.codegen.frame import Phases
from opweave.lowering.gpu.codegen.reduction import EXACT_TERMS, Total, butterfly
from opweave.lowering.gpu.schedules.ordered import Scan


def emit_scan(phases: Phases, kernel: Kernel, schedule: Scan) -> None:
    (stage,) = kernel.stages
    stage = stage.forward()
    lanes, slots, run, count = schedule.lanes, schedule.slots, schedule.run, extent_of(stage.outer)
    trips = dims.ceil_divide(extent_of(stage.inner), lanes * run)
    dtype, how, neutral = stage.target.dtype, stage.combine, stage.neutral
    with (
        phases.phase(lanes * slots) as frame,
        frame.tasks([dims.ceil_divide(count, slots)]) as (block,),
    ):
        slot, lane = frame.split(frame.thread, [slots, lanes])
        (row,) = frame.along(stage.outer, block * slots + slot)
        carried = Total(frame, how, frame.scalar(neutral), is_long(trips, EXACT_TERMS))
        with frame.loop(trips) as trip:
            sites = [row | x for x in frame.along(stage.inner, (trip * lanes + lane) * run, run)]
            terms = [scalar.select(x.inside(stage.inner), x(stage.value), neutral) for x in sites]
            sums = [frame.scalar(neutral)]
            for term in frame.scalars(terms):
                sums.append(combine(how, sums[-1], term))
            frame.check([stage], sites)
            whole, taken = butterfly(frame, how, sums[-1], dtype, lanes)
            before, code = sums[0], frame.code
            for distance, value in taken.items():
                is_after = (frame.index(frame.thread) & distance).ne(0)
                before = code.select(is_after, combine(how, before, value), before)
            results = [combine(how, carried.get(), combine(how, before, x)) for x in sums]
            carried.add(whole)
            frame.store_values(stage, sites, results[:-1] if stage.exclusive else results[1:])
