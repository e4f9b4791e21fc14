"""Emits `AttentionRows`: the stages of an `ow.tiled` kernel one after another, for one row."""

import functools
from collections.abc import Iterator

from opweave.dialect.core.scalar import Loop
from opweave.kernel.stages import Stage, extent_of, offset_of
from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.arithmetic import combine, memory_type
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.attention import band_of
from opweave.lowering.cpu.codegen.evaluator import Lanes, Place
from opweave.lowering.cpu.codegen.frame import EXACT_TERMS, Frame, Ranges
from opweave.lowering.cpu.schedules.accesses import vector_width
from opweave.lowering.cpu.schedules.attention import AttentionRows, lane_of


def emit_attention_rows(frame: Frame, schedule: AttentionRows) -> None:
    kernel = frame.kernel
    for stage in (stage for stage in kernel.stages if stage.target not in kernel.outputs):
        own, element = _own(frame, stage.outer), memory_type(stage.target.dtype)
        frame.places[stage.target] = Place(
            frame.scratch(extent_of(own), element), element, offset_of(own)
        )
    with frame.tasks(kernel.shared):
        row = frame.values[kernel.shared[-1]]
        ranges = band_of(frame, row, row + 1)
        for stage in kernel.stages:
            _Sweep(frame, stage, ranges).emit()


def _own(frame: Frame, loops: tuple[Loop, ...]) -> list[Loop]:
    return [loop for loop in loops if loop not in frame.kernel.shared]


class _Sweep:
    def __init__(self, frame: Frame, stage: Stage, ranges: Ranges) -> None:
        self.frame, self.code, self.stage, self.ranges = frame, frame.code, stage, ranges
        self.lane = lane = lane_of(frame.kernel, stage)
        self.width = vector_width([stage], frame.machine, lane, lane.extent) if lane else 0

    def _vectors(self, ranges: Ranges) -> Iterator[Lanes]:
        assert self.lane is not None
        start, stop = self.frame.range_of(self.lane, ranges)
        whole = self.lane not in self.ranges and is_multiple(self.lane.extent, self.width)
        stop = self.code.maximum(start, stop)
        return self.frame.vectors(self.lane, start, stop, self.width, whole, aligned=False)

    def emit(self) -> None:
        frame, stage = self.frame, self.stage
        with frame.loops([x for x in _own(frame, stage.outer) if x is not self.lane], self.ranges):
            for lanes in self._vectors(self.ranges) if self.lane in stage.outer else [Lanes()]:
                if stage.kind == "map":
                    frame.evaluate(frame.at(lanes), [stage], {})
                    continue
                place, total = frame.places[stage.target], self._total(lanes)
                assert place.offset is not None
                frame.at(lanes).write(place, place.offset, total)

    def _total(self, lanes: Lanes) -> Reg:
        """The terms are added up in blocks, so that a long sum loses little."""
        frame, code, stage = self.frame, self.code, self.stage
        neutral, last = frame.at().scalar(stage.neutral), stage.inner[-1]
        total, part = (code.variable(neutral, lanes=self.width) for _ in range(2))
        (low, high), step = frame.range_of(last, self.ranges), EXACT_TERMS * self.width
        step = step if last is self.lane else EXACT_TERMS
        with code.loop(low, high, step) as start:
            block = {**self.ranges, last: (start, code.minimum(start + step, high))}
            part.set(neutral)
            with frame.loops([loop for loop in stage.inner if loop is not self.lane], block):
                for each in self._vectors(block) if self.lane in stage.inner else [lanes]:
                    frame.evaluate(frame.at(each), [stage], {stage.target: part})
            total.set(combine(stage.combine, total.get(), part.get()))
        if self.lane in stage.inner:
            return code.fold_lanes(total.get(), functools.partial(combine, stage.combine))
        return total.get()
