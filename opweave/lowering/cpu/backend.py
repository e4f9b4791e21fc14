"""The back end for CPUs: each family of schedules, with the function that emits it."""

from collections.abc import Callable, Iterable
from typing import Any

from opweave.dtypes import DType
from opweave.errors import DeviceError
from opweave.kernel.stages import Kernel
from opweave.lowering.cpu.codegen.attention import emit_attention
from opweave.lowering.cpu.codegen.contraction import emit_register_tiles
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.panels import emit_panels
from opweave.lowering.cpu.codegen.rows import emit_rows
from opweave.lowering.cpu.codegen.scan import emit_scan
from opweave.lowering.cpu.codegen.sort import emit_sort
from opweave.lowering.cpu.codegen.tile import emit_scalars, emit_tiles
from opweave.lowering.cpu.host.backend import HostBackend
from opweave.lowering.cpu.schedules.families import candidates
from opweave.lowering.cpu.schedules.products import AttentionTiles, QuantizedPanels, RegisterTiles
from opweave.lowering.cpu.schedules.scans import MergeSort, Scan
from opweave.lowering.cpu.schedules.sweeps import Rows, Scalars, Tiles
from opweave.lowering.schedules import Schedule
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.plan import CpuKernel

_EMITTERS: dict[type[Schedule], Callable[[Frame, Any], None]] = {
    AttentionTiles: emit_attention,
    MergeSort: emit_sort,
    QuantizedPanels: emit_panels,
    RegisterTiles: emit_register_tiles,
    Rows: emit_rows,
    Scalars: emit_scalars,
    Scan: emit_scan,
    Tiles: emit_tiles,
}


class CpuBackend(HostBackend):
    def __init__(self, machine: Machine, timed: bool = False) -> None:
        super().__init__(machine, timed)
        self.key = f"{type(self).__name__}{machine}"

    def candidates(self, kernel: Kernel) -> Iterable[Schedule]:
        return candidates(kernel, self.machine)

    def emit(self, module: Any, symbol: str, kernel: Kernel, schedule: Schedule) -> CpuKernel:
        uses_f16 = any(node.dtype is DType.float16 for s in kernel.stages for node in s.nodes)
        if uses_f16 and self.machine.is_x86 and not self.machine.has("f16c"):
            raise DeviceError("this CPU has no F16C instructions, so it cannot compute with f16")
        return self.fill(Frame(module, symbol, kernel, self.machine), schedule)

    @staticmethod
    def fill(frame: Frame, schedule: Schedule) -> CpuKernel:
        _EMITTERS[type(schedule)](frame, schedule)
        return frame.finish()
