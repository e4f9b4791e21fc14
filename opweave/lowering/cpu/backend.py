"""The CPU back end's passes, and the same steps run a kernel at a time to make object files."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opweave.dialect import foreign, mlir
from opweave.dialect.mlir import ir
from opweave.lowering.cpu.allocator import emit_allocator
from opweave.lowering.cpu.call import emit_call
from opweave.lowering.cpu.collective import emit_collective
from opweave.lowering.cpu.frame import Launching
from opweave.lowering.cpu.guards import GuardedHost, emit_guards
from opweave.lowering.cpu.host import emit_host
from opweave.lowering.cpu.kernels import emit_kernel
from opweave.lowering.cpu.pool import emit_pool
from opweave.lowering.cpu.transpose import emit_transpose
from opweave.lowering.cpu.twins import emit_twin
from opweave.lowering.cpu.upcalls import emit_upcalls
from opweave.lowering.planner import read_module
from opweave.passes.kernel import Kernel
from opweave.passes.registry import module_like, register_pass
from opweave.runtime.abi import kernel_symbol
from opweave.runtime.checking import checks_memory
from opweave.runtime.machine import Machine
from opweave.runtime.plan import Plan, Program
from opweave.runtime.threads import thread_count

_TO_LLVM = (
    "builtin.module(convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,"
    "reconcile-unrealized-casts)"
)
_KERNELS_PER_IMAGE = 3  # Each image costs a few milliseconds, and each is compiled on one thread.


@register_pass("to-vector")
def to_vector(module: Any) -> Any:
    """Plan memory, and emit the kernels and the host program as scf and vector code for a CPU."""
    kernels, plans, others = read_module(module)
    result = module_like(module)
    for op in others:
        op.operation.clone(ip=ir.InsertionPoint(result.body))
    launchings = {
        name: emit_kernel(result, kernel_symbol(name), kernel, Machine.host())
        for name, kernel in kernels.items()
    }
    for plan in plans:
        emit_host(result, plan, launchings)
    return result


def to_llvm(module: Any) -> None:
    mlir.run_pipeline(module, _TO_LLVM)


@register_pass("to-llvm")
def _(module: Any) -> None:
    """Convert scf and vector code to the LLVM dialect."""
    foreign.require_low_level(module, "to-llvm")
    to_llvm(module)
    foreign.require_converted(module, "to-llvm", ["llvm", "builtin.module"])


def _llvm_ir(module: Any) -> str:
    mlir.run_pipeline(module, _TO_LLVM, verify=False)
    return mlir.to_llvm_ir(module)


@mlir.active()
def compile_module(module: Any, machine: Machine, timed: bool = False) -> Program:
    kernels, plans, _ = read_module(module)
    return compile_plans(kernels, plans, machine, timed)


def compile_plans(
    kernels: Mapping[str, Kernel], plans: Sequence[Plan], machine: Machine, timed: bool = False
) -> Program:
    """Machine code for kernels and plans. LLVM works on some while Python emits the rest."""
    launchings: dict[str, Launching] = {}
    images: list[Future[bytes]] = []
    with ThreadPoolExecutor(thread_count()) as compilers:
        names = list(kernels)
        for start in range(0, len(names), _KERNELS_PER_IMAGE):
            unit = ir.Module.create()
            for name in names[start : start + _KERNELS_PER_IMAGE]:
                launchings[name] = emit_kernel(unit, kernel_symbol(name), kernels[name], machine)
            images.append(compilers.submit(machine.compile, _llvm_ir(unit)))
        unit = ir.Module.create()
        twins: dict[str, Launching] = {}
        if is_guarded := checks_memory():
            emit_guards(unit)
            twins = {name: emit_twin(unit, name, kernels[name], machine) for name in names}
        for plan in plans:
            is_timed = timed and plan is plans[0]
            if is_guarded:
                GuardedHost(unit, plan, launchings, twins, kernels, is_timed).emit()
            else:
                emit_host(unit, plan, launchings, is_timed)
        host = machine.compile(_llvm_ir(unit), effort=0)
    return Program(tuple(plans), (host, *(image.result() for image in images)))


@mlir.active()
def compile_support(machine: Machine) -> bytes:
    """The code that all programs share: allocator, threads, transposition, call path and MPI."""
    module = ir.Module.create()
    for emit in (emit_allocator, emit_pool, emit_transpose):
        emit(module, machine)
    emit_call(module)
    emit_upcalls(module)
    emit_collective(module)
    return machine.compile(_llvm_ir(module), effort=1)  # type: ignore[no-any-return]
