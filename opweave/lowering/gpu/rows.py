"""The schedule of reductions and matrix-vector products: several threads share each row.

A row that fits in their registers is read once, however many passes the kernel makes over it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opweave import dims
from opweave.dialect import scalar
from opweave.dialect.scalar import Loop, Scalar
from opweave.dims import Size
from opweave.lowering.builder import Reg
from opweave.lowering.gpu import shapes
from opweave.lowering.gpu.folding import EXACT_TERMS, Total, butterfly, tree
from opweave.lowering.gpu.frame import Frame, Phases
from opweave.lowering.gpu.sites import Site, below
from opweave.lowering.loops import new_loop
from opweave.lowering.steps import Step, is_contraction, is_long, steps_of
from opweave.passes.kernel import Kernel, Stage, extent_of, offset_of
from opweave.runtime.gpu.target import Target

THREADS = 256
KEPT = 32  # Elements of a row that a thread can keep in registers.
SPAN = 16  # Runs that a thread takes from its part of a row, when workgroups share the row.
MOST_TRIPS = 256
LONG, LONGEST = 2**13, 2**18  # Rows of a symbolic length are tuned for each side of the first.


@dataclass(frozen=True)
class _Spread:
    """A workgroup has `slots` times `lanes` threads. A slot has `rows` rows, read in `run`s."""

    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]
    lanes: int
    slots: int
    rows: int
    run: int
    by_column: bool  # Whether neighbouring threads are in different slots.
    unroll: int

    @property
    def blocks(self) -> Size:
        return dims.ceil_divide(extent_of(self.outer), self.slots * self.rows)


def _spread(kernel: Kernel, target: Target, length: int) -> _Spread:
    """The best for rows of about `length`."""
    inner = next(stage.inner for stage in kernel.stages if stage.inner)
    outer = tuple(loop for loop in kernel.loops if loop not in inner)
    swept = [stage for stage in kernel.stages if inner[0] in stage.loops]
    accesses, most = shapes.accesses_of(swept), min(shapes.most_sites(swept, target), KEPT)
    closest = shapes.closest_loop(accesses, [*outer, *inner])
    assert closest is not None
    by_column = closest in outer
    run = shapes.whole_run(accesses, closest, min(most, 16))
    rows, run = (run, 1) if by_column else (1, run)
    slots, runs = shapes.typical(extent_of(outer)) // rows, max(length, 1) // run
    passes = sum(bool(step.loops) for step in steps_of(kernel.stages, outer))
    fewest_slots = min(shapes.power_of_two(slots), max(16 // rows, 4)) if by_column else 1
    widest = min(target.most_threads, 512 if by_column else 1024) // fewest_slots
    lanes = 1 if by_column else min(shapes.power_of_two(runs) // 2 or 1, target.subgroup)
    while lanes < widest and (
        runs > lanes * MOST_TRIPS
        or (passes > 1 and runs * run * rows > lanes * KEPT // (2 if lanes < THREADS else 1))
        or (slots * lanes < 2 * THREADS * target.units and runs > lanes)
    ):
        lanes *= 2
    filling = min(THREADS, target.most_threads) // lanes
    slots = max(min(filling, shapes.power_of_two(slots)), fewest_slots)
    outer, inner = (shapes.ending_with(loops, closest) for loops in (outer, inner))
    return _Spread(outer, inner, lanes, slots, rows, run, by_column, max(most // rows // run, 1))


def split_reductions(phases: Phases, kernel: Kernel, parts: Size) -> tuple[Kernel, Loop, Kernel]:
    """A kernel that reduces each of a loop's `parts`, the loop, and a kernel that joins them."""
    part, first, second = new_loop(kernel, parts), list[Stage](), list[Stage]()
    inner = next(stage.inner for stage in kernel.stages if stage.inner)
    for stage in kernel.stages:
        (first if inner[0] in stage.loops else second).append(stage)
    for stage in [stage for stage in first if stage.inner]:
        loops = (part, *stage.outer)
        partial = phases.temporary(stage.target.dtype, extent_of(loops))
        result, load = scalar.load(stage.target, ()), scalar.load(partial, [offset_of(loops)])
        first.append(Stage("map", partial, stage.outer, offset_of(loops), result))
        second.insert(0, replace(stage, loops=loops, inner=(part,), value=load, checks=()))
    return replace(kernel, stages=first), part, replace(kernel, stages=second)


def schedule_rows(phases: Phases, kernel: Kernel) -> None:
    length = extent_of(next(stage.inner for stage in kernel.stages if stage.inner))
    for is_over in phases.either(length, LONG):
        guess = LONGEST if is_over else min(shapes.typical(length), LONG)
        spread = _spread(kernel, phases.target, length if isinstance(length, int) else guess)
        span = spread.lanes * spread.run * SPAN
        sweeps = [step for step in steps_of(kernel.stages, spread.outer) if step.loops]
        is_few = not isinstance(spread.blocks, int) or spread.blocks < phases.target.units
        if is_over and is_few and len(sweeps) == 1 and is_long(length, 2 * span):
            first, part, second = split_reductions(phases, kernel, dims.ceil_divide(length, span))
            _schedule(phases, first, spread, part)
            schedule_join(phases, second)
        else:
            _schedule(phases, kernel, spread, None)


def schedule_join(phases: Phases, kernel: Kernel) -> None:
    """For the second kernel of `split_reductions`."""
    parts = extent_of(kernel.stages[0].inner)
    _schedule(
        phases,
        kernel,
        _spread(kernel, phases.target, parts if isinstance(parts, int) else 64),
        None,
    )


def _schedule(phases: Phases, kernel: Kernel, spread: _Spread, part: Loop | None) -> None:
    with (
        phases.phase(spread.lanes * spread.slots) as frame,
        frame.tasks([part.extent if part else 1, spread.blocks]) as (which, block),
    ):
        if spread.by_column:
            lane, slot = frame.split(frame.thread, [spread.lanes, spread.slots])
        else:
            slot, lane = frame.split(frame.thread, [spread.slots, spread.lanes])
        rows = frame.along(spread.outer, (block * spread.slots + slot) * spread.rows, spread.rows)
        rows = [row | Site({part: which} if part else {}) for row in rows]
        # Without outer loops there is one slot, so no thread is past the end.
        trips = (
            SPAN if part else dims.ceil_divide(extent_of(spread.inner), spread.lanes * spread.run)
        )
        for step in steps_of(kernel.stages, spread.outer):
            if step.loops:
                first = which * SPAN * spread.lanes + lane
                rows = _sweep(frame, step, spread, rows, first, trips)
            else:
                frame.store(step.stages, rows, only=below(lane, 1))


def _runs(frame: Frame, spread: _Spread, first: Size, trips: Size) -> Iterator[list[list[Site]]]:
    """A lane's runs, some at a time. If they are few there is no loop, and values are kept."""

    def some(start: Size, count: int) -> list[list[Site]]:
        positions = (first + (start + i) * spread.lanes for i in range(count))
        return [frame.along(spread.inner, at * spread.run, spread.run) for at in positions]

    if isinstance(trips, int) and trips <= spread.unroll:
        yield some(0, trips)
        return
    count = min(spread.unroll, 4)
    with frame.loop(dims.ceil_divide(trips, count)) as trip:
        yield some(trip * count, count)


def _sweep(
    frame: Frame, step: Step, spread: _Spread, rows: Sequence[Site], first: Size, trips: Size
) -> list[Site]:
    """One pass along the rows. It gives them back, holding the results of its reductions."""
    reductions = [stage for stage in step.stages if stage.inner]
    totals = {
        (stage.target, row): Total(
            frame, stage.combine, frame.scalar(_initial(stage)), is_long(trips, EXACT_TERMS)
        )
        for stage in reductions
        for row in rows
    }
    for runs in filter(None, _runs(frame, spread, first, trips)):
        sites = {row: [[row | site for site in run] for run in runs] for row in rows}
        everywhere = [x for group in zip(*sites.values()) for run in group for x in run]  # noqa: B905
        frame.scalars([x(y) for stage in reductions for x in everywhere for y in _factors(stage)])
        for stage, row in itertools.product(reductions, rows):
            terms = [_reduce_run(frame, stage, run) for run in sites[row]]
            totals[stage.target, row].add(tree(stage.combine, terms))
        frame.store(step.stages, everywhere)
    stride = spread.slots if spread.by_column else 1

    def result(stage: Stage, row: Site) -> Scalar:
        own, dtype = totals[stage.target, row].get(), stage.target.dtype
        return frame.held(
            butterfly(frame, stage.combine, own, dtype, spread.lanes, stride)[0], dtype
        )

    return [row.holding({stage.target: result(stage, row) for stage in reductions}) for row in rows]


def _initial(stage: Stage) -> Scalar:
    assert stage.initial is not None
    return stage.initial


def _factors(stage: Stage) -> Sequence[Scalar]:
    return stage.value.args if is_contraction(stage) else [stage.value]


def _reduce_run(frame: Frame, stage: Stage, run: Sequence[Site]) -> Reg:
    if is_contraction(stage):
        total = frame.scalar(run[0](stage.value))
        for site in run[1:]:
            a, b = frame.scalars([*map(site, stage.value.args)])
            total = frame.code.multiply_add(a, b, total)
    else:
        total = tree(stage.combine, frame.scalars([site(stage.value) for site in run]))
    own = frame.held(total, stage.target.dtype)
    return frame.scalar(scalar.select(run[0].inside(stage.inner), own, _initial(stage)))
