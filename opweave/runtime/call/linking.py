"""Loads a compiled program and its weights, on the CPU or on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.runtime import abi, mpi
from opweave.runtime.call.cpu_entry import Entry
from opweave.runtime.call.gpu_entry import GpuEntry
from opweave.runtime.call.gpu_walker import Route
from opweave.runtime.cpu.machine import Library
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.segments import Loaded
from opweave.runtime.memory import weights
from opweave.runtime.plan import Plan, Program
from opweave.runtime.profile import Event


class Linked:
    """A program whose code is ready to run. `support` gives the CPU's shared code."""

    def __init__(self, program: Program, support: Callable[[], Library], gpu: Gpu | None) -> None:
        self.program, self.gpu, self._kernels = program, gpu, {}
        mpi.connect(program.plans[0], support)
        names = [plan.name for plan in program.plans]
        if gpu is not None:
            with gpu:
                self._kernels = {
                    kernel.name: Loaded(kernel, [*map(gpu.load, kernel.phases)])
                    for kernel in program.gpu_kernels
                }
            launched = {launch.kernel for plan in program.plans for launch in plan.launches()}
            names = sorted(launched - self._kernels.keys())
        self._support = support() if names else None
        symbols = [*map(abi.entry_symbol, names)]
        self._library = Library(program.images, symbols, self._support) if names else None

    def entry(
        self,
        plan: Plan,
        forms: Sequence[Any] = (),
        scalars: Sequence[type | None] = (),
        bare: bool = True,
        events: list[Event] | None = None,
    ) -> Entry | GpuEntry:
        if self.gpu is not None:
            route = Route(plan, self.gpu, self._kernels, self._library, events)
            return GpuEntry(route, forms, scalars, bare)
        assert self._library is not None and self._support is not None
        return Entry(plan, self._library, self._support, forms, scalars, bare, events)

    def forms(self, sources: Mapping[str, weights.Weight]) -> list[Any]:
        """The main plan's weights: each prepared as it asks, and in its device's memory."""
        main, *others = self.program.plans
        preparers = {plan.name: self.entry(plan).call for plan in others}
        return [
            weights.prepared(
                w.prepared_by, [sources[n] for n in w.names], preparers[w.prepared_by], self.gpu
            )
            if w.prepared_by
            else sources[w.names[0]].plain(self.gpu if on_gpu else None)
            for w, on_gpu in zip(main.weights, main.on_gpu("weight"), strict=True)
        ]
