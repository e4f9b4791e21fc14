"""Emits `Scan`."""

from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.arithmetic import combine, register_type
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.evaluator import Evaluator
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.tile import Tile
from opweave.lowering.cpu.schedules.scans import Scan


def emit_scan(frame: Frame, schedule: Scan) -> None:
    """Floats are combined in f64."""
    (stage,), code, lane = frame.kernel.stages, frame.code, schedule.lanes
    stage = stage.forward()
    element = register_type(stage.target.dtype)
    wide, how, outer = "f64" if element[0] == "f" else element, stage.combine, stage.outer
    neutral = frame.at().scalar(stage.neutral).to(wide, "arith.extf")

    def term(at: Evaluator) -> Reg:
        frame.evaluate(at, [stage], {})
        return code.spread(at.held[stage.target], at.lanes.width).to(wide, "arith.extf")

    def store(at: Evaluator, before: Reg, after: Reg) -> None:
        result = (before if stage.exclusive else after).to(element, "arith.truncf")
        at.write(frame.places[stage.target], stage.offset, result)

    def step(at: Evaluator, before: Reg) -> Reg:
        store(at, before, after := combine(how, before, term(at)))
        return after

    if lane is None:
        with frame.tasks(outer):
            total = code.variable(neutral)
            with frame.loops(stage.inner, {}):
                total.set(step(frame.at(), total.get()))
        return
    if schedule.block:
        tile = Tile(frame, lane, schedule.block, narrow_tails=True)
        width, totals = tile.width_for([stage]), tile.rows(1, 0, wide)
        assert totals.offset is not None
        with frame.tasks([*(loop for loop in outer if loop is not lane), tile.blocks]):
            for lanes in tile.vectors(width):
                frame.at(lanes).write(totals, totals.offset, neutral)
            with frame.loops(stage.inner, {}):
                for at in map(frame.at, tile.vectors(width)):
                    at.write(totals, totals.offset, step(at, at.read(totals, totals.offset)))
        return
    width = frame.machine.lanes
    with frame.tasks(outer):
        total = code.variable(neutral, lanes=width)
        for lanes in frame.vectors(
            lane, 0, frame.size(lane.extent), width, is_multiple(lane.extent, width)
        ):
            at, carried = frame.at(lanes), total.get()
            sums = term(at)
            for bit in range(width.bit_length() - 1):
                sums = combine(how, sums, _shifted(code.spread(neutral, width), sums, 1 << bit))
            sums = combine(how, carried, sums)
            store(at, _shifted(carried, sums, 1), sums)
            total.set(code.shuffle(sums, sums, [width - 1] * width))


def _shifted(fill: Reg, vector: Reg, count: int) -> Reg:
    """`vector` moved `count` lanes up, over the last lanes of `fill`."""
    return fill.code.shuffle(fill, vector, range(vector.lanes - count, 2 * vector.lanes - count))
