"""Lets a scatter write straight into a buffer, by checking its indices beforehand.

A kernel that found a bad index midway would leave the buffer half written, so the planner gives
such a kernel a copy of the whole buffer. For a KV cache, that copy costs more than the rest.
"""

from collections.abc import Sequence
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.definition import Definition
from opweave.dialect.core.graph import Function, producer, scope
from opweave.dialect.core.nodes import Op, Value
from opweave.dims import Size, is_nonnegative
from opweave.passes.registry import function_pass

_RESPELLINGS = (ops.reshape_op, ops.rebind_op)


def _behind(x: Value, *views: Definition[Any]) -> Value:
    while op := producer(x, *views):
        x = op.operands[0]
    return x


def _scatter_in_place(store: Op) -> Op | None:
    """The `put` whose result `store` writes to the buffer that its operand came from."""
    put = producer(_behind(store.operands[1], *_RESPELLINGS), ops.put)
    load = put and producer(_behind(put.operands[0], *_RESPELLINGS), ops.buffer_load)
    return put if load and load.operands[0] is store.operands[0] else None


class _Checker(Cloner):
    def __init__(self, scatters: set[Op | None]) -> None:
        super().__init__()
        self.scatters = scatters
        self.checked: dict[Any, Any] = {}  # With the block of each check. Layers share positions.

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.scatters or op.prechecked:
            return self.copy(op, operands)
        x, updates, *indices = operands
        for positions, size in zip(indices, x.shape, strict=True):
            self._check(
                _behind(positions, ops.broadcast_op, *_RESPELLINGS), size, updates.type.size
            )
        return [op.again(*operands, prechecked=True)]

    def _check(self, positions: Value, size: Size, count: Size) -> None:
        walk = producer(positions, ops.iota_op)
        if walk and is_nonnegative(size - positions.shape[walk.axis]):
            return
        key = (id(positions), size, count)
        if self.checked.get(key) in scope.blocks:
            return
        self.checked[key] = scope.blocks[-1]
        inside = (positions >= -size) & (positions < size)
        if not is_nonnegative(count - 1):  # With nothing to store, no index is used.
            inside |= ops.size(count) == 0
        message = f"an index is out of range for an axis of size {size}"
        ops.check_op(ops.all_true(inside), message, "bounds")


@function_pass("check-stores")
def check_stores(function: Function) -> Function:
    """Check the indices of a scatter into a buffer first, so that it can run in place."""
    stores = (op for op in function.body.walk() if op.definition is ops.buffer_store)
    scatters = set(map(_scatter_in_place, stores))
    return _Checker(scatters).function(function) if any(scatters) else function
