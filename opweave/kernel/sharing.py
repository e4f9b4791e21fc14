"""Finds kernels that differ only in numbers, so that one with dims in their place serves them all.

An optimiser has such a kernel for each size of parameter, and an unrolled loop for each offset.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from opweave import dims
from opweave.dialect.core.scalar import Loop, Memory, Rewriter, Scalar
from opweave.dims import Size
from opweave.kernel.fingerprint import fingerprint
from opweave.kernel.loops import normalize, replace_loops
from opweave.kernel.stages import Kernel

FEWEST = 6  # Fewer are each compiled for their own numbers.


class Shared(NamedTuple):
    kernel: Kernel
    values: dict[str, int]  # Of its dims.


class _Generalizer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.names = kernel, dict[Any, str]()
        self.tensors = {*kernel.inputs, *kernel.outputs}
        # The schedule for more than one plain loop depends on the extents.
        self.is_flat = len(kernel.loops) == 1 and not any(s.inner for s in kernel.stages)
        every = [*kernel.inputs, *(stage.target for stage in kernel.stages)]
        self.memories = {x: self._memory(x) for x in every}

    def _dim(self, role: str, value: Size) -> Size:
        return dims.symbol(self.names.setdefault((role, value), f"_shared{len(self.names):04}"))

    def _memory(self, memory: Memory) -> Memory:
        size = dims.product(memory.shape)
        return (
            Memory(memory.dtype, (self._dim("size", size),))
            if self.is_flat and size != 1
            else memory
        )

    def _offset(self, offset: Size) -> Size:
        start = dims.terms(offset).get((), 0)
        return offset - start + self._dim("offset", start) if start > 0 else offset

    def _load(self, node: Scalar) -> Scalar:
        if node.op != "load":
            return node
        at = self._offset(node.indices[0]) if node.detail in self.tensors else node.indices[0]
        return Scalar.make("load", node.dtype, node.args, self.memories[node.detail], [at])

    def shared(self) -> Shared:
        kernel, rewriter, stages = self.kernel, Rewriter(change=self._load), []
        for stage in (stage.rewritten(rewriter) for stage in kernel.stages):
            offset = self._offset(stage.offset) if stage.target in self.tensors else stage.offset
            stages.append(replace(stage, target=self.memories[stage.target], offset=offset))
        inputs, outputs = ([self.memories[x] for x in xs] for xs in (kernel.inputs, kernel.outputs))
        kernel = replace(kernel, inputs=inputs, outputs=outputs, stages=stages)
        for loop in kernel.loops if self.is_flat else ():
            any_length = Loop.new(0, self._dim("size", loop.extent))
            kernel = replace_loops(kernel, {loop: any_length.dim}, [any_length])
        values = {name: value for (_, value), name in self.names.items()}
        return Shared(replace(kernel, sizes=list(values)), values)


def share_kernels(kernels: Mapping[str, Kernel]) -> dict[str, Shared]:
    """For those of the kernels that many others are like, what can run in their place."""
    alike: dict[Any, list[str]] = defaultdict(list)
    for name, kernel in kernels.items():
        kinds = [(stage.kind, stage.value.op) for stage in kernel.stages]
        is_special = kernel.shared or kernel.panel or kernel.fourier or kinds[0][0] == "sort"
        if not (kernel.sizes or is_special):
            alike[len(kernel.inputs), *kinds].append(name)
    groups: dict[str, dict[str, Shared]] = defaultdict(dict)
    for name in (name for names in alike.values() if len(names) >= FEWEST for name in names):
        found = _Generalizer(normalize(kernels[name])).shared()
        groups[fingerprint(found.kernel)][name] = found
    return {
        name: Shared(next(iter(group.values())).kernel, found.values)
        for group in groups.values()
        if len({tuple(found.values.values()) for found in group.values()}) >= FEWEST
        for name, found in group.items()
    }
