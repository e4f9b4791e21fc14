"""Emits `Rows`.

A row that fits in their registers is read once, however many passes the kernel makes over it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Scalar
from opweave.dims import Size
from opweave.kernel.loops import new_loop
from opweave.kernel.stages import Kernel, Stage, extent_of, offset_of
from opweave.kernel.steps import Step, is_long, steps_of
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.reduction import EXACT_TERMS, Total, butterfly, tree
from opweave.lowering.gpu.codegen.sites import Site, below
from opweave.lowering.gpu.schedules.rows import SPAN, Rows, best_rows, reduced_loops


def split_reductions(phases: Phases, kernel: Kernel, parts: Size) -> tuple[Kernel, Loop, Kernel]:
    """A kernel that reduces each of a loop's `parts`, the loop, and a kernel that joins them."""
    part, first, second = new_loop(kernel, parts), list[Stage](), list[Stage]()
    inner = reduced_loops(kernel)
    for stage in kernel.stages:
        (first if inner[0] in stage.loops else second).append(stage)
    for stage in [stage for stage in first if stage.inner]:
        loops = (part, *stage.outer)
        partial = phases.temporary(stage.target.dtype, extent_of(loops))
        result, load = scalar.load(stage.target, ()), scalar.load(partial, [offset_of(loops)])
        first.append(Stage("map", partial, stage.outer, offset_of(loops), result))
        second.insert(0, replace(stage, loops=loops, inner=(part,), value=load, checks=()))
    return replace(kernel, stages=first), part, replace(kernel, stages=second)


def emit_rows(phases: Phases, kernel: Kernel, schedule: Rows) -> None:
    if not schedule.splits:
        return _emit(phases, kernel, schedule, None)
    parts = dims.ceil_divide(extent_of(reduced_loops(kernel)), schedule.lanes * schedule.run * SPAN)
    first, part, second = split_reductions(phases, kernel, parts)
    _emit(phases, first, schedule, part)
    emit_join(phases, second)


def emit_join(phases: Phases, kernel: Kernel) -> None:
    """For the second kernel of `split_reductions`, too small for its schedule to matter."""
    parts = extent_of(kernel.stages[0].inner)
    _emit(
        phases,
        kernel,
        best_rows(kernel, phases.target, parts if isinstance(parts, int) else 64),
        None,
    )


def _emit(phases: Phases, kernel: Kernel, schedule: Rows, part: Loop | None) -> None:
    outer, inner = schedule.loops(kernel)
    with (
        phases.phase(schedule.lanes * schedule.slots) as frame,
        frame.tasks([part.extent if part else 1, schedule.blocks(kernel)]) as (which, block),
    ):
        if schedule.closest in outer:
            lane, slot = frame.split(frame.thread, [schedule.lanes, schedule.slots])
        else:
            slot, lane = frame.split(frame.thread, [schedule.slots, schedule.lanes])
        rows = frame.along(outer, (block * schedule.slots + slot) * schedule.rows, schedule.rows)
        rows = [row | Site({part: which} if part else {}) for row in rows]
        # Without outer loops there is one slot, so no thread is past the end.
        trips = SPAN if part else dims.ceil_divide(extent_of(inner), schedule.lanes * schedule.run)
        for step in steps_of(kernel.stages, outer):
            if step.loops:
                first = which * SPAN * schedule.lanes + lane
                rows = _sweep(frame, step, schedule, inner, rows, first, trips)
            else:
                frame.store(step.stages, rows, only=below(lane, 1))


def _runs(
    frame: Frame, schedule: Rows, inner: Sequence[Loop], first: Size, trips: Size
) -> Iterator[list[list[Site]]]:
    """A lane's runs, some at a time. If they are few there is no loop, and values are kept."""

    def some(start: Size, count: int) -> list[list[Site]]:
        positions = (first + (start + i) * schedule.lanes for i in range(count))
        return [frame.along(inner, at * schedule.run, schedule.run) for at in positions]

    if isinstance(trips, int) and trips <= schedule.unroll:
        yield some(0, trips)
        return
    count = min(schedule.unroll, 4)
    with frame.loop(dims.ceil_divide(trips, count)) as trip:
        yield some(trip * count, count)


def _sweep(
    frame: Frame,
    step: Step,
    schedule: Rows,
    inner: Sequence[Loop],
    rows: Sequence[Site],
    first: Size,
    trips: Size,
) -> list[Site]:
    """One pass along the rows. It gives them back, holding the results of its reductions."""
    reductions = [stage for stage in step.stages if stage.inner]
    totals = {
        (stage.target, row): Total(
            frame, stage.combine, frame.scalar(stage.neutral), is_long(trips, EXACT_TERMS)
        )
        for stage in reductions
        for row in rows
    }
    for runs in filter(None, _runs(frame, schedule, inner, first, trips)):
        sites = {row: [[row | site for site in run] for run in runs] for row in rows}
        everywhere = [x for group in zip(*sites.values()) for run in group for x in run]  # noqa: B905
        frame.scalars([x(y) for stage in reductions for x in everywhere for y in _factors(stage)])
        for stage, row in itertools.product(reductions, rows):
            terms = [_reduce_run(frame, stage, run) for run in sites[row]]
            totals[stage.target, row].add(tree(stage.combine, terms))
        frame.store(step.stages, everywhere)
    stride = 1 if schedule.closest in inner else schedule.slots

    def result(stage: Stage, row: Site) -> Scalar:
        own, dtype = totals[stage.target, row].get(), stage.target.dtype
        return frame.held(
            butterfly(frame, stage.combine, own, dtype, schedule.lanes, stride)[0], dtype
        )

    return [row.holding({stage.target: result(stage, row) for stage in reductions}) for row in rows]


def _factors(stage: Stage) -> Sequence[Scalar]:
    return stage.value.args if stage.is_contraction else [stage.value]


def _reduce_run(frame: Frame, stage: Stage, run: Sequence[Site]) -> Reg:
    if stage.is_contraction:
        total = frame.scalar(run[0](stage.value))
        for site in run[1:]:
            a, b = frame.scalars([*map(site, stage.value.args)])
            total = frame.code.multiply_add(a, b, total)
    else:
        total = tree(stage.combine, frame.scalars([site(stage.value) for site in run]))
    own = frame.held(total, stage.target.dtype)
    return frame.scalar(scalar.select(run[0].inside(stage.inner), own, stage.neutral))
