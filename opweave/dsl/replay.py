"""Emits a function that exists as IR into the graph that is being traced."""

from collections.abc import Mapping, Sequence

from opweave.devices import CPU
from opweave.dialect import ops
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.graph import Function, scope
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.shape.creation import INLINE_ELEMENTS


class _Replayer(Cloner):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """A large constant becomes a weight, as a captured array does, so that it can be packed."""
        is_large = op.definition is ops.constant_op and op.value.size > INLINE_ELEMENTS
        return [ops.constant(op.value)] if is_large else self.copy(op, operands)


def replay(
    function: Function, args: Sequence[Value], known: Mapping[str, Value] = {}
) -> list[Value]:
    """Weights that are not `known` are declared by their names.

    A function that is all on the CPU says nothing about devices, and follows its arguments.
    """
    body = function.body
    device = args[0].device if args else scope.device
    moved = device if device != CPU and function.devices() <= {CPU} else None
    weights = [
        known[name]
        if name in known
        else ops.constant_external(name, TensorType(x.dtype, x.shape, moved or x.device))
        for (name,), x in zip(
            (w.names for w in function.weights), body.args[len(args) :], strict=True
        )
    ]
    return _Replayer(device=moved).inline(body, [*args, *weights])
