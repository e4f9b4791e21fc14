"""Matrix products in which each row picks its own matrix, as in a mixture of experts.

Rows are sorted by expert and multiplied a block at a time, so no matrix is copied and an expert
that no row picks is never read. The product and its transpose are each other's derivatives, which
keeps their loops off the tape.
"""

from collections.abc import Callable

from opweave import dims, dtypes
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.ops.control.flow import while_loop
from opweave.dialect.ops.indexing.gathers import gather, put
from opweave.dialect.ops.indexing.sorting import sort_order
from opweave.dialect.ops.linalg.contractions import contract, product_rule
from opweave.dialect.ops.math.arithmetic import convert, minimum, widen
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce.scans import cumsum
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.creation import full, zeros_like
from opweave.dialect.ops.shape.literals import empty, iota
from opweave.dialect.ops.shape.slicing import dynamic_slice, pad, update_slice, with_row
from opweave.dialect.ops.shape.views import flatten, reshape, unbatched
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
        self.order = sort_order(ids)
        none, ones = full([experts], 0, DType.int64), full(ids.shape, 1, DType.int64)
        self.ends = cumsum(put(none, ones, [ids], accumulate=True))

    def fold(self, step: Callable[..., Value], initial: Value) -> Value:
        """Loops `step(value, expert, start, end, rows)` over blocks of the order.

        The block's `rows` from position `end` on belong to other experts.
        """
        if self.rows == 0:
            return initial
        padded = pad(self.order, [0, self.block])

        def body(start: Value, value: Value) -> list[Value]:
            expert = self.ids[self.order[start]]
            rows, end = dynamic_slice(padded, [start], [1], [self.block]), self.ends[expert]
            after = minimum(start + literals.size(self.block), end)
            return [after, step(value, expert, start, end, rows)]

        total = literals.size(self.rows)
        return while_loop([literals.size(0), initial], lambda start, _: start < total, body)[1]


@composite()
def routed_product(x: Value, experts: Value, ids: Value) -> Value:
    """`x[i] @ experts[ids[i]]` for each row `i`, in the dtype of `x`. No id is negative."""
    routes, columns = _Routes(ids, experts.shape[0]), experts.shape[2]

    def step(products: Value, expert: Value, start: Value, end: Value, rows: Value) -> Value:
        matrix = convert(experts[expert], x.dtype)
        block = contract(gather(x, rows, 0), matrix, "mk,kn->mn")
        # The blocks that follow overwrite the rows past `end`.
        return update_slice(products, block, [start, literals.size(0)], [1, 1])

    room = empty(x.tensor_type.with_shape([routes.rows + routes.block, columns]))
    places = put(zeros_like(ids), iota(ids.shape, 0), [routes.order])
    return gather(routes.fold(step, room), places, 0)


@composite()
def routed_outer(x: Value, y: Value, ids: Value, count: DimParameter) -> Value:
    """For each of `count` experts, the sum of `outer(x[i], y[i])` over the rows that pick it."""
    routes = _Routes(ids, count)

    def step(sums: Value, expert: Value, start: Value, end: Value, rows: Value) -> Value:
        own = iota([routes.block, 1], 0) < end - start
        left, right = (where(own, gather(side, rows, 0), 0) for side in (x, y))
        return with_row(sums, expert, sums[expert] + contract(left, right, "mk,mn->kn"))

    return routes.fold(step, full([count, x.shape[1], y.shape[1]], 0, x.dtype))


routed_product.jvp(product_rule)
routed_outer.jvp(product_rule)


@routed_product.vjp
def _(op: Op, g: Value) -> list[Value | None]:
    x, experts, ids = op.operands
    slopes = convert(routed_outer(x, g, ids, experts.shape[0]), experts.dtype)
    return [routed_product(g, experts.T, ids), slopes, None]


@routed_outer.vjp
def _(op: Op, g: Value) -> list[Value | None]:
    x, y, ids = op.operands
    return [routed_product(y, g.T, ids), routed_product(x, g, ids), None]


def _merged(x: Value) -> Value:
    return flatten(x, 0, 1)


def _ids_by_lane(ids: Value, count: Size) -> Value:
    """Ids into the experts of all lanes, laid end to end."""
    return _merged(ids + iota(ids.shape, 0) * count)


@routed_product.batch
def _(op: Op, x: Value, experts: Value, ids: Value) -> Value:
    if (shared := unbatched(experts)) is not None:
        y = routed_product(_merged(x), shared, _merged(ids))
    else:
        y = routed_product(_merged(x), _merged(experts), _ids_by_lane(ids, experts.shape[1]))
    return reshape(y, [x.shape[0], *op.result.shape])


@routed_outer.batch
def _(op: Op, x: Value, y: Value, ids: Value) -> Value:
    sums = routed_outer(_merged(x), _merged(y), _ids_by_lane(ids, op.count), x.shape[0] * op.count)
    return reshape(sums, [x.shape[0], *op.result.shape])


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
    rows = promotion.conform(widen(convert(x, dtype)), [*shape, inner])
    checked = promotion.conform(gather(iota([count], 0), ids, 0), shape)
    size = dims.product(shape)
    y = routed_product(reshape(rows, [size, inner]), experts, reshape(checked, [size]))
    return convert(reshape(y, [*shape, columns]), dtype)
