"""The row schedule: a task is one row, swept once for each reduction that it waits on."""

from collections.abc import Sequence

from opweave.dialect.scalar import Loop
from opweave.lowering.cpu.code import Variable
from opweave.lowering.cpu.evaluate import Place, combine, memory_type
from opweave.lowering.cpu.frame import (
    EXACT_TERMS,
    Frame,
    Step,
    is_long,
    is_multiple,
    last_reads,
    steps_of,
    vector_width,
)
from opweave.passes.kernel import extent_of, offset_of


def schedule_rows(frame: Frame, outer: Sequence[Loop], lane: Loop) -> None:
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
    with frame.tasks(outer):
        for step in steps:
            if step.loops:
                _sweep(frame, step, lane)
            else:
                frame.evaluate(at := frame.at(), step.stages, {})
                frame.held |= at.held


def _sweep(frame: Frame, step: Step, lane: Loop) -> None:
    code, width = frame.code, vector_width(step.stages, frame.machine, lane.extent)
    reductions = [stage for stage in step.stages if stage.initial is not None]
    initial = {s.target: frame.at().scalar(s.initial) for s in reductions if s.initial is not None}
    totals = {target: code.variable(value, lanes=width) for target, value in initial.items()}
    # A long f32 sum is moved into an f64 one every so often.
    run = EXACT_TERMS * width // 4
    long = is_long(extent_of(step.loops), run)
    exact: dict[object, Variable] = {
        stage.target: code.variable(0, "f64", width)
        for stage in reductions
        if long and stage.combine == "arith.addf" and totals[stage.target].element == "f32"
    }
    extent, whole = frame.size(lane.extent), is_multiple(lane.extent, width)
    in_runs = exact and is_long(lane.extent, run)
    with frame.loops([loop for loop in step.loops if loop is not lane], {}):
        with code.loop(0, extent if in_runs else 1, run) as start:
            stop = code.minimum(start + run, extent) if in_runs else extent
            for lanes in frame.vectors(lane, start, stop, width, whole):
                frame.evaluate(frame.at(lanes), step.stages, totals)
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
        folded = code.fold_lanes(total.get(), lambda a, b, how=stage.combine: combine(how, a, b))  # type: ignore[misc]
        frame.held[stage.target] = folded.to(totals[stage.target].element, "arith.truncf")
