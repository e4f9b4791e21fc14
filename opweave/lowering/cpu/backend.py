"""The back end for CPUs: each family of schedules, with the function that emits it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opweave.dtypes import DType
from opweave.errors import DeviceError
from opweave.kernel.stages import Kernel
from opweave.lowering.cpu.codegen.attention import emit_attention
from opweave.lowering.cpu.codegen.attention_rows import emit_attention_rows
from opweave.lowering.cpu.codegen.contraction import emit_register_tiles
from opweave.lowering.cpu.codegen.fourier import emit_fourier
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.matrix_tiles import emit_matrix_tiles
from opweave.lowering.cpu.codegen.panels import emit_panels
from opweave.lowering.cpu.codegen.pieces import emit_pieces
from opweave.lowering.cpu.codegen.rows import emit_rows
from opweave.lowering.cpu.codegen.scan import emit_scan
from opweave.lowering.cpu.codegen.sort import emit_sort
from opweave.lowering.cpu.codegen.stencils import emit_stencils
from opweave.lowering.cpu.codegen.tile import emit_scalars, emit_tiles
from opweave.lowering.cpu.codegen.updates import emit_updates
from opweave.lowering.cpu.host.backend import HostBackend
from opweave.lowering.cpu.schedules.attention import AttentionRows, AttentionTiles
from opweave.lowering.cpu.schedules.families import candidates, ranked
from opweave.lowering.cpu.schedules.fourier import Butterflies
from opweave.lowering.cpu.schedules.matrix_tiles import MatrixTiles
from opweave.lowering.cpu.schedules.products import QuantizedPanels, RegisterTiles
from opweave.lowering.cpu.schedules.scans import Scan, Sort
from opweave.lowering.cpu.schedules.stencils import Stencils
from opweave.lowering.cpu.schedules.sweeps import Pieces, Rows, Scalars, Tiles, Updates
from opweave.lowering.schedules import BySize, Schedule
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.plan import CpuKernel


def _emit_by_size(frame: Frame, choice: BySize) -> None:
    for branch, is_over in frame.either(choice.size, choice.limit):
        schedule = choice.long if is_over else choice.short
        _EMITTERS[type(schedule)](branch, schedule)


_EMITTERS: dict[type[Schedule], Callable[[Frame, Any], None]] = {
    AttentionRows: emit_attention_rows,
    AttentionTiles: emit_attention,
    Butterflies: emit_fourier,
    BySize: _emit_by_size,
    MatrixTiles: emit_matrix_tiles,
    Pieces: emit_pieces,
    QuantizedPanels: emit_panels,
    RegisterTiles: emit_register_tiles,
    Rows: emit_rows,
    Scalars: emit_scalars,
    Scan: emit_scan,
    Sort: emit_sort,
    Stencils: emit_stencils,
    Tiles: emit_tiles,
    Updates: emit_updates,
}


class CpuBackend(HostBackend):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.key = f"{type(self).__name__}{machine}"

    def candidates(self, kernel: Kernel) -> Iterable[Schedule]:
        return candidates(kernel, self.machine)

    def ranked(self, kernel: Kernel, candidates: Sequence[Any]) -> list[Schedule]:
        return ranked(kernel, self.machine, candidates)

    def emit(self, module: Any, symbol: str, kernel: Kernel, schedule: Schedule) -> CpuKernel:
        uses_f16 = any(node.dtype is DType.float16 for s in kernel.stages for node in s.nodes)
        if uses_f16 and self.machine.is_x86 and not self.machine.has("f16c"):
            raise DeviceError("this CPU has no F16C instructions, so it cannot compute with f16")
        return self.fill(Frame(module, symbol, kernel, self.machine), schedule)

    @staticmethod
    def fill(frame: Frame, schedule: Schedule) -> CpuKernel:
        _EMITTERS[type(schedule)](frame, schedule)
        return frame.finish()
