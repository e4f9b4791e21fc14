"""A tile: a run of positions of one loop, as vector lanes, while the other loops are walked.

Elementwise kernels, column reductions, scatters, contractions and attention are all sweeps of a
tile. Its temporaries are rows of `block` lanes in scratch memory. They are read without masks, so
whatever writes a row of the last tile also gives a value to each spare lane that will be read.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

from opweave import dims
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.dims import Size
from opweave.kernel.loops import stride
from opweave.kernel.stages import Stage, extent_of, offset_of
from opweave.kernel.steps import Step, is_long, is_multiple, last_reads, steps_of
from opweave.lowering.codegen.arithmetic import combine
from opweave.lowering.codegen.builder import Reg, Word, bytes_of
from opweave.lowering.cpu.codegen.evaluator import Evaluator, Lanes, Place
from opweave.lowering.cpu.codegen.frame import EXACT_TERMS, MOST_UNROLLED, Frame, Ranges, sum_type
from opweave.lowering.cpu.codegen.prefetching import prefetch_ahead, prefetch_in_order
from opweave.lowering.cpu.schedules.accesses import (
    accesses_of,
    is_interleaved,
    is_transposed,
    vector_width,
)
from opweave.lowering.cpu.schedules.products import DEPTH, tiles_of
from opweave.lowering.cpu.schedules.sweeps import (
    STAGED_ROWS,
    STREAMS,
    WIDEST_BLOCK,
    Scalars,
    Tiles,
    outer_loops,
    pass_height,
    with_lanes,
)

_Then: TypeAlias = Callable[[Evaluator], None]


class Tile:
    """`lane` runs over `block` positions for each step of `blocks`, a loop of the tasks."""

    def __init__(self, frame: Frame, lane: Loop, block: int, narrow_tails: bool = False) -> None:
        self.narrow_tails = narrow_tails and not isinstance(lane.extent, int)
        self.frame, self.code, self.lane, self.block = frame, frame.code, lane, block
        self.blocks, self.first = tiles_of(lane, block)
        self.widest_read = block  # The lanes of a row that are read together, at most.

    def span(self) -> tuple[Any, Any]:
        """The lanes' first position, and the one after their last."""
        start, extent = self.frame.size(self.first), self.frame.size(self.lane.extent)
        whole = is_multiple(self.lane.extent, self.block)
        return start, start + self.block if whole else self.code.minimum(start + self.block, extent)

    def tasks_with(self, others: Sequence[Loop]) -> list[Loop]:
        """If there is likely to be one block, its bounds and masks are found outside the others."""
        is_one = self.block == WIDEST_BLOCK or not self.frame.is_long(self.lane.extent, self.block)
        return [self.blocks, *others] if is_one and self.narrow_tails else [*others, self.blocks]

    def rows(self, count: Size, row: Size, element: str, pointer: Reg | None = None) -> Place:
        """Scratch memory of `count` rows, of which `row` is the one to access."""
        pointer = pointer or self.frame.scratch(count * self.block, element)
        return Place(pointer, element, row * self.block + self.lane.dim - self.first, padded=True)

    def keep_temporaries(self, steps: Sequence[Step]) -> None:
        """Gives memory to what later steps read, reusing that of temporaries that are done."""
        kept, live = last_reads(steps), list[tuple[Any, Memory]]()
        if not any(step.contracts for step in steps):
            self.widest_read = max(self.width_for(step.stages) for step in steps)
        for position, step in enumerate(steps):
            for stage in (stage for stage in step.stages if stage.target in kept):
                loops = [loop for loop in step.loops if loop not in stage.inner]
                element = sum_type(stage, DEPTH * 64 if step.contracts else EXACT_TERMS * 4)
                in_step = stage.kind == "map"  # Then each element is read before it is replaced.
                done = [
                    e for e in live if e[0] == (loops, element) and kept[e[1]] < position + in_step
                ]
                pointer = self.frame.places[done[0][1]].pointer if done else None
                live = [e for e in live if not (done and e is done[0])] + [
                    ((loops, element), stage.target)
                ]
                self.frame.places[stage.target] = self.rows(
                    extent_of(loops), offset_of(loops), element, pointer
                )

    def vectors(self, width: int) -> Iterator[Lanes]:
        start, stop = self.span()
        whole = is_multiple(self.lane.extent, width)
        if width < self.block or (self.narrow_tails and width > self.frame.machine.lanes):
            yield from self.frame.vectors(
                self.lane, start, stop, width, whole, narrow_tail=self.narrow_tails
            )
        else:
            self.frame.values[self.lane] = start
            yield Lanes(
                self.lane, width, None if whole else self.code.first_lanes(stop - start, width)
            )

    def width_for(self, stages: Sequence[Stage]) -> int:
        return min(
            vector_width(stages, self.frame.machine, self.lane, self.block),
            self.block & -self.block,
        )

    def visit(
        self,
        value: Scalar,
        loops: Sequence[Loop],
        ranges: Ranges,
        width: int,
        take: Callable[[Evaluator, Reg], None],
    ) -> None:
        """Hands each vector of `value` to `take`, with 0 in its spare lanes."""
        stage = Stage("map", Memory(value.dtype, (1,)), (*loops, self.lane), 0, value)

        def then(at: Evaluator) -> None:
            prefetch_ahead(self.frame, at, [stage], loops)
            vector, mask = self.code.spread(at.held[stage.target], width), at.lanes.mask
            take(at, self.code.select(mask, vector, 0) if mask else vector)

        self.sweep(Step(tuple(loops), [stage]), ranges, width, then)

    def sweep_ahead(self, step: Step, ranges: Ranges) -> None:
        """As `sweep`, for rows that are too short for the hardware to foresee."""
        self.sweep(
            step, ranges, then=lambda at: prefetch_ahead(self.frame, at, step.stages, step.loops)
        )

    def sweep(
        self, step: Step, ranges: Ranges, width: int = 0, then: _Then = lambda at: None
    ) -> None:
        """Runs a step's stages over its loops. The last one goes in passes of a few rows."""
        frame, code, width = self.frame, self.code, width or self.width_for(step.stages)
        reductions = [stage for stage in step.stages if stage.kind == "reduce"]
        staged = self._transposed(step)
        row = step.loops[-1] if step.loops else None
        height = STAGED_ROWS if staged else pass_height(self.block, width)
        self._clear_unswept(step, ranges, width)
        in_passes = row and (staged or (reductions and is_long(extent_of(step.loops), 4 * STREAMS)))
        if not in_passes or row is None:
            self._pass(step, step.loops, ranges, width, then, accumulate=False)
            return
        for lanes in self.vectors(width) if reductions else ():
            at = frame.at(lanes)
            for stage in reductions:
                place = frame.places[stage.target]
                assert place.offset is not None
                at.write(place, place.offset, at.scalar(stage.neutral))
        low, high = frame.range_of(row, ranges)
        with frame.loops(step.loops[:-1], ranges), code.loop(low, high, height) as start:
            stop, outside = code.minimum(start + height, high), dict(frame.places)
            top = Loop.named("staged", row.extent)
            frame.values[top] = start
            copies = []
            for key, offset in staged.items():
                memory = key.detail if isinstance(key, Scalar) else key
                frame.places[key] = self.rows(height, row.dim - top.dim, outside[memory].element)
                if isinstance(key, Scalar):
                    self._clear_tail(frame.places[key], {row: (start, stop)}, width)
                copies.append(
                    (outside[memory], offset, frame.places[key].pointer, isinstance(key, Scalar))
                )
            self._copy_transposed([c for c in copies if c[3]], row, start, stop)
            self._pass(step, [row], {row: (start, stop)}, width, then, accumulate=True)
            self._copy_transposed([c for c in copies if not c[3]], row, start, stop)
            frame.places.clear()
            frame.places.update(outside)

    def _clear_unswept(self, step: Step, ranges: Ranges, width: int) -> None:
        """Zeroes the lanes of a step's temporaries that its vectors miss, and wider ones read."""
        extent, wider = self.lane.extent, self.widest_read
        swept = dims.ceil_divide(extent, width) * width
        if width >= wider or is_multiple(swept, wider):
            return
        for stage in step.stages:
            if (place := self.frame.places.get(stage.target)) and place.padded:
                _, stop = self.span()
                low, high = ((stop + n - 1) // n * n for n in (width, wider))
                loops = [loop for loop in step.loops if loop not in stage.inner]
                self._clear(place, loops, ranges, low, high, width)

    def _clear_tail(self, place: Place, rows: Ranges, width: int) -> None:
        """Zeroes the last vector of each row, if a copy of the tile's lanes will not fill it."""
        if not is_multiple(self.lane.extent, width):
            _, stop = self.span()
            self._clear(place, list(rows), rows, stop - stop % width, stop, width)

    def _clear(
        self, place: Place, loops: Sequence[Loop], ranges: Ranges, low: Word, high: Word, width: int
    ) -> None:
        frame, code = self.frame, self.code
        assert place.offset is not None
        with (
            code.when(code.word(low) < high),
            frame.loops(loops, ranges),
            code.loop(low, high, width) as frame.values[self.lane],
        ):
            zeros = code.constant(0, place.element, width)
            code.store(zeros, frame.at().pointer(place, place.offset))

    def _pass(
        self,
        step: Step,
        loops: Sequence[Loop],
        ranges: Ranges,
        width: int,
        then: _Then,
        accumulate: bool,
    ) -> None:
        frame, reductions = (
            self.frame,
            [stage for stage in step.stages if stage.kind == "reduce"],
        )
        if not reductions and self._is_interleaved(step, loops, ranges):
            return self._interleave(step, loops, ranges, width, then)
        if not reductions:  # Nothing is carried from row to row, so memory is walked in order.
            with frame.loops(loops, ranges):
                for lanes in self.vectors(width):
                    frame.evaluate(at := frame.at(lanes), step.stages, {})
                    then(at)
            return
        for lanes in self.vectors(width):
            totals = {
                s.target: self.code.variable(frame.at().scalar(s.neutral), lanes=lanes.width)
                for s in reductions
            }
            for _ in frame.points(loops, ranges, step.stages):
                frame.evaluate(at := frame.at(lanes), step.stages, totals)
                then(at)
            at = frame.at(lanes)
            for stage in reductions:
                place, total = frame.places[stage.target], totals[stage.target].get()
                assert place.offset is not None
                if accumulate:
                    before = at.read(place, place.offset)
                    if total.element == "i1":
                        before = before.ne(0)
                    total = combine(stage.combine, before, total.to(before.element, "arith.extf"))
                at.write(place, place.offset, total)

    def _is_interleaved(self, step: Step, loops: Sequence[Loop], ranges: Ranges) -> bool:
        if not loops or loops[-1] in ranges or any(stage.inner for stage in step.stages):
            return False
        accesses = accesses_of(self.frame.kernel, step.stages)
        is_small = sum(len(stage.nodes) for stage in step.stages) < MOST_UNROLLED
        return is_small and any(is_interleaved(x, self.lane, loops[-1]) for x in accesses)

    def _interleave(
        self, step: Step, loops: Sequence[Loop], ranges: Ranges, width: int, then: _Then
    ) -> None:
        """The last loop is unrolled, so that a vector's memory is read and written at one time."""
        frame, (*outer, row) = self.frame, loops
        stores = [
            (x.memory, frame.places.pop(x.memory), x.offset)
            for x in accesses_of(frame.kernel, step.stages)
            if x.key is x.memory
            and is_interleaved(x, self.lane, row)
            and not frame.kernel.is_in_place
        ]
        with frame.loops(outer, ranges):
            for lanes in self.vectors(width):
                points = []
                for position in range(int(row.extent)):
                    frame.values[row] = position
                    points.append(frame.at(lanes))
                    frame.evaluate(points[-1], step.stages, {})
                    then(points[-1])
                for memory, place, offset in stores:
                    points[0].write_interleaved(place, offset, [at.held[memory] for at in points])
        frame.places |= {memory: place for memory, place, _ in stores}

    def _transposed(self, step: Step) -> dict[Scalar | Memory, Size]:
        """The loads and the outputs that go through a transposed copy, with their offsets."""
        kernel = self.frame.kernel
        return {
            x.key: x.offset
            for x in (accesses_of(kernel, step.stages) if step.loops else ())
            if is_transposed(x, self.lane, step.loops[-1])
            and (x.memory in kernel.inputs or not kernel.is_in_place)
        }

    def _copy_transposed(
        self, copies: Sequence[tuple[Place, Size, Reg, bool]], row: Loop, start: Word, stop: Word
    ) -> None:
        first, last = self.span()
        self.frame.values.update({row: start, self.lane: first})
        for place, offset, rows, inward in copies:
            at = self.frame.at()
            outside = at.pointer(place, offset), at.index(cast(Size, stride(offset, self.lane)))
            size = bytes_of(place.element)
            if inward:
                self.frame.transpose(size, *outside, rows, self.block, last - first, stop - start)
            else:
                self.frame.transpose(size, rows, self.block, *outside, stop - start, last - first)


def emit_tiles(frame: Frame, schedule: Tiles) -> None:
    frame.kernel, lane = with_lanes(frame.kernel, schedule.lanes)
    others = [loop for loop in outer_loops(frame.kernel) if loop not in (lane, schedule.across)]
    steps, tile = (
        steps_of(frame.kernel.stages, [*others, lane]),
        Tile(frame, lane, schedule.block, narrow_tails=True),
    )
    tile.keep_temporaries(steps)
    with frame.tasks(tile.tasks_with(others)):
        for step in steps:
            nest = [*others, *step.loops]
            ahead = functools.partial(prefetch_in_order, frame, stages=step.stages, nest=nest)
            leaps = step.loops and is_long(lane.extent, schedule.block)
            tile.sweep(step, {}, then=(lambda at: None) if leaps or schedule.across else ahead)


def emit_scalars(frame: Frame, schedule: Scalars) -> None:
    outer = outer_loops(frame.kernel)
    with frame.tasks(outer):
        for step in steps_of(frame.kernel.stages, outer):
            with frame.loops(step.loops, {}):
                frame.evaluate(frame.at(), step.stages, {})
