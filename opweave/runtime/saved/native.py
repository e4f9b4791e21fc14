"""Machine code with the weights as it reads them, and whether this machine can run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opweave.runtime.cpu import targets
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.gpu.target import Target
from opweave.runtime.memory.weights import Data
from opweave.runtime.plan import Program


@dataclass(frozen=True)
class Native:
    program: Program
    forms: Sequence[Data | Resident]  # One for each weight of the main plan.
    machine: Machine
    support: bytes  # The CPU's shared code. A program that runs only on a GPU has none.
    target: Target | None = None
    gpu_model: str = ""

    def misfit(self, gpu: Gpu | None) -> str:
        """Why it cannot run on this CPU and `gpu`, or nothing if it can."""
        on_cpu = targets.misfit(self.machine) if self.support else ""
        if on_cpu or gpu is None or self.target is None:
            return on_cpu
        # Only a compiled probe can tell whether a Vulkan device fuses multiply-adds.
        fuses_fma = gpu.target.api != "vulkan" or gpu.model == self.gpu_model
        if _offers(replace(gpu.target, fuses_fma=fuses_fma), self.target):
            return ""
        return (
            f"its code is for {self.gpu_model} ({self.target.summary()}), "
            f"not for {gpu.model} ({gpu.target.summary()})"
        )


def _offers(found: Target, needed: Target) -> bool:
    """Whether a GPU has all that code relies on. A field that is not named here must be equal."""
    enough = replace(
        found,
        most_threads=min(found.most_threads, needed.most_threads),
        most_groups=min(found.most_groups, needed.most_groups),
        shared_bytes=min(found.shared_bytes, needed.shared_bytes),
        units=needed.units,  # These two affect only speed.
        is_software=needed.is_software,
        features=tuple(name for name in needed.features if name in found.features),
        # PTX runs on later architectures, except that from sm_90 it may use one's own instructions.
        architecture=min(found.architecture, needed.architecture)
        if needed.architecture < 90
        else found.architecture,
        matrix=needed.matrix and found.matrix,
        fuses_fma=found.fuses_fma and needed.fuses_fma,
        cuts_loops=found.cuts_loops or needed.cuts_loops,
    )
    return enough == needed
