"""Chooses a schedule for each kernel."""

from dataclasses import replace
from typing import Any

from opweave.dialect import scalar
from opweave.dialect.scalar import Memory, Rewriter, Scalar
from opweave.lowering.expand import expand_math
from opweave.lowering.gpu.attention import schedule_attention
from opweave.lowering.gpu.contraction import Product, schedule_contraction
from opweave.lowering.gpu.elementwise import schedule_elementwise
from opweave.lowering.gpu.frame import Phases
from opweave.lowering.gpu.rows import schedule_rows
from opweave.lowering.gpu.scan import schedule_scan
from opweave.lowering.gpu.scatter import schedule_scatter
from opweave.lowering.gpu.sort import schedule_sort
from opweave.lowering.loops import normalize
from opweave.passes.kernel import Kernel
from opweave.runtime.gpu.target import Target
from opweave.runtime.plan import GpuKernel


def _plain(node: Scalar) -> Scalar:
    """A dot product of bytes, which only IR that was fused for a CPU has, as arithmetic."""
    if not node.op.startswith("ow.kernel_dot"):
        return node
    total, unsigned, signed = node.args
    return sum(((unsigned >> i & 255) * (signed << 24 - i >> 24) for i in (0, 8, 16, 24)), total)


def _without_temporaries(kernel: Kernel) -> Kernel:
    """Leaves reductions, stores and checks. A reduction's result is loaded with no index."""
    values: dict[Memory, Scalar] = {}
    inline = Rewriter(change=lambda x: values.get(x.detail, x) if x.op == "load" else _plain(x))
    stages = []
    for stage in kernel.stages:
        stage = stage.rewritten(inline)
        if stage.kind == "reduce":
            values[stage.target] = Scalar.make("load", stage.target.dtype, detail=stage.target)
        elif stage.target not in kernel.outputs:
            values[stage.target] = stage.value
            if not any(holds.loops for holds, _ in stage.checks):
                continue
            stage = replace(stage, target=replace(stage.target), value=scalar.FALSE)
        stages.append(stage)
    return replace(kernel, stages=stages)


def emit_kernel(
    module: Any, name: str, kernel: Kernel, target: Target, follows_checks: bool
) -> GpuKernel:
    """Adds a `gpu.module` to `module` for each of the kernel's phases."""
    kernel = expand_math(normalize(kernel))
    phases = Phases(module, name, kernel, target, follows_checks)
    kernel = _without_temporaries(kernel)
    first = kernel.stages[0]
    if kernel.shared:
        schedule_attention(phases, kernel)
    elif first.kind == "scan":
        schedule_scan(phases, first)
    elif first.kind == "sort":
        schedule_sort(phases, first)
    elif first.kind == "scatter" and (first.inner or first.combine):
        schedule_scatter(phases, first)
    elif product := Product.of(kernel):
        schedule_contraction(phases, kernel, product)
    elif any(stage.inner for stage in kernel.stages):
        schedule_rows(phases, kernel)
    else:
        schedule_elementwise(phases, kernel.stages, kernel.loops)
    return phases.described()
