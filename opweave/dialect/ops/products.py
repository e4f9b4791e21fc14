"""Products along an axis. Their derivatives never divide, so zeros need no special case."""

from collections.abc import Sequence

from opweave import dims
from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite
from opweave.dialect.parameters import Axes, Axis
from opweave.dialect.value import Value
from opweave.dtypes import NUMBERS

__all__ = ["cumprod", "prod", "running_product"]


def running_product(x: Value, axis: int, runs: Value | None = None) -> Value:
    """The product so far along `axis`, which starts again wherever the sorted `runs` changes.

    Each step doubles the number of factors in every element.
    """
    positions = ops.iota([x.shape[axis]], 0)

    def step(reach: Value, partial: Value) -> list[Value]:
        earlier = ops.maximum(positions - reach, 0)
        joins = ops.iota(x.shape, axis) >= reach
        if runs is not None:
            joins &= ops.gather(runs, earlier, axis) == runs
        return [reach * 2, partial * ops.where(joins, ops.gather(partial, earlier, axis), 1)]

    return ops.while_loop([ops.size(1), x], lambda reach, _: reach < x.shape[axis], step)[1]


@composite()
def cumprod(x: Value, axis: Axis = -1) -> Value:
    """The running product. Integers keep their dtype, and wrap."""
    promotion.check_dtype(x, NUMBERS)
    return ops.convert(running_product(ops.widen(x), axis), x.dtype)


def _rows(x: Value, axes: Sequence[int]) -> Value:
    """`x` with `axes` merged into one last axis."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = dims.product(x.shape[axis] for axis in axes)
    return ops.reshape(ops.permute(x, [*kept, *axes]), [*(x.shape[i] for i in kept), length])


@composite()
def prod(x: Value, axis: Axes = -1) -> Value:
    """The product along an axis or a tuple of axes. Integers keep their dtype, and wrap."""
    rows = _rows(x, axis)
    running = cumprod(ops.pad(rows, [0, 0] * (rows.rank - 1) + [1, 0], value=1))
    shape = [1 if i in axis else size for i, size in enumerate(x.shape)]
    return ops.reshape(ops.narrow(running, -1, rows.shape[-1], 1), shape)
