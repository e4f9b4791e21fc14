"""Makes a function stop at the first op that makes a NaN."""

import functools
import operator
from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Op, Value
from opweave.passes.analysis.dead_code import prune
from opweave.passes.analysis.traits import ALIASES, VIEWS
from opweave.passes.registry import function_pass
from opweave.passes.simplify.rewriting import OutsideKernels

_MOVING = (*ALIASES, *VIEWS, ops.update_slice, ops.take, ops.concat, ops.pad, ops.buffer_load)


def _has_nan(x: Value) -> Value:
    return ~ops.all_true(~ops.is_nan(x))


class _Checker(OutsideKernels):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = super().visit(op, operands)
        if op.regions or op.definition in _MOVING or not operands:
            return results
        # A NaN that was there already, such as a missing value, is not this op's doing.
        test = ops.is_nan if isinstance(op.definition, Elementwise) else _has_nan
        given = [test(x) for x in operands if x.dtype.is_inexact() and not x.is_buffer]
        for result in (x for x in results if x.dtype.is_inexact()):
            is_fine = functools.reduce(operator.or_, given, ~test(result))
            name = op.attrs.get("name", op.definition.name)
            ops.check_op(ops.all_true(is_fine), f"{name} made a NaN in {result.type}", "nan")
        return results


@function_pass("check-nans")
def check_nans(function: Function) -> Function:
    """Follow each op by a check that it made no NaN from operands that had none."""
    prune(function.body)  # A derivative leaves ops that nothing needs, and they may make one.
    return _Checker().function(function)
