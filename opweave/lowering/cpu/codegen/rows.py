"""Emits `Rows`: a task is one row, swept once for each reduction that it waits on."""

import functools
from collections.abc import Sequence

from opweave import dims
from opweave.dialect.core.scalar import Computed, Loop, Memory
from opweave.dims import Size
from opweave.kernel.loops import stride
from opweave.kernel.pieces import without_padding
from opweave.kernel.stages import extent_of, offset_of
from opweave.kernel.steps import Step, is_long, is_multiple, last_reads, steps_of
from opweave.lowering.codegen.arithmetic import combine, memory_type
from opweave.lowering.codegen.builder import Variable, bytes_of
from opweave.lowering.cpu.codegen.evaluator import Place
from opweave.lowering.cpu.codegen.frame import EXACT_TERMS, Frame
from opweave.lowering.cpu.codegen.prefetching import prefetch_in_order
from opweave.lowering.cpu.schedules.accesses import vector_width
from opweave.lowering.cpu.schedules.sweeps import Rows, outer_loops

CACHED_BYTES = 2**20  # A kernel that moves less finds its data in cache.


def emit_rows(frame: Frame, schedule: Rows) -> None:
    outer, lane = outer_loops(frame.kernel), schedule.lanes
    steps = steps_of(frame.kernel.stages, outer)
    kept = last_reads(steps)
    for step in steps:
        order = [*(loop for loop in step.loops if loop is not lane), lane]
        for stage in step.stages:
            if step.loops and stage.kind == "map" and stage.target in kept:
                element = memory_type(stage.target.dtype)
                frame.places[stage.target] = Place(
                    frame.scratch(extent_of(order), element), element, offset_of(order)
                )
    busiest = max(steps, key=lambda step: sum(len(s.nodes) for s in step.stages) * bool(step.loops))
    with frame.tasks(outer):
        for step in steps:
            if step.loops:
                ahead = _streams(frame, steps, step, outer, lane) if step is busiest else []
                _sweep(frame, step, schedule, ahead)
            else:
                frame.evaluate(at := frame.at(), step.stages, {})
                frame.held |= at.held


def _streams(
    frame: Frame, steps: Sequence[Step], during: Step, outer: Sequence[Loop], lane: Loop
) -> list[tuple[Place, Size]]:
    """What to prefetch while a row computes: the next row's inputs, and this row's outputs.

    Otherwise the sweeps would take turns at waiting for memory and at arithmetic.
    """
    kernel = frame.kernel
    if (
        not outer
        or sum(bool(s.loops) for s in steps) < 2
        or not is_long(kernel.bytes, CACHED_BYTES)
        or not frame.is_long(lane.extent, frame.machine.lanes)
    ):
        return []
    found: dict[tuple[Memory, Size], None] = {}
    for stage in (stage for step in steps if step.loops for stage in step.stages):
        for load in (load for load in stage.loads() if load.detail in kernel.inputs):
            if (down := stride(load.indices[0], outer[-1])) not in (None, 0):
                found[load.detail, load.indices[0] + down] = None
        if stage.target in kernel.outputs and not any(stage is own for own in during.stages):
            found[stage.target, stage.offset] = None
    return [
        (frame.places[memory], offset)
        for memory, offset in found
        if stride(offset, lane) == 1
        and not any(isinstance(x, Computed) for x in dims.leaves(offset))
    ]


def _sweep(frame: Frame, step: Step, schedule: Rows, ahead: Sequence[tuple[Place, Size]]) -> None:
    code, lane = frame.code, schedule.lanes
    width = min(vector_width(step.stages, frame.machine, lane, lane.extent), schedule.width)
    reductions = [stage for stage in step.stages if stage.kind == "reduce"]
    initial = {s.target: frame.at().scalar(s.neutral) for s in reductions}
    totals = {target: code.variable(value, lanes=width) for target, value in initial.items()}
    # A long f32 sum is moved into an f64 one every so often.
    run = EXACT_TERMS * width // 4
    long = frame.is_long(extent_of(step.loops), run)
    exact: dict[object, Variable] = {
        stage.target: code.variable(0, "f64", width)
        for stage in reductions
        if long and stage.combine == "arith.addf" and totals[stage.target].element == "f32"
    }
    extent, whole = frame.size(lane.extent), is_multiple(lane.extent, width)
    stages, in_runs = step.stages, exact and frame.is_long(lane.extent, run)
    inner = [loop for loop in step.loops if loop is not lane]
    nest = [*outer_loops(frame.kernel), *inner]
    with frame.loops(inner, {}):
        if clipped := without_padding(step.stages, lane):
            stages, whole = clipped[0], False
            extent = code.minimum(code.maximum(frame.size(clipped[1]), 0), extent)
        with code.loop(0, extent if in_runs else 1, run) as start:
            stop = code.minimum(start + run, extent) if in_runs else extent
            for lanes in frame.vectors(lane, start, stop, width, whole):
                at = frame.at(lanes)
                for place, offset in ahead:
                    length = width * bytes_of(place.element)
                    code.prefetch(at.pointer(place, offset), length, level=1)
                if not ahead:
                    prefetch_in_order(frame, at, stages, nest)
                frame.evaluate(at, stages, totals)
            for target, total in totals.items():
                if target in exact:
                    exact[target].set(
                        combine(
                            "arith.addf", exact[target].get(), total.get().to("f64", "arith.extf")
                        )
                    )
                    total.set(0)
    for stage in reductions:
        total = exact.get(stage.target, totals[stage.target])
        folded = code.fold_lanes(total.get(), functools.partial(combine, stage.combine))
        frame.held[stage.target] = folded.to(totals[stage.target].element, "arith.truncf")
