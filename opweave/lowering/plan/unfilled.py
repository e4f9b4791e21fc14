"""Finds the results of `ow.empty` that something would read before they are filled.

Passes make a blank tensor only to store into it. But a transform may then copy it whole, as `vmap`
does when it broadcasts the stack of a scan.
"""

from collections.abc import Callable

from opweave.dialect import ops
from opweave.dialect.core.nodes import Op, Value
from opweave.passes.analysis.traits import ALIASES

Ties = Callable[[Op], list[tuple[Value, Value]]]


def is_read_unfilled(blank: Value, ties: Ties) -> bool:
    """Whether it is read before the first store, or anywhere in a loop that fills it.

    `ties` pairs each operand that an op changes in place with its result.
    """
    pending = [(blank, False)]
    while pending:
        x, in_loop = pending.pop()
        for op in (op for op in x.block.ops if any(x is used for used in op.inputs)):
            if op.definition in ALIASES:
                pending.append((op.result, in_loop))
                continue
            places = [i for i, (operand, _) in enumerate(ties(op)) if operand is x]
            if len(places) < sum(x is used for used in op.inputs):
                return True
            if op.definition is ops.while_op:
                pending += [(region.args[i], True) for region in op.regions for i in places]
            if in_loop:
                pending += [(op.results[i], True) for i in places]
    return False
