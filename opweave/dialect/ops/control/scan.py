"""A loop over the first axis of some tensors."""

from collections.abc import Callable
from typing import Any

from opweave import trees
from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.definition import named
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.control.flow import check_types, repeat
from opweave.dialect.ops.control.loop_state import LoopState
from opweave.dialect.ops.shape.literals import empty, size
from opweave.dialect.ops.shape.slicing import row_of, with_row
from opweave.dims import Size, as_size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["scan"]


@named("scan")
def _length(inputs: list[Value], stated: Any) -> Size:
    lengths = {x.shape[0] if x.rank else None for x in inputs}
    lengths |= set() if stated is None else {as_size(stated)}
    if len(lengths) != 1 or (length := lengths.pop()) is None:
        raise ShapeError("xs and length must agree on one length, that of the first axis")
    return length


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` over the first axis of `xs`, as a real loop.

    Returns the last carry and the stacked `y`s. All may be nested containers, as in JAX.
    """
    given, carry_tree = trees.flatten(init)
    inputs, input_tree = trees.flatten(promotion.as_values(xs))
    trips, output_trees = _length(inputs, length), []

    def traced(at: Value, *carries: Value) -> tuple[list[Any], list[Value]]:
        rows = input_tree.unflatten([row_of(x, at) for x in inputs])
        result = f(carry_tree.unflatten(carries), rows)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError("scan: the function must return a pair, (carry, y)")
        after, tree = trees.flatten(result[0])
        if not trees.interchangeable(tree, carry_tree):
            raise ArgumentError(f"scan: the carry changes from {carry_tree} to {tree}")
        ys, y_tree = trees.flatten(python_floats.split(promotion.as_values(result[1])))
        output_trees.append(y_tree)
        return after, ys

    state = LoopState("scan", given, traced, [TensorType(DType.int64, [], graph.scope.device)])
    body, count = state.body, len(state.initial)
    check_types("scan: the carry becomes", body.types[:count], [x.type for x in state.initial])

    def step(i: Value, *values: Value) -> list[Value]:
        at = size(trips - 1) - i if reverse else i
        results = Cloner().inline(body, [at, *values[:count]])
        rows = zip(values[count:], results[count:], strict=True)
        return [*results[:count], *(with_row(stacked, at, y) for stacked, y in rows)]

    stacks = [empty(y.tensor_type.with_shape([trips, *y.shape])) for y in body.outputs[count:]]
    final = repeat(trips, [*state.initial, *stacks], step)
    stacked = python_floats.joined(output_trees[-1].unflatten(final[count:]))
    return carry_tree.unflatten(state.joined(final[:count])), stacked
