"""The back end for GPUs: each family of schedules, with the function that emits it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Memory, Rewriter, Scalar
from opweave.kernel.stages import Kernel
from opweave.lowering.backend import Backend
from opweave.lowering.cpu.host.backend import HostBackend
from opweave.lowering.gpu.codegen.attention import emit_attention
from opweave.lowering.gpu.codegen.contraction import emit_matrix_tiles
from opweave.lowering.gpu.codegen.elementwise import emit_elementwise, emit_transposed
from opweave.lowering.gpu.codegen.frame import Phases
from opweave.lowering.gpu.codegen.rows import emit_rows
from opweave.lowering.gpu.codegen.scan import emit_scan
from opweave.lowering.gpu.codegen.scatter import emit_updates
from opweave.lowering.gpu.codegen.selection import emit_selection
from opweave.lowering.gpu.codegen.sort import emit_sort
from opweave.lowering.gpu.placement import Placement
from opweave.lowering.gpu.schedules.attention import AttentionTiles
from opweave.lowering.gpu.schedules.elementwise import Elementwise, Transposed
from opweave.lowering.gpu.schedules.families import candidates
from opweave.lowering.gpu.schedules.ordered import MergeSort, Scan, Selection, Updates
from opweave.lowering.gpu.schedules.products import MatrixTiles
from opweave.lowering.gpu.schedules.rows import Rows
from opweave.lowering.gpu.targets.apis import CODES
from opweave.lowering.schedules import BySize, Schedule
from opweave.runtime.gpu.target import Target
from opweave.runtime.plan import GpuKernel, Plan, Program


def _emit_by_size(phases: Phases, kernel: Kernel, choice: BySize) -> None:
    for is_over in phases.either(choice.size, choice.limit):
        schedule = choice.long if is_over else choice.short
        _EMITTERS[type(schedule)](phases, kernel, schedule)


_EMITTERS: dict[type[Schedule], Callable[[Phases, Kernel, Any], None]] = {
    AttentionTiles: emit_attention,
    BySize: _emit_by_size,
    Elementwise: emit_elementwise,
    MatrixTiles: emit_matrix_tiles,
    MergeSort: emit_sort,
    Rows: emit_rows,
    Scan: emit_scan,
    Selection: emit_selection,
    Transposed: emit_transposed,
    Updates: emit_updates,
}


def _without_temporaries(kernel: Kernel) -> Kernel:
    """Leaves reductions, stores and checks. A reduction's result is loaded with no index."""
    values: dict[Memory, Scalar] = {}
    inline = Rewriter(
        change=lambda x: values.get(x.detail, x) if x.op == "load" else scalar.without_bytewise(x)
    )
    stages, first_checks = [], list[tuple[Scalar, int]]()
    for stage in kernel.stages:
        stage = stage.rewritten(inline)
        if stage.kind == "reduce":
            values[stage.target] = Scalar.make("load", stage.target.dtype, detail=stage.target)
        elif stage.target not in kernel.outputs:
            values[stage.target] = stage.value
            if not any(holds.loops for holds, _ in stage.checks):
                first_checks += stage.checks
                continue
            stage = replace(stage, target=replace(stage.target), value=scalar.FALSE)
        stages.append(stage)
    stages[0] = replace(stages[0], checks=(*first_checks, *stages[0].checks))
    return replace(kernel, stages=stages)


class GpuBackend(Backend[Target, GpuKernel]):
    """`host` compiles the kernels whose values are in the CPU's memory."""

    def __init__(self, target: Target, host: HostBackend, follows_checks: bool = False) -> None:
        super().__init__(target)
        self.host, self.follows_checks = host, follows_checks  # Whether a kernel may have failed.
        self.key = f"{target}{follows_checks}"

    def prepare(self, kernel: Kernel) -> Kernel:
        return _without_temporaries(super().prepare(kernel))

    def candidates(self, kernel: Kernel) -> Iterable[Schedule]:
        return candidates(kernel, self.machine)

    def emit(self, module: Any, symbol: str, kernel: Kernel, schedule: Schedule) -> GpuKernel:
        """Each phase is a `gpu.module`."""
        phases = Phases(module, symbol, kernel, self.machine, self.follows_checks)
        _EMITTERS[type(schedule)](phases, kernel, schedule)
        return phases.described()

    def translate(self, module: Any, code: GpuKernel) -> Callable[[], GpuKernel]:
        images = CODES[self.machine.api].images(module, self.machine)
        pairs = zip(code.phases, images, strict=True)
        return lambda: replace(code, phases=tuple(replace(x, image=image) for x, image in pairs))

    def assemble(self, kernels: Mapping[str, Kernel], plans: Sequence[Plan]) -> Program:
        placed = Placement(kernels, plans)
        has_checks = any(launch.failures for plan in placed.plans for launch in plan.launches())
        compiled = GpuBackend(self.machine, self.host, has_checks).compile_kernels(
            placed.gpu_kernels
        )
        codes = tuple(replace(found.code, name=name) for name, found in compiled.items())
        schedules = tuple((name, found.schedule) for name, found in compiled.items())
        if not placed.host_plans:
            return Program(placed.plans, (), codes, schedules)
        host = self.host.assemble(placed.host_kernels, placed.host_plans)
        return Program(placed.plans, host.images, codes, schedules + host.schedules)
