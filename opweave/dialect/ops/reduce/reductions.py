"""Reductions. A reduced axis is kept, with size 1."""

import builtins
from collections.abc import Callable
from typing import Any

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, named, primitive, wrapper
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Axes, Number
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.arithmetic import cast, convert, div, maximum, minimum, widen
from opweave.dialect.ops.math.elementary import sqrt
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import broadcast_op, broadcast_to, reshape
from opweave.dtypes import COMPLEX, FLOATS, NUMBERS, REALS, DType
from opweave.errors import ArgumentError

__all__ = [
    "all", "any", "argmax", "argmin", "max", "mean", "min", "reduce_max",
    "reduce_min", "reduce_product", "std", "stdev_method", "sum", "var", "var_method",
]  # fmt: skip


def _reduced(x: Value, axes: tuple[int, ...]) -> TensorType:
    return x.tensor_type.with_shape(1 if i in axes else size for i, size in enumerate(x.shape))


def _next_axes(op: Op, x: Value) -> Any:
    return op.again(x, axis=tuple(axis + 1 for axis in op.axis))


@primitive()
def sum(x: Value, axis: Axes = -1) -> TensorType:
    """The sum along an axis or a tuple of axes. Integers keep their dtype, and wrap."""
    promotion.check_dtype(x, NUMBERS | COMPLEX)
    return _reduced(x, axis)


sum.transpose(lambda op, g: [broadcast_to(g, op.operands[0].shape)])
sum.batch(_next_axes)


@primitive()
def reduce_max(x: Value, axis: Axes = -1) -> TensorType:
    """The largest element along some axes. NaN wins; with no elements, the lowest value."""
    promotion.check_dtype(x, REALS)
    return _reduced(x, axis)


@primitive()
def reduce_min(x: Value, axis: Axes = -1) -> TensorType:
    """The smallest element along some axes. NaN wins; with no elements, the highest value."""
    promotion.check_dtype(x, REALS)
    return _reduced(x, axis)


@primitive()
def reduce_product(x: Value, axis: Axes = -1) -> TensorType:
    """The product along some axes. It has no derivative, unlike `prod`."""
    promotion.check_dtype(x, NUMBERS)
    return _reduced(x, axis)


reduce_product.batch(_next_axes)


def _shared_among_ties(op: Op, d: Value) -> Value:
    (x,) = op.operands
    chosen = x == op.result
    return div(where(chosen, d, 0), sum(cast(chosen, d.dtype), op.axis))


for _extreme in (reduce_max, reduce_min):
    _extreme.jvp(lambda op, t: convert(sum(_shared_among_ties(op, widen(t)), op.axis), t.dtype))
    _extreme.vjp(lambda op, g: [convert(_shared_among_ties(op, widen(g)), g.dtype)])
    _extreme.batch(_next_axes)


def _either(
    pairwise: Callable[..., Value], reduce: Callable[..., Value], x: Any, y: Any, axis: Any
) -> Value:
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
    return _either(maximum, reduce_max, x, y, axis)


@wrapper
def min(x: Any, y: Any = None, /, axis: Any = ...) -> Value:
    """The smaller of `x` and `y`, or without `y` the smallest along `axis` (default: the last)."""
    return _either(minimum, reduce_min, x, y, axis)


@composite()
def mean(x: Value, axis: Axes = -1) -> Value:
    """The mean along an axis or a tuple of axes. Integers keep their dtype, and truncate."""
    promotion.check_dtype(x, NUMBERS | COMPLEX)
    count = dims.product(x.shape[i] for i in axis)
    if x.dtype.is_inexact():
        return convert(sum(widen(x), axis) / count, x.dtype)
    # Whole parts and remainders are summed apart, so that large integers do not overflow.
    wide = convert(x, DType.uint64 if x.dtype is DType.uint64 else DType.int64)
    rest = sum(wide % count, axis)
    floor = sum(wide // count, axis) + rest // count
    return convert(where((floor < 0) & (rest % count != 0), floor + 1, floor), x.dtype)


@composite(name="var")
def var_op(x: Value, axis: Axes = -1, correction: Number = 1) -> Value:
    """The squared deviations, summed and divided by their count less `correction`."""
    promotion.check_dtype(x, FLOATS)
    centered = widen(x) - mean(widen(x), axis)
    count = cast(literals.size(dims.product(x.shape[i] for i in axis)), centered.dtype)
    freedom = maximum(count - correction, 0) if correction else count
    return convert(sum(centered * centered, axis) / freedom, x.dtype)


@composite(name="std")
def std_op(x: Value, axis: Axes = -1, correction: Number = 1) -> Value:
    """The square root of `var`."""
    variance = var_op(widen(x), axis, correction)
    root = sqrt(where(variance == 0, 1, variance))
    return convert(where(variance == 0, 0, root), x.dtype)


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
    return reduce_max(convert(x, DType.bool), axis)


@composite()
def all(x: Value, axis: Axes = -1) -> Value:
    """Whether no element along the axes is zero. With no elements it is true."""
    return reduce_min(convert(x, DType.bool), axis)


def _first(x: Value, best: Value, axes: tuple[int, ...]) -> Value:
    """The first position that holds `best`; along several axes, as if they were flattened."""
    position = full(x.shape, 0, DType.int64)
    for axis in axes:
        position = position * x.shape[axis] + iota(x.shape, axis)
    last = dims.maximum(dims.product(x.shape[axis] for axis in axes) - 1, 0)
    found = reduce_min(where((x == best) | (x != x), position, last), axes)
    may_be_empty = builtins.any(x.shape[i] == 0 or not isinstance(x.shape[i], int) for i in axes)
    return minimum(found, last) if may_be_empty else found


@composite()
def argmax(x: Value, axis: Axes = -1) -> Value:
    """The position of the largest element, as i64. The first wins a tie, and NaN wins."""
    return _first(x, reduce_max(x, axis), axis)


@composite()
def argmin(x: Value, axis: Axes = -1) -> Value:
    """The position of the smallest element, as i64. The first wins a tie, and NaN wins."""
    return _first(x, reduce_min(x, axis), axis)


@broadcast_op.transpose
def _(op: Op, g: Value) -> list[Value]:
    (x,) = op.operands
    padded = (1,) * (g.rank - x.rank) + x.shape
    repeated = [axis for axis, size in enumerate(padded) if size != g.shape[axis]]
    return [reshape(sum(g, repeated) if repeated else g, x.shape)]
