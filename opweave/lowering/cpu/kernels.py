"""Chooses a schedule for each kernel, and the loop that its vector lanes run along."""

from typing import Any

from opweave.dialect.scalar import Loop
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import DeviceError
from opweave.lowering.cpu import contraction
from opweave.lowering.cpu.frame import Frame, Launching
from opweave.lowering.cpu.panels import schedule_panels
from opweave.lowering.cpu.pipeline import schedule_pipeline
from opweave.lowering.cpu.rows import schedule_rows
from opweave.lowering.cpu.serial import schedule_scan, schedule_sort
from opweave.lowering.cpu.tile import is_transposed, schedule_tiles
from opweave.lowering.expand import expand_math
from opweave.lowering.loops import normalize, stride
from opweave.lowering.steps import is_contraction, steps_of
from opweave.passes.kernel import Kernel
from opweave.runtime.machine import Machine

# Costs, in vector instructions.
GATHER, STAGED, FOLD = 16, 3, 12


def _cost(kernel: Kernel, lane: Loop, machine: Machine) -> float:
    """The cost of one element with lanes along `lane`."""
    deepest = max(len(stage.loops) for stage in kernel.stages)
    stages = [stage for stage in kernel.stages if len(stage.loops) == deepest]
    inner = [loop for stage in stages for loop in stage.inner]

    # A dot product has no other work for the transposed copy to hide behind.
    staged = 3 * STAGED if any(map(is_contraction, stages)) else STAGED

    def access(offset: Size, bits: int) -> float:
        if stride(offset, lane) in (0, 1):
            return 1
        rows = () if lane in inner else inner[-1:] or kernel.loops
        return staged if any(is_transposed(offset, lane, row, bits) for row in rows) else GATHER

    cost = 0.0
    for stage in stages:
        cost += len(stage.nodes) / 2
        cost += sum(
            access(x.indices[0], x.dtype.bits) for x in stage.loads() if x.detail in kernel.inputs
        )
        if stage.target in kernel.outputs:
            cost += 1.5 * access(stage.offset, stage.target.dtype.bits)
    extent = lane.extent if isinstance(lane.extent, int) and lane.extent else 4 * machine.lanes
    folds = FOLD * sum(lane in stage.inner for stage in stages)
    return (cost * -(-extent // machine.lanes) + folds + 4) / extent


def emit_kernel(
    module: Any, name: str, kernel: Kernel, machine: Machine, frame_type: type[Frame] = Frame
) -> Launching:
    kernel = expand_math(normalize(kernel))
    uses_f16 = any(node.dtype is DType.float16 for stage in kernel.stages for node in stage.nodes)
    if uses_f16 and machine.is_x86 and "+f16c" not in machine.features:
        raise DeviceError("this CPU has no F16C instructions, so it cannot compute with f16")
    frame, kind = frame_type(module, name, kernel, machine), kernel.stages[0].kind
    inner = {loop for stage in kernel.stages for loop in stage.inner}
    outer = [loop for loop in kernel.loops if loop not in inner]
    choices = outer if kind == "scatter" else kernel.loops
    lane = min(reversed(choices), key=lambda loop: _cost(kernel, loop, machine), default=None)
    if kernel.shared:
        schedule_pipeline(frame)
    elif kernel.panel:
        schedule_panels(frame)
    elif contraction.fits(kernel):
        contraction.schedule_contraction(frame)
    elif kind == "sort":
        schedule_sort(frame, outer)
    elif kind == "scan":
        schedule_scan(frame, outer, lane)
    elif lane is None:
        with frame.tasks([]):
            for step in steps_of(kernel.stages, []):
                with frame.loops(step.loops, {}):
                    frame.evaluate(frame.at(), step.stages, {})
    elif lane in inner:
        schedule_rows(frame, outer, lane)
    else:
        schedule_tiles(frame, outer, lane)
    return frame.finish()
