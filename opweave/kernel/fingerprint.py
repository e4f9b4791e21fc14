"""A kernel's identity: all that its code depends on, and no name or source line."""

from typing import Any

from opweave import dims
from opweave.dialect.core.scalar import Computed, Loop, Memory, Scalar
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.kernel.stages import Kernel, Stage


class _Speller:
    """Dims, memories and nodes are numbered in the order in which they are met."""

    def __init__(self, kernel: Kernel) -> None:
        self.numbers: dict[Any, int] = {}
        self.parts: list[Any] = []
        self.sizes = kernel.sizes

    def size(self, size: Size | None) -> Any:
        if size is None or isinstance(size, int):
            return size
        return [(scale, *map(self.atom, atoms)) for atoms, scale in dims.ordered_terms(size)]

    def atom(self, atom: Atom) -> Any:
        if isinstance(atom, Loop):
            return "loop", atom.number, self.size(atom.extent)
        if isinstance(atom, Quotient):
            return "quotient", self.size(atom.dividend), self.size(atom.divisor)
        if isinstance(atom, Clamp):
            return "clamp", self.size(atom.value)
        if isinstance(atom, Computed):
            return "computed", self.numbers[atom.scalar]
        return self.sizes.index(atom.text)

    def define(self, thing: Memory | Scalar, *spelling: Any) -> None:
        self.numbers[thing] = len(self.parts)
        self.parts.append((thing.dtype.value, *spelling))

    def memory(self, memory: Memory) -> int:
        if memory not in self.numbers:
            self.define(memory, *map(self.size, memory.shape))
        return self.numbers[memory]

    def stage(self, stage: Stage) -> Any:
        for node in (node for node in stage.nodes if node not in self.numbers):
            detail = self.memory(node.detail) if node.op == "load" else node.detail
            args = [self.numbers[arg] for arg in node.args]
            self.define(node, node.op, detail, args, *map(self.size, node.indices))
        return (
            (stage.kind, stage.combine, stage.exclusive, stage.reverse),
            (self.memory(stage.target), self.size(stage.offset), self.numbers[stage.value]),
            ([*map(self.atom, stage.loops)], [*map(self.atom, stage.inner)]),
            [(self.numbers[holds], number) for holds, number in stage.checks],
        )


def fingerprint(kernel: Kernel) -> str:
    """Two kernels with the same one take the same arguments and compute the same."""
    spell, band = _Speller(kernel), kernel.band
    memories = [*map(spell.memory, kernel.inputs)], [*map(spell.memory, kernel.outputs)]
    stages = [*map(spell.stage, kernel.stages)]
    tiling = [*map(spell.atom, kernel.shared)], kernel.panel, kernel.fourier
    limits = band and (spell.atom(band.loop), spell.size(band.low), spell.size(band.high))
    return repr((memories, len(kernel.sizes), stages, tiling, limits, spell.parts))
