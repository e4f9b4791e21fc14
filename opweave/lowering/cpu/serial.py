"""The schedules whose elements depend on one another: running sums and sorting."""

from collections.abc import Sequence

from opweave.dialect.scalar import Loop, Rewriter
from opweave.lowering.arithmetic import combine, register_type
from opweave.lowering.builder import Reg
from opweave.lowering.cpu.code import Code
from opweave.lowering.cpu.evaluate import Evaluator
from opweave.lowering.cpu.frame import Frame, vector_width
from opweave.lowering.cpu.tile import Tile
from opweave.lowering.steps import is_multiple
from opweave.passes.kernel import Stage


def schedule_scan(frame: Frame, outer: Sequence[Loop], lane: Loop | None) -> None:
    """Lanes run along the sum itself or along another loop. f32 is summed in f64."""
    (stage,), code = frame.kernel.stages, frame.code
    if stage.reverse:
        stage = stage.rewritten(
            Rewriter({loop: loop.extent - 1 - loop.dim for loop in stage.inner})
        )
    element = register_type(stage.target.dtype)
    wide, add = ("f64", "arith.addf") if element[0] == "f" else (element, "arith.addi")

    def term(at: Evaluator) -> Reg:
        frame.evaluate(at, [stage], {})
        return code.spread(at.held[stage.target], at.lanes.width).to(wide, "arith.extf")

    def store(at: Evaluator, before: Reg, after: Reg) -> None:
        result = (before if stage.exclusive else after).to(element, "arith.truncf")
        at.write(frame.places[stage.target], stage.offset, result)

    if lane is None or lane in outer:
        tile = lane and Tile(frame, lane, vector_width([stage], frame.machine, lane.extent))
        with frame.tasks(
            [*(loop for loop in outer if loop is not lane), *([tile.blocks] if tile else [])]
        ):
            for lanes in tile.vectors(tile.block) if tile else [frame.at().lanes]:
                total = code.variable(0, wide, lanes.width)
                with frame.loops(stage.inner, {}):
                    at, before = frame.at(lanes), total.get()
                    total.set(combine(add, before, term(at)))
                    store(at, before, total.get())
        return
    width = frame.machine.lanes
    with frame.tasks(outer):
        total = code.variable(0, wide, width)
        for lanes in frame.vectors(
            lane, 0, frame.size(lane.extent), width, is_multiple(lane.extent, width)
        ):
            at, carried = frame.at(lanes), total.get()
            sums = term(at)
            for bit in range(width.bit_length() - 1):
                sums = combine(add, sums, _shifted(code.constant(0, wide, width), sums, 1 << bit))
            sums = combine(add, carried, sums)
            store(at, _shifted(carried, sums, 1), sums)
            total.set(code.shuffle(sums, sums, [width - 1] * width))


def _shifted(fill: Reg, vector: Reg, count: int) -> Reg:
    """`vector` moved `count` lanes up, over the last lanes of `fill`."""
    return fill.code.shuffle(fill, vector, range(vector.lanes - count, 2 * vector.lanes - count))


def schedule_sort(frame: Frame, outer: Sequence[Loop]) -> None:
    """A task is one row: a stable merge sort of (key, position) pairs, without branches."""
    (stage,), code = frame.kernel.stages, frame.code
    count = stage.inner[0].extent if stage.inner else 1
    halves = [frame.scratch(2 * count, "i64") for _ in range(2)]
    with frame.tasks(outer):
        source, target = (code.variable(half) for half in halves)
        with frame.loops(stage.inner, {}):
            frame.evaluate(at := frame.at(), [stage], {})
            position = _position(frame, stage)
            code.set_field(halves[0], position * 2, at.held[stage.target])
            code.set_field(halves[0], position * 2 + 1, position)
        length, run = code.word(frame.size(count)), code.variable(1)
        with code.repeat_while(lambda: run.get() < length):
            reading, writing = source.get(), target.get()
            _merge_runs(code, reading, writing, length, run.get())
            source.set(writing)
            target.set(reading)
            run.set(run.get() * 2)
        with frame.loops(stage.inner, {}):
            found = code.field(source.get(), _position(frame, stage) * 2 + 1)
            frame.at().write(frame.places[stage.target], stage.offset, found)


def _position(frame: Frame, stage: Stage) -> Reg:
    return frame.code.word(frame.values[stage.inner[0]] if stage.inner else 0)


def _merge_runs(code: Code, source: Reg, target: Reg, length: Reg, run: Reg) -> None:
    with code.loop(0, (length + run * 2 - 1) // (run * 2)) as pair:
        start = pair * run * 2
        middle, stop = code.minimum(start + run, length), code.minimum(start + run * 2, length)
        left, right = code.variable(start), code.variable(middle)
        with code.loop(start, stop) as position:
            i, j = left.get(), right.get()
            a, b = (code.field(source, code.minimum(x, length - 1) * 2) for x in (i, j))
            from_left = (i < middle) & ((j >= stop) | (a <= b))
            chosen = code.load(code.offset(source, code.select(from_left, i, j) * 2), lanes=2)
            code.store(chosen, code.offset(target, position * 2))
            step = from_left.to("i64", "arith.extui")
            left.set(i + step)
            right.set(j + 1 - step)
