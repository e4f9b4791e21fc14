"""Turns each `ow.fusion` into the launch of a kernel. Equal regions share one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.errors import Source
from opweave.kernel.stages import Kernel
from opweave.passes.analysis.traits import CUSTOM_RULES
from opweave.passes.fusion.complex_parts import PARTS, split_complex
from opweave.passes.fusion.decompose import decompose
from opweave.passes.fusion.grouping import Group, group_into_kernels, partition
from opweave.passes.fusion.roots import Roots
from opweave.passes.module import Module


@dataclass
class _Launch:
    name: str
    kernel: Kernel
    operands: list[Value]
    group: Group


def _lines_of(region: Block) -> Source | None:
    lines = [*dict.fromkeys(op.source for op in region.walk() if op.source)]
    return lines[0]._replace(others=tuple(lines[1:])) if lines else None


class _Launcher(Cloner):
    def __init__(self, taken: set[str]) -> None:
        super().__init__()
        self.taken = taken
        self.kernels: dict[str, Kernel] = {}
        self.lowered: dict[Any, tuple[Block, list[Op | _Launch]]] = {}
        self.required: dict[Any, Block] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.definition is ops.fusion:
            return self._launch(op.regions[0], operands)
        if op.results:
            self._require(op)
        return self.copy(op, operands)

    def _require(self, op: Op) -> None:
        """Emits the run-time checks that keep `op` within its operands."""
        if op.regions or not (op.symbols() or any(not x.type.is_static for x in op.operands)):
            return
        for check in op.definition.requirements(op):
            key = (check.size, check.unless_zero)
            if self.required.get(key) not in graph.scope.blocks:
                self.required[key] = graph.current_block()
                with graph.changed(source=op.source):
                    check.again_for_all()

    def _launch(self, region: Block, operands: list[Value]) -> list[Value]:
        key = region.fingerprint()
        if key not in self.lowered:
            steps = [self._lower(s) if isinstance(s, Group) else s for s in partition(region)]
            self.lowered[key] = region, steps
        first, steps = self.lowered[key]
        own = dict(zip(first.walk(), region.walk(), strict=True))  # For this copy's own lines.
        for op in own.values():
            self._require(op)
        cloner = Cloner()
        cloner.values.update(zip(first.args, operands, strict=True))
        for step in steps:
            if isinstance(step, Op):
                outputs, results = (
                    list(step.results),
                    cloner.copy(step, [cloner[x] for x in step.operands]),
                )
            else:
                outputs = step.group.outputs
                failures = [
                    (
                        check.message,
                        *(own[check.op].source or ("", 0, ""))[:3],
                    )
                    for check in step.group.nest.failures
                ]
                inputs, sizes = (
                    [cloner[x] for x in step.operands],
                    [*map(dims.symbol, step.kernel.sizes)],
                )
                with graph.changed(source=_lines_of(region)):
                    types = [x.type for x in outputs]
                    results = ops.launch(inputs, step.name, sizes, types, failures)
            cloner.values.update(zip(outputs, results, strict=True))
        return [cloner[x] for x in first.outputs]

    def _lower(self, group: Group) -> _Launch:
        kernel, operands = group.nest.kernel(group.outputs)
        stem = group.nest.first.definition.name
        name = f"{stem}_{len(self.kernels)}"
        while name in self.taken:
            name += "_"
        self.kernels[name] = kernel
        return _Launch(name, kernel, operands, group)


def _is_fused(block: Block) -> bool:
    hosted = Roots(block).hosted
    return all(
        op in hosted
        and not hasattr(op.definition, "expansion")
        and op.definition not in (ops.call_op, ops.checkpoint, *CUSTOM_RULES, *PARTS)
        and (op.definition is ops.fusion or all(map(_is_fused, op.regions)))
        for op in block.ops
    )


def launch_kernels(module: Module) -> Module:
    """The module with a kernel for each `ow.fusion`, and for each op that is in none."""
    launcher = _Launcher({*module.names(), *module.kernels})
    functions = [
        launcher.function(
            f if _is_fused(f.body) else group_into_kernels(split_complex(decompose(f)), fuse=False)
        )
        for f in module.functions
    ]
    return replace(module, functions=functions, kernels=module.kernels | launcher.kernels)
