"""What a back end must do, and what all of them share: choosing schedules, and caching kernels."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import xxhash

from opweave import dims
from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.kernel.checking import check_kernel
from opweave.kernel.fingerprint import fingerprint
from opweave.kernel.loops import normalize
from opweave.kernel.stages import Kernel
from opweave.lowering.math.expansion import expand_math
from opweave.lowering.plan.planner import plan_module
from opweave.lowering.schedules import Schedule, forced, keeps_forced
from opweave.passes.module import Module, checks_ir
from opweave.runtime import cache, serialization
from opweave.runtime.cpu.threads import thread_count
from opweave.runtime.plan import CpuKernel, GpuKernel, Plan, Program, mapped

Hardware = TypeVar("Hardware")
Code = TypeVar("Code", CpuKernel, GpuKernel)


class Compiled(NamedTuple):
    code: Any  # The back end's record of a kernel, with its machine code.
    schedule: str


class Backend(abc.ABC, Generic[Hardware, Code]):
    """Makes a program for `machine` from kernels and plans. It never sees an op."""

    key: str | None = None  # All that its code depends on. Without one, nothing is cached.

    def __init__(self, machine: Hardware) -> None:
        self.machine = machine

    @abc.abstractmethod
    def candidates(self, kernel: Kernel) -> Iterable[Schedule]:
        """The ways in which it can run a kernel. Of two that cost the same, the first is taken."""

    @abc.abstractmethod
    def emit(self, module: Any, symbol: str, kernel: Kernel, schedule: Any) -> Code:
        """Adds a kernel to an MLIR module, and says how to launch it."""

    @abc.abstractmethod
    def translate(self, module: Any, code: Code) -> Callable[[], Code]:
        """Starts to make machine code. What it gives finishes that, on another thread."""

    @abc.abstractmethod
    def assemble(self, kernels: Mapping[str, Kernel], plans: Sequence[Plan]) -> Program:
        """The whole program, for which it calls `compile_kernels`."""

    def prepare(self, kernel: Kernel) -> Kernel:
        """The kernel as schedules take it: with flat indices, and nothing but arithmetic."""
        prepared = expand_math(normalize(kernel))
        if checks_ir():
            check_kernel(prepared)
        return prepared

    def ranked(self, kernel: Kernel, candidates: Sequence[Any]) -> list[Schedule]:
        return sorted(candidates, key=lambda schedule: schedule.cycles(kernel, self.machine))

    def choose(self, kernel: Kernel) -> Schedule:
        ranked = self.ranked(kernel, [*dict.fromkeys(self.candidates(kernel))])
        return chooser(kernel, ranked) if (chooser := forced.get()) else ranked[0]

    def emit_kernel(self, module: Any, symbol: str, kernel: Kernel) -> tuple[Code, Schedule]:
        schedule = self.choose(kernel := self.prepare(kernel))
        return self.emit(module, symbol, kernel, schedule), schedule

    @mlir.active()
    def compile(self, module: Module) -> Program:
        """For a module of launches."""
        return self.assemble(module.kernels, plan_module(module))

    def compile_kernels(self, kernels: Mapping[str, Kernel]) -> dict[str, Compiled]:
        """Each kernel's code, from the cache if it is there. LLVM works while Python emits."""
        spellings = {kernel: fingerprint(kernel) for kernel in set(kernels.values())}
        keys = {name: f"{self.key}{spellings[kernel]}" for name, kernel in kernels.items()}
        is_cached = self.key is not None and forced.get() is None
        is_kept = is_cached or (self.key is not None and keeps_forced.get())

        def finish(key: str, rest: Callable[[], Code], schedule: Schedule) -> Compiled:
            compiled = Compiled(rest(), str(schedule))
            if is_kept:
                cache.keep(key, serialization.dumps(compiled))
            return compiled

        found: dict[str, Compiled] = {}
        pending: dict[str, Future[Compiled]] = {}
        with ThreadPoolExecutor(thread_count()) as compilers:
            for key, name in {key: name for name, key in keys.items()}.items():
                if is_cached and (data := cache.find(key)):
                    found[key] = Compiled(*serialization.loads(data))
                    continue
                unit, symbol = (
                    ir.Module.create(),
                    f"kernel_{xxhash.xxh3_128_hexdigest(key.encode())}",
                )
                code, schedule = self.emit_kernel(unit, symbol, replace(kernels[name], name=name))
                pending[key] = compilers.submit(finish, key, self.translate(unit, code), schedule)
        found |= {key: future.result() for key, future in pending.items()}
        return {name: with_sizes(found[key], kernels[name].sizes) for name, key in keys.items()}


def with_sizes(compiled: Compiled, names: Sequence[str | int]) -> Compiled:
    """Equal kernels may call their dims by other names, or be given numbers for them."""
    if compiled.code.sizes == tuple(names):
        return compiled
    renaming = dict(zip(compiled.code.sizes, map(dims.as_size, names), strict=True))
    code = mapped(compiled.code, lambda x: dims.bind(x, renaming) if isinstance(x, dims.Dim) else x)
    return Compiled(replace(code, sizes=tuple(names)), compiled.schedule)
