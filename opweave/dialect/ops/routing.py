"""Matrix products in which each row picks its own matrix, as in a mixture of experts.

Rows are sorted by expert and multiplied a block at a time, so no matrix is copied and an expert
that no row picks is never read. The product and its transpose are each other's derivatives, which
keeps their loops off the tape.
"""

from collections.abc import Callable

from opweave import dims, dtypes
from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite
from opweave.dialect.graph import Op
from opweave.dialect.ops.contractions import product_rule
from opweave.dialect.parameters import DimParameter
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import FLOATS, DType
from opweave.errors import ShapeError

__all__ = ["routed_matmul"]

MOST_BLOCK_ROWS = 96  # An expert's last block is partly wasted, and every block reads its matrix.


class _Routes:
    """The rows in the order of their experts."""

    def __init__(self, ids: Value, experts: Size) -> None:
        (self.rows,), self.ids = ids.shape, ids
        # A quarter over the even share, so that most experts take one block.
        share = dims.ceil_divide(5 * self.rows, 4 * experts)
        self.block = dims.minimum(dims.maximum(share, 1), MOST_BLOCK_ROWS)
        self.order = ops.sort_order(ids)
        none, ones = ops.full([experts], 0, DType.int64), ops.full(ids.shape, 1, DType.int64)
        self.ends = ops.cumsum(ops.put(none, ones, [ids], accumulate=True))

    def fold(self, step: Callable[..., Value], initial: Value) -> Value:
        """Loops `step(value, expert, start, end, rows)` over blocks of the order.

        The block's `rows` from position `end` on belong to other experts.
        """
        if self.rows == 0:
            return initial
        padded = ops.pad(self.order, [0, self.block])

        def body(start: Value, value: Value) -> list[Value]:
            expert = self.ids[self.order[start]]
            rows, end = ops.dynamic_slice(padded, [start], [1], [self.block]), self.ends[expert]
            after = ops.minimum(start + ops.size(self.block), end)
            return [after, step(value, expert, start, end, rows)]

        total = ops.size(self.rows)
        return ops.while_loop([ops.size(0), initial], lambda start, _: start < total, body)[1]


@composite()
def routed_product(x: Value, experts: Value, ids: Value) -> Value:
    """`x[i] @ experts[ids[i]]` for each row `i`, in the dtype of `x`. No id is negative."""
    routes, columns = _Routes(ids, experts.shape[0]), experts.shape[2]

    def step(products: Value, expert: Value, start: Value, end: Value, rows: Value) -> Value:
        matrix = ops.convert(experts[expert], x.dtype)
        block = ops.contract(ops.gather(x, rows, 0), matrix, "mk,kn->mn")
        # The blocks that follow overwrite the rows past `end`.
        return ops.update_slice(products, block, [start, ops.size(0)], [1, 1])  # type: ignore[no-any-return]

    room = ops.empty(x.tensor_type.with_shape([routes.rows + routes.block, columns]))
    places = ops.put(ops.zeros_like(ids), ops.iota(ids.shape, 0), [routes.order])
    return ops.gather(routes.fold(step, room), places, 0)


@composite()
def routed_outer(x: Value, y: Value, ids: Value, count: DimParameter) -> Value:
    """For each of `count` experts, the sum of `outer(x[i], y[i])` over the rows that pick it."""
    routes = _Routes(ids, count)

    def step(sums: Value, expert: Value, start: Value, end: Value, rows: Value) -> Value:
        own = ops.iota([routes.block, 1], 0) < end - start
        left, right = (ops.where(own, ops.gather(side, rows, 0), 0) for side in (x, y))
        return ops.with_row(sums, expert, sums[expert] + ops.contract(left, right, "mk,mn->kn"))

    return routes.fold(step, ops.full([count, x.shape[1], y.shape[1]], 0, x.dtype))


routed_product.jvp(product_rule)
routed_outer.jvp(product_rule)


@routed_product.vjp
def _(op: Op, g: Value) -> list[Value | None]:
    x, experts, ids = op.operands
    slopes = ops.convert(routed_outer(x, g, ids, experts.shape[0]), experts.dtype)
    return [routed_product(g, experts.T, ids), slopes, None]


@routed_outer.vjp
def _(op: Op, g: Value) -> list[Value | None]:
    x, y, ids = op.operands
    return [routed_product(y, g.T, ids), routed_product(x, g, ids), None]


def _merged(x: Value) -> Value:
    return ops.flatten(x, 0, 1)


def _ids_by_lane(ids: Value, count: Size) -> Value:
    """Ids into the experts of all lanes, laid end to end."""
    return _merged(ids + ops.iota(ids.shape, 0) * count)


@routed_product.batch
def _(op: Op, x: Value, experts: Value, ids: Value) -> Value:
    if (shared := ops.unbatched(experts)) is not None:
        y = routed_product(_merged(x), shared, _merged(ids))
    else:
        y = routed_product(_merged(x), _merged(experts), _ids_by_lane(ids, experts.shape[1]))
    return ops.reshape(y, [x.shape[0], *op.result.shape])


@routed_outer.batch
def _(op: Op, x: Value, y: Value, ids: Value) -> Value:
    sums = routed_outer(_merged(x), _merged(y), _ids_by_lane(ids, op.count), x.shape[0] * op.count)
    return ops.reshape(sums, [x.shape[0], *op.result.shape])


@composite()
def routed_matmul(x: Value, experts: Value, ids: Value) -> Value:
    """Each vector of `x` times the matrix of `experts` that its id picks, for mixtures of experts.

    `x` is `[..., in]`, `experts` is `[experts, in, out]`, and `ids` broadcasts with the first axes
    of `x`. So `x[:, None]` with ids `[tokens, k]` gives `[tokens, k, out]`. Negative ids count from
    the end, and one out of range raises `IndexError`.
    """
    promotion.check_dtype(x, FLOATS, "x")
    promotion.check_dtype(experts, FLOATS, "the experts")
    if not x.rank or experts.rank != 3 or x.shape[-1] != experts.shape[1]:
        raise ShapeError(
            f"cannot multiply {x.type} by the experts {experts.type}",
            "They must be [..., in] and [experts, in, out].",
        )
    (count, inner, columns), dtype = experts.shape, dtypes.promote(x.dtype, experts.dtype)
    shape = promotion.broadcast_shapes(x.shape[:-1], ids.shape)
    rows = promotion.conform(ops.widen(ops.convert(x, dtype)), [*shape, inner])
    checked = promotion.conform(ops.gather(ops.iota([count], 0), ids, 0), shape)
    size = dims.product(shape)
    y = routed_product(ops.reshape(rows, [size, inner]), experts, ops.reshape(checked, [size]))
    return ops.convert(ops.reshape(y, [*shape, columns]), dtype)
