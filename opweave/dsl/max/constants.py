"""What a traced value holds, if that is known while tracing."""

from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.devices import CPU
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dsl.graphs import GraphFunction


def _sources(value: Value) -> set[Op] | None:
    """The ops that `value` comes from, unless it depends on an input, a dim or an effect."""
    found, pending = set[Op](), [value]
    while pending:
        op = pending.pop().op
        if op is None or op.effects or op.regions or op.symbols():
            return None
        if op not in found:
            found.add(op)
            pending += op.operands
    return found


def contents(value: Value) -> npt.NDArray[Any] | None:
    """The elements of a value that is computed from constants alone, or else None."""
    if value.op and value.op.definition.name == "constant":
        return np.asarray(value.op.value)
    if (sources := _sources(value)) is None:
        return None
    graph.check_visible([value])
    part = Block()
    part.ops = [op for block in graph.scope.blocks for op in block.ops if op in sources]
    part.outputs = [value]

    def constant() -> Value:
        return Cloner(device=CPU).inline(part)[0]

    with graph.isolated():
        return np.asarray(GraphFunction(constant, [], CPU, None, ()).compile()())
