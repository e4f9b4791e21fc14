"""The part of a back end that any kernels for a CPU need: LLVM, and the compiled plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opweave.dialect.mlir import ir
from opweave.kernel.sharing import share_kernels
from opweave.kernel.stages import Kernel
from opweave.lowering.backend import Backend, with_sizes
from opweave.lowering.cpu.codegen.code import llvm_ir
from opweave.lowering.cpu.host.entry import emit_host
from opweave.lowering.schedules import forced
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.plan import CpuKernel, Plan, Program


class HostBackend(Backend[Machine, CpuKernel]):
    """A subclass gives `candidates` and `emit`. If `timed`, the main plan reports each launch."""

    def __init__(self, machine: Machine, timed: bool = False) -> None:
        super().__init__(machine)
        self.timed = timed

    def translate(self, module: Any, code: CpuKernel) -> Callable[[], CpuKernel]:
        text = llvm_ir(module)
        return lambda: replace(code, image=self.machine.compile(text))

    def emit_plans(
        self,
        module: Any,
        plans: Sequence[Plan],
        codes: Mapping[str, CpuKernel],
        kernels: Mapping[str, Kernel],
    ) -> None:
        for plan in plans:
            emit_host(module, plan, codes, self.timed and plan is plans[0])

    def assemble(self, kernels: Mapping[str, Kernel], plans: Sequence[Plan]) -> Program:
        shared, unit = {} if forced.get() else share_kernels(kernels), ir.Module.create()
        compiled = self.compile_kernels({**kernels, **{k: x.kernel for k, x in shared.items()}})
        compiled |= {k: with_sizes(compiled[k], [*x.values.values()]) for k, x in shared.items()}
        codes = {name: found.code for name, found in compiled.items()}
        self.emit_plans(unit, plans, codes, kernels)
        images = {code.symbol: code.image for code in codes.values()}
        host = self.machine.compile(llvm_ir(unit), effort=0)
        schedules = tuple((name, found.schedule) for name, found in compiled.items())
        return Program(tuple(plans), (host, *images.values()), schedules=schedules)
