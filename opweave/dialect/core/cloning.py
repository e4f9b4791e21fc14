"""Replaying IR into the open block: the base of inlining and of every `ow` pass."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from opweave import dims
from opweave.devices import DeviceRef
from opweave.dialect.core import graph
from opweave.dialect.core.definition import Composite
from opweave.dialect.core.graph import Function, scope
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dialect.core.types import BufferType, Shape, TensorType, Type
from opweave.dims import Dim, Size

_serials = itertools.count()


def fresh_dim(stem: str) -> Dim:
    """A symbol that nothing else uses."""
    return dims.symbol(f"_{stem.lstrip('_').rstrip('0123456789')}{next(_serials)}")


class Cloner:
    """Emits a copy of each op. A pass overrides `visit` to emit something else.

    The copy may have other `sizes` in place of some dims, and may be moved to one `device`.
    """

    def __init__(
        self,
        sizes: Mapping[str, Size] | None = None,
        keep_sources: bool = True,
        device: DeviceRef | None = None,
    ) -> None:
        self.values: dict[Value, Value] = {}
        self.sizes, self.keep_sources, self.device = sizes or {}, keep_sources, device

    def __getitem__(self, value: Value) -> Value:
        return self.values.get(value, value)

    def inline(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        """Replays the ops of `block` on `args`, and returns its outputs."""
        self.values.update(zip(block.args, args, strict=True))
        source, device = scope.source, scope.device
        try:
            for op in block.ops:
                scope.source = op.source if self.keep_sources else source
                scope.device = self.device or (op.results[0].device if op.results else device)
                results = self.visit(op, [self[value] for value in op.operands])
                self.values.update(zip(op.results, results, strict=True))
        finally:
            scope.source, scope.device = source, device
        return [self[value] for value in block.outputs]

    def region(self, block: Block) -> Block:
        types: list[Type] = [self._changed(argument.type) for argument in block.args]
        return graph.build(types, lambda *args: self.inline(block, args))

    def function(self, function: Function) -> Function:
        with graph.isolated():
            return Function(function.name, self.region(function.body), function.weights)

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return self.copy(op, operands)

    def copy(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        regions = [self.region(region) for region in op.regions]
        if self.sizes or self.device:
            attrs = {name: self._changed(value) for name, value in op.attrs.items()}
            return op.definition.emit(operands, attrs, regions)
        return op.definition.emit(operands, op.attrs, regions, [v.type for v in op.results])

    def _changed(self, value: Any) -> Any:
        if not (self.sizes or self.device):
            return value
        if isinstance(value, TensorType | BufferType):
            return type(value)(value.dtype, self._changed(value.shape), self.device or value.device)
        if isinstance(value, DeviceRef):
            return self.device or value
        if isinstance(value, tuple):
            return (Shape if isinstance(value, Shape) else tuple)(map(self._changed, value))
        return dims.bind(value, self.sizes) if isinstance(value, Dim) else value


def renamed_dims(block: Block, keep: set[str]) -> dict[str, Size]:
    """New names for the dims that `block` binds, so that two copies of it do not share them."""
    bound = {name for op in block.walk() for name in op.binds}
    return {name: fresh_dim(name) for name in sorted(bound - keep)}


def expansion_of(op: Op) -> Block:
    """A composite's definition, as a block that carries the op's own line."""
    assert isinstance(op.definition, Composite)
    block = op.definition.expansion(op.operands, op.attrs)
    with graph.at(op):
        kept = op.symbols() | dims.symbols(*(size for x in op.operands for size in x.shape))
        return Cloner(renamed_dims(block, kept), keep_sources=False).region(block)
