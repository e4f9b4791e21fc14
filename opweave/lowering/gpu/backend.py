"""The GPU back end's passes, and the same steps run a kernel at a time to make a program."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from opweave.dialect import foreign, mlir
from opweave.dialect.mlir import ir
from opweave.errors import ArgumentError
from opweave.lowering.cpu.backend import compile_plans
from opweave.lowering.gpu import cuda, spirv
from opweave.lowering.gpu.kernels import emit_kernel
from opweave.lowering.gpu.placement import Placement
from opweave.lowering.planner import read_module
from opweave.passes.registry import module_like, register_pass
from opweave.runtime.gpu.target import TYPICAL, Target
from opweave.runtime.machine import Machine
from opweave.runtime.plan import GpuKernel, Program
from opweave.runtime.threads import thread_count


@register_pass("to-gpu")
def to_gpu(module: Any, target: str = "vulkan") -> Any:
    """Schedule each kernel as functions of the gpu dialect, for the device named by --target."""
    if target not in TYPICAL:
        raise ArgumentError(f"{target!r} is not a GPU target", f"Use one of {', '.join(TYPICAL)}.")
    kernels, _, others = read_module(module)  # The runtime walks the plans, so they need no code.
    result = module_like(module)
    for op in others:
        op.operation.clone(ip=ir.InsertionPoint(result.body))
    for name, kernel in kernels.items():
        emit_kernel(result, name, kernel, TYPICAL[target], follows_checks=False)
    return result


@register_pass("to-spirv")
def to_spirv(module: Any) -> None:
    """Convert the gpu dialect to SPIR-V."""
    foreign.require_low_level(module, "to-spirv")
    spirv.to_spirv(module)
    foreign.require_converted(module, "to-spirv", ["spirv", "gpu.module"])


@register_pass("to-nvvm")
def to_nvvm(module: Any) -> None:
    """Convert the gpu dialect to NVVM and the LLVM dialect."""
    foreign.require_low_level(module, "to-nvvm")
    cuda.to_nvvm(module)
    foreign.require_converted(module, "to-nvvm", ["llvm", "nvvm", "gpu.module"])


def images_of(module: Any, target: Target, compilers: Executor) -> list[Future[bytes]]:
    """The SPIR-V or PTX of each `gpu.module`."""
    if target.api == "vulkan":
        spirv.to_spirv(module)
        return [compilers.submit(bytes, binary) for binary in spirv.to_binaries(module)]
    cuda.to_nvvm(module)
    return [
        compilers.submit(cuda.to_ptx, mlir.to_llvm_ir(x), target) for x in module.body.operations
    ]


@mlir.active()
def compile_module(module: Any, target: Target) -> Program:
    kernels, plans, _ = read_module(module)
    placed = Placement(kernels, plans)
    has_checks = any(launch.failures for plan in placed.plans for launch in plan.launches())
    made: list[tuple[GpuKernel, list[Future[bytes]]]] = []
    with ThreadPoolExecutor(thread_count()) as compilers:
        for name, kernel in placed.gpu_kernels.items():
            unit = ir.Module.create()
            described = emit_kernel(unit, name, kernel, target, has_checks)
            made.append((described, images_of(unit, target, compilers)))
    compiled = tuple(
        replace(
            kernel,
            phases=tuple(
                replace(phase, image=image.result())
                for phase, image in zip(kernel.phases, images, strict=True)
            ),
        )
        for kernel, images in made
    )
    if not placed.host_plans:
        return Program(placed.plans, (), compiled)
    host = compile_plans(placed.host_kernels, placed.host_plans, Machine.host())
    return Program(placed.plans, host.images, compiled)
