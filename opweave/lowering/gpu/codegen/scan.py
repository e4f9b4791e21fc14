"""Emits `Scan`: the threads of a row scan a stretch of it at a time.

A row in parts takes three phases: each part's total, a scan of those, and a scan within each part.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Scalar
from opweave.dims import Size
from opweave.kernel.loops import new_loop
from opweave.kernel.stages import Kernel, Stage, extent_of, offset_of
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.arithmetic import combine
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.reduction import EXACT_TERMS, Total, butterfly, tree
from opweave.lowering.gpu.codegen.sites import Site, below
from opweave.lowering.gpu.schedules.ordered import Scan


class _Thread(NamedTuple):
    frame: Frame
    row: Site
    lane: Size
    first: Size  # The trip at which its part starts.
    trips: Size


def emit_scan(phases: Phases, kernel: Kernel, schedule: Scan) -> None:
    stage = kernel.stages[0].forward()
    if not schedule.span:
        return _scan(phases, stage, schedule, (), stage.neutral)
    length = schedule.lanes * schedule.run * schedule.span
    part = new_loop(kernel, dims.ceil_divide(extent_of(stage.inner), length))
    loops = (part, *stage.outer)
    totals, starts = (phases.temporary(stage.target.dtype, extent_of(loops)) for _ in range(2))
    total, start = (scalar.load(x, [offset_of(loops)]) for x in (totals, starts))
    over_parts = Stage(
        "scan", starts, loops, offset_of(loops), total, (part,), stage.combiner, exclusive=True
    )
    _add_up(phases, stage, schedule, replace(over_parts, target=totals))
    _scan(phases, over_parts, Scan.by_rows(over_parts, phases.target), (), stage.neutral)
    _scan(phases, stage, schedule, (part,), start)


@contextmanager
def _threads(
    phases: Phases, stage: Stage, schedule: Scan, parts: tuple[Loop, ...]
) -> Iterator[_Thread]:
    loops, lanes, slots = (*parts, *stage.outer), schedule.lanes, schedule.slots
    with (
        phases.phase(lanes * slots) as frame,
        frame.tasks([dims.ceil_divide(extent_of(loops), slots)]) as (block,),
    ):
        slot, lane = frame.split(frame.thread, [slots, lanes])
        (row,) = frame.along(loops, block * slots + slot)
        trips = schedule.span or dims.ceil_divide(extent_of(stage.inner), lanes * schedule.run)
        yield _Thread(frame, row, lane, row.index(offset_of(parts)) * trips, trips)


def _terms(own: _Thread, stage: Stage, schedule: Scan, trip: Size) -> tuple[list[Site], list[Reg]]:
    start = ((own.first + trip) * schedule.lanes + own.lane) * schedule.run
    sites = [own.row | x for x in own.frame.along(stage.inner, start, schedule.run)]
    terms = [scalar.select(x.inside(stage.inner), x(stage.value), stage.neutral) for x in sites]
    return sites, own.frame.scalars(terms)


def _add_up(phases: Phases, stage: Stage, schedule: Scan, totals: Stage) -> None:
    with _threads(phases, stage, schedule, totals.inner) as own:
        frame, how = own.frame, stage.combine
        total = Total(frame, how, frame.scalar(stage.neutral), is_long=False)
        with frame.loop(own.trips) as trip:
            total.add(tree(how, _terms(own, stage, schedule, trip)[1]))
        whole, _ = butterfly(frame, how, total.get(), stage.target.dtype, schedule.lanes)
        frame.store_values(totals, [own.row], [whole], only=below(own.lane, 1))


def _scan(
    phases: Phases, stage: Stage, schedule: Scan, parts: tuple[Loop, ...], start: Scalar
) -> None:
    with _threads(phases, stage, schedule, parts) as own:
        frame, code, how = own.frame, own.frame.code, stage.combine
        carried = Total(frame, how, frame.scalar(own.row(start)), is_long(own.trips, EXACT_TERMS))
        with frame.loop(own.trips) as trip:
            sites, terms = _terms(own, stage, schedule, trip)
            sums = [frame.scalar(stage.neutral)]
            for term in terms:
                sums.append(combine(how, sums[-1], term))
            frame.check([stage], sites)
            whole, taken = butterfly(frame, how, sums[-1], stage.target.dtype, schedule.lanes)
            before = sums[0]
            for distance, value in taken.items():
                is_after = (frame.index(frame.thread) & distance).ne(0)
                before = code.select(is_after, combine(how, before, value), before)
            results = [combine(how, carried.get(), combine(how, before, x)) for x in sums]
            carried.add(whole)
            frame.store_values(stage, sites, results[:-1] if stage.exclusive else results[1:])
