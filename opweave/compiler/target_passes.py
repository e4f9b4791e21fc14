"""The back ends' steps as passes, which show the code that a compile would make."""

from typing import Any

from opweave.compiler.pipeline import run_pass, to_linalg
from opweave.dialect import mlir
from opweave.dialect.text import levels
from opweave.errors import ArgumentError
from opweave.lowering.cpu.backend import CpuBackend
from opweave.lowering.cpu.codegen.code import TO_LLVM
from opweave.lowering.gpu.backend import GpuBackend
from opweave.lowering.gpu.targets import cuda, opencl_c, spirv
from opweave.lowering.linalg.modules import rewritten
from opweave.lowering.plan.planner import plan_module
from opweave.passes.module import Module
from opweave.passes.registry import PASSES, module_pass, register_pass
from opweave.runtime.abi import kernel_symbol
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.gpu.target import TYPICAL


def _with_kernels(module: Module, backend: Any) -> tuple[Any, dict[str, Any]]:
    result = rewritten(module, lambda *_: None)
    kernels = module.kernels.items()
    return result, {
        name: backend.emit_kernel(result, kernel_symbol(name), x)[0] for name, x in kernels
    }


@module_pass("to-vector", imports=True)
@mlir.active()
def _(module: Module) -> Any:
    """Plan memory, and emit the kernels and the host program as scf and vector code for a CPU."""
    module, backend = to_linalg(module), CpuBackend(Machine.host())
    result, codes = _with_kernels(module, backend)
    backend.emit_plans(result, plan_module(module), codes, module.kernels)
    return result


@module_pass("to-gpu", imports=True)
@mlir.active()
def _(module: Module, target: str = "vulkan") -> Any:
    """Schedule each kernel as functions of the gpu dialect, for the device named by --target."""
    if target not in TYPICAL:
        raise ArgumentError(f"{target!r} is not a GPU target", f"Use one of {', '.join(TYPICAL)}.")
    plan_module(module := to_linalg(module))  # The runtime walks the plans, so they need no code.
    return _with_kernels(module, GpuBackend(TYPICAL[target], CpuBackend(Machine.host())))[0]


@register_pass("to-llvm")
def _(module: Any) -> None:
    """Convert scf and vector code to the LLVM dialect."""
    levels.require_low_level(module, "to-llvm")
    mlir.run_pipeline(module, TO_LLVM)
    levels.require_converted(module, "to-llvm", ["llvm", "builtin.module"])


@register_pass("to-spirv")
def _(module: Any) -> None:
    """Convert the gpu dialect to SPIR-V."""
    levels.require_low_level(module, "to-spirv")
    spirv.to_spirv(module)
    levels.require_converted(module, "to-spirv", ["spirv", "gpu.module"])


@register_pass("to-nvvm")
def _(module: Any) -> None:
    """Convert the gpu dialect to NVVM and the LLVM dialect."""
    levels.require_low_level(module, "to-nvvm")
    cuda.to_nvvm(module)
    levels.require_converted(module, "to-nvvm", ["llvm", "nvvm", "gpu.module"])


@register_pass("to-opencl")
def _(module: Any) -> None:
    """Convert the gpu dialect to lines of OpenCL C."""
    levels.require_low_level(module, "to-opencl")
    opencl_c.to_opencl(module)
    levels.require_converted(module, "to-opencl", ["emitc", "gpu.module"])


@module_pass("lower", imports=True)
def lower(module: Module, target: str = "cpu") -> Any:
    """Run --to-linalg, then --to-vector --to-llvm, or --to-gpu and the target's own pass."""
    if target == "cpu":
        return run_pass(PASSES["to-llvm"], run_pass(PASSES["to-vector"], module))
    scheduled = run_pass(PASSES["to-gpu"], module, target=target)
    last = {"cuda": "to-nvvm", "vulkan": "to-spirv", "opencl": "to-opencl"}[TYPICAL[target].api]
    return run_pass(PASSES[last], scheduled)
