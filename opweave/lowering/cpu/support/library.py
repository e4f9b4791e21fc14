"""Compiles the code that all programs share."""

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.cpu.codegen.code import llvm_ir
from opweave.lowering.cpu.codegen.transpose import emit_transpose
from opweave.lowering.cpu.support.allocator import emit_allocator
from opweave.lowering.cpu.support.call import emit_call
from opweave.lowering.cpu.support.callbacks import emit_callbacks
from opweave.lowering.cpu.support.collective import emit_collective
from opweave.lowering.cpu.support.pool import emit_pool
from opweave.runtime.cpu.machine import Machine


@mlir.active()
def compile_support(machine: Machine) -> bytes:
    """The allocator, the threads, transposition, the call path and MPI."""
    module = ir.Module.create()
    for emit in (emit_allocator, emit_pool, emit_transpose):
        emit(module, machine)
    emit_call(module)
    emit_callbacks(module)
    emit_collective(module)
    image: bytes = machine.compile(llvm_ir(module), effort=1)
    return image
