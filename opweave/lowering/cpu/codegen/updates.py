"""Emits `Updates`."""

from opweave.kernel.loops import stride
from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.arithmetic import combine
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.schedules.accesses import accesses_of
from opweave.lowering.cpu.schedules.sweeps import Updates

RUN = 128  # The updates that are prepared before any is made.


def emit_updates(frame: Frame, schedule: Updates) -> None:
    (stage,), code, lane, width = (
        frame.kernel.stages,
        frame.code,
        schedule.lanes,
        frame.machine.lanes,
    )
    target, extent = frame.places[stage.target], frame.size(lane.extent)
    offsets, values = frame.scratch(RUN, "i64"), frame.scratch(RUN, target.element)
    with (
        frame.tasks(stage.outer),
        frame.loops(stage.inner[:-1], {}),
        code.loop(0, extent, RUN) as start,
    ):
        stop = code.minimum(start + RUN, extent)
        for lanes in frame.vectors(lane, start, stop, width, is_multiple(lane.extent, width)):
            frame.check(at := frame.at(lanes), stage)
            for access in accesses_of(frame.kernel, [stage]):  # Or memory would idle as it stores.
                if access.key is not stage.target and stride(access.offset, lane) == 1:
                    pointer = at.pointer(frame.places[access.memory], access.offset + 4 * RUN)
                    code.prefetch(pointer, width * access.memory.dtype.size_in_bytes, level=1)
            value = at.scalar(stage.value).to(target.element, "arith.extui")
            for buffer, vector in ((offsets, at.position(stage.offset)), (values, value)):
                place = code.offset(buffer, frame.values[lane] - start, vector.element)
                code.store(code.spread(vector, width), place)
        with code.loop(0, stop - start) as i:
            place = code.offset(target.pointer, code.field(offsets, i), target.element)
            value = code.load(code.offset(values, i, target.element), target.element)
            if stage.combine:
                value = combine(stage.combine, code.load(place, target.element), value)
            code.store(value, place)
