"""Sorting and selection by value, for every dtype, on top of the one sort of i64 keys."""

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, primitive
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axis, DimParameter
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.indexing.gathers import take_along_axis
from opweave.dialect.ops.math.arithmetic import bitcast, convert, stop_gradient, widen
from opweave.dialect.ops.math.logic import bitwise_and, bitwise_not, bitwise_xor, is_nan, where
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.views import move_axis
from opweave.dims import Size
from opweave.dtypes import REALS, DType, extremes
from opweave.errors import ShapeError

__all__ = ["argsort", "sort", "sort_order", "top_k", "topk"]


def _keys(x: Value) -> Value:
    """i64s that compare as `x` does, with every NaN above infinity and -0.0 equal to 0.0."""
    promotion.check_dtype(x, REALS)
    if x.dtype is DType.uint64:
        x = bitcast(bitwise_xor(x, 2**63), DType.int64)
    elif x.dtype.is_float():
        wide = widen(stop_gradient(x))
        bits = bitcast(wide, DType.int32 if wide.dtype is DType.float32 else DType.int64)
        _, highest = extremes(bits.dtype)
        magnitude = bitwise_and(bits, highest)  # Floats of one sign order as their bits do.
        x = where(is_nan(wide), highest, where(bits < 0, -magnitude, magnitude))
    return convert(x, DType.int64)


def _order(x: Value, axis: int, descending: bool, count: Size | None = None) -> Value:
    keys = _keys(move_axis(x, axis, -1))
    # Reversing the keys, not the result, keeps ties in index order. Negation could overflow.
    order = sort_order(bitwise_not(keys) if descending else keys, count)
    return move_axis(order, -1, axis)


@composite()
def argsort(x: Value, ascending: bool = True) -> Value:
    """The i64 positions that sort a tensor of rank 1. For other ranks, use `sort`.

    NaN counts as largest, -0.0 equals 0.0, and ties keep their order in both directions.
    """
    promotion.check_rank(x, 1)
    return _order(x, 0, not ascending)


@composite()
def sort(input: Value, axis: Axis = -1, descending: bool = False) -> tuple[Value, Value]:
    """The elements in order along `axis`, and the i64 positions that they came from.

    NaN counts as largest, -0.0 equals 0.0, and ties keep their order in both directions.
    """
    order = _order(input, axis, descending)
    return take_along_axis(input, order, axis), order


@composite()
def top_k(input: Value, k: DimParameter, axis: Axis = -1) -> tuple[Value, Value]:
    """The `k` largest elements along `axis`, largest first, and their i64 positions.

    NaN counts as largest, and the lowest position wins a tie.
    """
    return topk(input, k, axis)


@composite()
def topk(
    input: Value, k: DimParameter, axis: Axis = -1, largest: bool = True
) -> tuple[Value, Value]:
    """`top_k`, or without `largest` the `k` smallest elements, smallest first."""
    message = f"k is {k}, but must be from 0 to the size of axis {axis} of {input.type}"
    require(k, message)
    require(input.shape[axis] - k, message)
    order = _order(input, axis, largest, k)
    return take_along_axis(input, order, axis), order


@primitive()
def sort_order(keys: Value, count: DimParameter | None = None) -> TensorType:
    """The positions that sort i64 `keys` along the last axis, stably: all, or the first `count`."""
    promotion.check_dtype(keys, [DType.int64], "the keys")
    if not keys.rank:
        raise ShapeError("cannot sort a tensor of rank 0")
    if count is None:
        return keys.tensor_type
    require(keys.shape[-1] - count, f"{keys.type} has fewer than {count} keys in a row")
    return keys.tensor_type.with_shape([*keys.shape[:-1], count])


sort_order.batch(lambda op, keys: op.again(keys))
