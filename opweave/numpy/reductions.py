"""Reductions and running totals. Without an axis they take all of them, and they drop the axes."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.dialect.ops import require
from opweave.dsl import Value, ops
from opweave.errors import ArgumentError, DTypeError
from opweave.numpy import elementwise
from opweave.numpy.arguments import (
    BOOL,
    INT,
    Axes,
    NumpyDType,
    as_axes,
    as_dtype,
    as_inexact,
    converted,
    is_inexact,
    operand,
)  # fmt: skip
from opweave.numpy.arrays import is_tracing, ndarray
from opweave.numpy.creation import full
from opweave.numpy.data_types import cast
from opweave.numpy.eager import as_one_op, run
from opweave.numpy.elementwise import isclose, isnan, where
from opweave.numpy.indexing import flat_or_along
from opweave.numpy.joining import concat
from opweave.numpy.views import broadcast_to, reshaped

__all__ = [
    "all", "allclose", "amax", "amin", "any", "argmax", "argmin", "array_equal", "count_nonzero",
    "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "max", "mean", "min", "prod", "ptp",
    "std", "sum", "var",
]  # fmt: skip


def reduced(
    reduce: Callable[..., Value], x: ndarray, axis: Axes, keepdims: bool, dtype: NumpyDType
) -> ndarray:
    """`reduce(x, axes)` of `x` in `dtype`, where it keeps the axes."""
    axes = as_axes(axis, x.ndim)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    if len(axes) == x.ndim and not (is_tracing() and x.ndim):
        x, axes = reshaped(x, [x.size]), (0,)
    return reshaped(run(lambda x: reduce(converted(x, dtype), axes), x), shape)


def _total_dtype(x: ndarray, dtype: Any) -> NumpyDType:
    if dtype is not None:
        return as_dtype(dtype)
    return x.dtype if is_inexact(x.dtype) else np.dtype(np.uint64) if x.dtype.kind == "u" else INT


def _chosen(x: Any, mask: Any, otherwise: Any) -> ndarray:
    x = operand(x)
    return (
        x
        if mask is None or mask is True
        else where(broadcast_to(mask, x.shape), x, operand(otherwise, x.dtype))
    )


@as_one_op
def sum(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> ndarray:
    dtype = _total_dtype(x := _chosen(x, where, 0), dtype)
    found = reduced(ops.any if dtype == BOOL else ops.sum, x, axis, keepdims, dtype)
    return found if initial is None else found + cast(initial, dtype)


@as_one_op
def prod(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> ndarray:
    dtype = _total_dtype(x := _chosen(x, where, 1), dtype)
    found = reduced(ops.all if dtype == BOOL else ops.prod, x, axis, keepdims, dtype)
    return found if initial is None else found * cast(initial, dtype)


def _check_ordered(x: ndarray, axis: Axes, name: str, may_be_empty: bool = False) -> None:
    if x.dtype.kind == "c":
        raise DTypeError(f"complex numbers have no {name}")
    message = f"zero-size array to reduction operation {name} which has no identity"
    for i in () if may_be_empty else as_axes(axis, x.ndim):
        require(x.shape[i] - 1, message)


def _largest(x: Value, axes: tuple[int, ...]) -> Value:
    return ops.max(x, axis=axes)


def _smallest(x: Value, axes: tuple[int, ...]) -> Value:
    return ops.min(x, axis=axes)


def _extreme(is_max: bool, x: Any, axis: Axes, keepdims: bool, initial: Any, mask: Any) -> ndarray:
    if mask is not None and mask is not True and initial is None:
        raise ArgumentError("to use a where mask, one has to specify 'initial'")
    x = _chosen(x, mask, initial)
    _check_ordered(x, axis, "maximum" if is_max else "minimum", initial is not None)
    found = reduced(_largest if is_max else _smallest, x, axis, keepdims, x.dtype)
    pairwise = elementwise.maximum if is_max else elementwise.minimum
    return found if initial is None else pairwise(found, cast(initial, x.dtype))


@as_one_op
def max(
    x: Any, /, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> ndarray:
    return _extreme(True, x, axis, keepdims, initial, where)


@as_one_op
def min(
    x: Any, /, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> ndarray:
    return _extreme(False, x, axis, keepdims, initial, where)


amax, amin = max, min


@as_one_op
def ptp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> ndarray:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> ndarray:
    _check_ordered(x := operand(x), axis, "argmax")
    return reduced(ops.argmax, x, axis, keepdims, x.dtype)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> ndarray:
    _check_ordered(x := operand(x), axis, "argmin")
    return reduced(ops.argmin, x, axis, keepdims, x.dtype)


@as_one_op
def all(x: Any, /, axis: Axes = None, *, keepdims: bool = False, where: Any = None) -> ndarray:
    return reduced(ops.all, _chosen(x, where, 1), axis, keepdims, BOOL)


@as_one_op
def any(x: Any, /, axis: Axes = None, *, keepdims: bool = False, where: Any = None) -> ndarray:
    return reduced(ops.any, _chosen(x, where, 0), axis, keepdims, BOOL)


@as_one_op
def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> ndarray:
    return sum(cast(operand(x), BOOL), axis, keepdims=keepdims)


def _count(x: ndarray, axis: Axes, keepdims: bool, mask: Any, dtype: NumpyDType) -> Any:
    if mask is None or mask is True:
        return math.prod(x.shape[i] for i in as_axes(axis, x.ndim))
    return cast(sum(broadcast_to(mask, x.shape), axis, keepdims=keepdims), dtype)


def _summing_dtype(x: ndarray, dtype: Any) -> tuple[NumpyDType, NumpyDType]:
    """That of a mean, and the one in which its sum cannot overflow for want of range."""
    dtype = as_inexact(x.dtype) if dtype is None else as_dtype(dtype)
    return dtype, np.dtype(np.float32) if dtype.itemsize == 2 and is_inexact(dtype) else dtype


@as_one_op
def mean(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = None
) -> ndarray:
    dtype, wide = _summing_dtype(x := operand(x), dtype)
    if where is None and is_inexact(dtype):
        return reduced(ops.mean, x, axis, keepdims, dtype)
    total = sum(x, axis, wide, keepdims=keepdims, where=where)
    return cast(total / _count(x, axis, keepdims, where, wide), dtype)


@as_one_op
def var(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
    where: Any = None,
) -> ndarray:
    """The squared deviations, summed and divided by their count less `ddof` or `correction`."""
    if ddof and correction is not None:
        raise ArgumentError("ddof and correction can't be provided simultaneously")
    dtype, wide = _summing_dtype(x := operand(x), dtype)
    centered = _chosen(cast(x, wide) - mean(x, axis, wide, keepdims=True, where=where), where, 0)
    squares = centered.real**2 + centered.imag**2 if wide.kind == "c" else centered**2
    count = _count(x, axis, keepdims, where, squares.dtype) - (correction or ddof)
    freedom = (
        builtins.max(count, 0) if type(count) in (int, float) else elementwise.maximum(count, 0)
    )
    found = sum(squares, axis, keepdims=keepdims) / freedom
    return cast(found, squares.dtype if wide == dtype else dtype)


@as_one_op
def std(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
    where: Any = None,
) -> ndarray:
    options = {"ddof": ddof, "correction": correction, "keepdims": keepdims, "where": where}
    return elementwise.sqrt(var(x, axis, dtype, **options))


def _running(scan: Callable[..., Value], x: Any, axis: int | None, dtype: Any) -> ndarray:
    x, along = flat_or_along(x, axis)
    wanted = _total_dtype(x, dtype)
    wide = INT if wanted == BOOL else wanted
    return run(lambda x: converted(scan(converted(converted(x, wanted), wide), along), wanted), x)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> ndarray:
    return _running(ops.cumsum, a, axis, dtype)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> ndarray:
    return _running(ops.cumprod, a, axis, dtype)


def _cumulative(
    scan: Callable[..., Value], x: Any, axis: int | None, dtype: Any, first: int | None
) -> ndarray:
    if axis is None and operand(x).ndim > 1:
        raise ArgumentError("for arrays which have more than one dimension, axis is required")
    found, along = flat_or_along(_running(scan, x, axis, dtype), axis)
    shape = (*found.shape[:along], 1, *found.shape[along + 1 :])
    return found if first is None else concat([full(shape, first, found.dtype), found], along)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> ndarray:
    return _cumulative(ops.cumsum, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> ndarray:
    return _cumulative(ops.cumprod, x, axis, dtype, 1 if include_initial else None)


def allclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> ndarray:
    return all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> ndarray:
    a, b = operand(a1), operand(a2)
    if a.shape != b.shape:
        return operand(False)
    return all((a == b) | (isnan(a) & isnan(b)) if equal_nan else a == b)
