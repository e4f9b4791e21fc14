"""Turns each `ow.fusion` into the launch of a linalg function. Equal regions share one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweave import dims
from opweave.dialect import convert, graph, ops
from opweave.dialect.cloning import Cloner
from opweave.dialect.graph import Block, Function, Op
from opweave.dialect.value import Value
from opweave.errors import IRError, Source
from opweave.lowering.linalg.reader import read_kernel
from opweave.lowering.linalg.writer import write_kernel
from opweave.passes.decompose import decompose
from opweave.passes.fuse import Group, group_into_kernels, partition
from opweave.passes.kernel import Kernel
from opweave.passes.registry import register_pass, rewrite_functions
from opweave.passes.roots import Roots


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
        if op.definition is ops.launch and op.kernel not in self.taken:
            # It must not come to mean a kernel that is given this name here.
            raise IRError(f"there is no kernel {op.kernel!r}", source=op.source)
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
                    check.again()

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
        and op.definition not in (ops.call_op, ops.checkpoint, ops.custom_vjp)
        and (op.definition is ops.fusion or all(map(_is_fused, op.regions)))
        for op in block.ops
    )


@register_pass("to-linalg")
def to_linalg(module: Any) -> Any:
    """Make a linalg function of each ow.fusion, and of each op that is in none."""
    names = {
        op.attributes["sym_name"].value
        for op in module.body.operations
        if "sym_name" in op.attributes
    }
    for op in filter(convert.is_kernel, module.body.operations):
        read_kernel(op)
    launcher = _Launcher(names)

    def lower(function: Function) -> list[Function]:
        if not _is_fused(function.body):
            function = group_into_kernels(decompose(function), fuse=False)
        return [launcher.function(function)]

    result = rewrite_functions(module, lower, compiles=True)
    for name, kernel in launcher.kernels.items():
        write_kernel(result, name, kernel)
    return result
