"""Reductions and running sums. A reduced axis is kept, with size 1."""

import builtins
from typing import Any

from opweave import dims
from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite, named, primitive, wrapper
from opweave.dialect.graph import Op, scope
from opweave.dialect.parameters import Axes, Axis, Number
from opweave.dialect.types import TensorType
from opweave.dialect.value import Value
from opweave.dtypes import FLOATS, NUMBERS, DType
from opweave.errors import ArgumentError

__all__ = [
    "all", "any", "argmax", "argmin", "cumsum", "max", "mean", "min", "reduce_max", "reduce_min",
    "std", "stdev_method", "sum", "var", "var_method",
]  # fmt: skip


def _reduced(x: Value, axes: tuple[int, ...]) -> TensorType:
    return x.tensor_type.with_shape(1 if i in axes else size for i, size in enumerate(x.shape))


def _next_axes(op: Op, x: Value) -> Any:
    return op.again(x, axis=tuple(axis + 1 for axis in op.axis))


@primitive()
def sum(x: Value, axis: Axes = -1) -> TensorType:
    """The sum along an axis or a tuple of axes. Integers keep their dtype, and wrap."""
    promotion.check_dtype(x, NUMBERS)
    return _reduced(x, axis)


sum.transpose(lambda op, g: [ops.broadcast_to(g, op.operands[0].shape)])
sum.batch(_next_axes)


@primitive()
def reduce_max(x: Value, axis: Axes = -1) -> TensorType:
    """The largest element along some axes. NaN wins; with no elements, the lowest value."""
    return _reduced(x, axis)


@primitive()
def reduce_min(x: Value, axis: Axes = -1) -> TensorType:
    """The smallest element along some axes. NaN wins; with no elements, the highest value."""
    return _reduced(x, axis)


def _shared_among_ties(op: Op, d: Value) -> Value:
    (x,) = op.operands
    chosen = x == op.result
    return ops.div(ops.where(chosen, d, 0), sum(ops.cast(chosen, d.dtype), op.axis))


for _extreme in (reduce_max, reduce_min):
    _extreme.jvp(
        lambda op, t: ops.convert(sum(_shared_among_ties(op, ops.widen(t)), op.axis), t.dtype)
    )
    _extreme.vjp(lambda op, g: [ops.convert(_shared_among_ties(op, ops.widen(g)), g.dtype)])
    _extreme.batch(_next_axes)


def _either(pairwise: Any, reduce: Any, x: Any, y: Any, axis: Any) -> Any:
    if y is not None:
        if axis is not None and axis is not ...:
            raise ArgumentError("takes a second operand or an axis, not both")
        return pairwise(x, y)
    if axis is None and promotion.as_value(x).rank > 1:
        raise ArgumentError(
            "axis=None is ambiguous: it is the last axis in MAX, and all axes in other reductions",
            "Write axis=-1 for the last. For all, list the axes or use the method of this name.",
        )
    return reduce(x, -1 if axis is ... else axis)


@wrapper
def max(x: Any, y: Any = None, /, axis: Any = ...) -> Value:
    """The larger of `x` and `y`, or without `y` the largest along `axis` (default: the last)."""
    return _either(ops.maximum, reduce_max, x, y, axis)  # type: ignore[no-any-return]


@wrapper
def min(x: Any, y: Any = None, /, axis: Any = ...) -> Value:
    """The smaller of `x` and `y`, or without `y` the smallest along `axis` (default: the last)."""
    return _either(ops.minimum, reduce_min, x, y, axis)  # type: ignore[no-any-return]


@composite()
def mean(x: Value, axis: Axes = -1) -> Value:
    """The mean along an axis or a tuple of axes. Integers keep their dtype, and truncate."""
    promotion.check_dtype(x, NUMBERS)
    count = dims.product(x.shape[i] for i in axis)
    if x.dtype.is_float():
        return ops.convert(sum(ops.widen(x), axis) / count, x.dtype)
    # Whole parts and remainders are summed apart, so that large integers do not overflow.
    wide = ops.convert(x, DType.uint64 if x.dtype is DType.uint64 else DType.int64)
    rest = sum(wide % count, axis)
    floor = sum(wide // count, axis) + rest // count
    return ops.convert(ops.where((floor < 0) & (rest % count != 0), floor + 1, floor), x.dtype)


@composite(name="var")
def var_op(x: Value, axis: Axes = -1, correction: Number = 1) -> Value:
    """The squared deviations, summed and divided by their count less `correction`."""
    promotion.check_dtype(x, FLOATS)
    centered = ops.widen(x) - mean(ops.widen(x), axis)
    count = ops.cast(ops.size(dims.product(x.shape[i] for i in axis)), centered.dtype)
    freedom = ops.maximum(count - correction, 0) if correction else count
    return ops.convert(sum(centered * centered, axis) / freedom, x.dtype)


@composite(name="std")
def std_op(x: Value, axis: Axes = -1, correction: Number = 1) -> Value:
    """The square root of `var`."""
    variance = var_op(ops.widen(x), axis, correction)
    root = ops.sqrt(ops.where(variance == 0, 1, variance))
    return ops.convert(ops.where(variance == 0, 0, root), x.dtype)


def _correction(given: float | None, is_method: bool) -> float:
    """The ops are PyTorch's and the methods MAX's. Only one default holds in each kind of graph."""
    if given is not None:
        return given
    if is_method != bool(scope.recorder and scope.recorder.follows_max):
        raise ArgumentError(
            "the divisor is ambiguous: it is n in MAX's methods, and n - 1 in PyTorch's functions",
            "Pass correction=0 for n, or correction=1 for n - 1.",
        )
    return 0 if is_method else 1


@wrapper
def var(x: Any, axis: Any = -1, correction: float | None = None) -> Value:
    """The squared deviations along some axes, summed and divided by their count less `correction`.

    It is 1 by default, as in PyTorch. In a MAX `Graph` it must be given.
    """
    return var_op(x, axis, _correction(correction, is_method=False))


@wrapper
def std(x: Any, axis: Any = -1, correction: float | None = None) -> Value:
    """The square root of `var`. Its derivative is 0 where all the elements are equal."""
    return std_op(x, axis, _correction(correction, is_method=False))


@named("var")
def var_method(x: Value, axis: Any = -1, *, correction: float | None = None) -> Value:
    return var_op(x, axis, _correction(correction, is_method=True))


@named("stdev")
def stdev_method(x: Value, axis: Any = -1, *, correction: float | None = None) -> Value:
    return std_op(x, axis, _correction(correction, is_method=True))


@composite()
def any(x: Value, axis: Axes = -1) -> Value:
    """Whether some element along the axes is not zero. With no elements it is false."""
    return reduce_max(ops.convert(x, DType.bool), axis)  # type: ignore[no-any-return]


@composite()
def all(x: Value, axis: Axes = -1) -> Value:
    """Whether no element along the axes is zero. With no elements it is true."""
    return reduce_min(ops.convert(x, DType.bool), axis)  # type: ignore[no-any-return]


def _first(x: Value, best: Value, axes: tuple[int, ...]) -> Value:
    """The first position that holds `best`; along several axes, as if they were flattened."""
    position = ops.full(x.shape, 0, DType.int64)
    for axis in axes:
        position = position * x.shape[axis] + ops.iota(x.shape, axis)
    last = dims.maximum(dims.product(x.shape[axis] for axis in axes) - 1, 0)
    found = reduce_min(ops.where((x == best) | (x != x), position, last), axes)
    may_be_empty = builtins.any(x.shape[i] == 0 or not isinstance(x.shape[i], int) for i in axes)
    return ops.minimum(found, last) if may_be_empty else found


@composite()
def argmax(x: Value, axis: Axes = -1) -> Value:
    """The position of the largest element, as i64. The first wins a tie, and NaN wins."""
    return _first(x, reduce_max(x, axis), axis)


@composite()
def argmin(x: Value, axis: Axes = -1) -> Value:
    """The position of the smallest element, as i64. The first wins a tie, and NaN wins."""
    return _first(x, reduce_min(x, axis), axis)


@primitive()
def cumsum(x: Value, axis: Axis = -1, exclusive: bool = False, reverse: bool = False) -> TensorType:
    """The running sum. An `exclusive` one leaves out each element itself."""
    promotion.check_dtype(x, NUMBERS)
    return x.tensor_type


cumsum.transpose(lambda op, g: [op.again(g, reverse=not op.reverse)])
cumsum.batch(lambda op, x: op.again(x, axis=op.axis + 1))
