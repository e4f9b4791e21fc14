"""The schedule of running sums: the threads of a row scan a stretch of it at a time."""

from opweave import dims
from opweave.dialect import scalar
from opweave.dialect.scalar import Rewriter
from opweave.lowering.gpu import shapes
from opweave.lowering.gpu.folding import EXACT_TERMS, Total, butterfly, combine
from opweave.lowering.gpu.frame import Phases
from opweave.lowering.steps import is_long
from opweave.passes.kernel import Stage, extent_of

THREADS = 256


def schedule_scan(phases: Phases, stage: Stage) -> None:
    if stage.reverse:
        stage = stage.rewritten(Rewriter({x: x.extent - 1 - x.dim for x in stage.inner}))
    target, dtype = phases.target, stage.target.dtype
    length, count = extent_of(stage.inner), extent_of(stage.outer)
    closest = shapes.closest_loop(shapes.accesses_of([stage]), stage.loops)
    # With many columns side by side, a thread for each reads the memory in order.
    is_serial = closest not in stage.inner and shapes.typical(count) >= THREADS * target.units // 4
    run = min(4, shapes.most_sites([stage], target), shapes.power_of_two(shapes.typical(length)))
    widest = min(1024 if is_long(length, 2**14) else THREADS, target.most_threads)
    lanes = 1 if is_serial else min(shapes.power_of_two(shapes.typical(length)) // run, widest)
    slots = min(max(min(THREADS, widest) // lanes, 1), shapes.power_of_two(shapes.typical(count)))
    trips = dims.ceil_divide(length, lanes * run)
    add, zero = "arith.addf" if dtype.is_float() else "arith.addi", scalar.constant(0, dtype)
    with (
        phases.phase(lanes * slots) as frame,
        frame.tasks([dims.ceil_divide(count, slots)]) as (block,),
    ):
        slot, lane = frame.split(frame.thread, [slots, lanes])
        (row,) = frame.along(stage.outer, block * slots + slot)
        carried = Total(frame, add, frame.scalar(zero), is_long(trips, EXACT_TERMS))
        with frame.loop(trips) as trip:
            sites = [row | x for x in frame.along(stage.inner, (trip * lanes + lane) * run, run)]
            terms = [scalar.select(x.inside(stage.inner), x(stage.value), zero) for x in sites]
            sums = [frame.scalar(zero)]
            for term in frame.scalars(terms):
                sums.append(combine(add, sums[-1], term))
            frame.check([stage], sites)
            whole, taken = butterfly(frame, add, sums[-1], dtype, lanes)
            before, code = sums[0], frame.code
            for distance, value in taken.items():
                is_after = (frame.index(frame.thread) & distance).ne(0)
                before = code.select(is_after, combine(add, before, value), before)
            results = [combine(add, carried.get(), combine(add, before, x)) for x in sums]
            carried.add(whole)
            frame.store_values(stage, sites, results[:-1] if stage.exclusive else results[1:])
