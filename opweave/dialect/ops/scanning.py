"""A loop over the first axis of some tensors."""

from collections.abc import Callable
from typing import Any

import optree

from opweave.dialect import graph, ops, promotion
from opweave.dialect.cloning import Cloner
from opweave.dialect.definition import named
from opweave.dialect.ops.control import as_types, check_types
from opweave.dialect.value import Value
from opweave.dims import Size, as_size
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
    given, carry_tree = optree.tree_flatten(init)
    inputs, input_tree = optree.tree_flatten(optree.tree_map(promotion.as_value, xs))
    trips, count, output_trees = _length(inputs, length), len(given), []

    def traced(*args: Value) -> list[Value]:
        result = f(carry_tree.unflatten(args[:count]), input_tree.unflatten(args[count:]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError("scan: the function must return a pair, (carry, y)")
        (after, tree), (ys, y_tree) = map(optree.tree_flatten, result)
        if tree.paths() != carry_tree.paths():
            raise ArgumentError(f"scan: the carry changes from {carry_tree} to {tree}")
        output_trees.append(y_tree)
        return [*as_types(after, [x.type for x in args[:count]]), *map(promotion.as_value, ys)]

    rows = [x.type.with_shape(x.shape[1:]) for x in inputs]
    carries = [promotion.as_value(x) for x in given]
    body = graph.build([*(x.type for x in carries), *rows], traced)
    if [x.dtype for x in carries] != [x.dtype for x in body.outputs[:count]]:
        # A Python number takes the dtype that the function gives it.
        carries = as_types(given, body.types[:count])
        body = graph.build([*(x.type for x in carries), *rows], traced)
    check_types("scan: the carry becomes", body.types[:count], [x.type for x in carries])

    def step(i: Value, *state: Value) -> list[Value]:
        at = ops.size(trips - 1) - i if reverse else i
        results = Cloner().inline(body, [*state[:count], *(ops.row_of(x, at) for x in inputs)])
        rows = zip(state[count:], results[count:], strict=True)
        return [*results[:count], *(ops.with_row(stacked, at, y) for stacked, y in rows)]

    stacks = [ops.empty(y.tensor_type.with_shape([trips, *y.shape])) for y in body.outputs[count:]]
    final = ops.repeat(trips, [*carries, *stacks], step)
    return carry_tree.unflatten(final[:count]), output_trees[-1].unflatten(final[count:])
