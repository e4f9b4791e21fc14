"""Emits `MergeSort`."""

from opweave.kernel.stages import Stage
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.schedules.scans import MergeSort


def emit_sort(frame: Frame, schedule: MergeSort) -> None:
    """A task is one row: a stable merge sort of (key, position) pairs, without branches."""
    (stage,), code = frame.kernel.stages, frame.code
    count = stage.inner[0].extent if stage.inner else 1
    halves = [frame.scratch(2 * count, "i64") for _ in range(2)]
    with frame.tasks(stage.outer):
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
