"""Which values depend on nothing but a function's weights, so that work on them is done once."""

from opweave.dialect.core.graph import Function, scope
from opweave.dialect.core.nodes import Value

MOST_OPS = 64


def is_weight(x: Value, function: Function) -> bool:
    """For a value in the copy of `function` that is being built."""
    weights, pending = scope.blocks[0].args[len(function.inputs) :], [x]
    for _ in range(MOST_OPS):
        if not pending:
            return True
        if (value := pending.pop()).op and not value.op.effects and not value.op.regions:
            pending += value.op.operands
        elif not any(value is weight for weight in weights):
            return False
    return False
