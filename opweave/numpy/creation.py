"""Functions that make arrays. The default dtypes are float64, int64 and complex128."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from opweave.dsl import Dim, ops
from opweave.errors import ArgumentError, ShapeError
from opweave.numpy import elementwise
from opweave.numpy.arguments import (
    FLOAT,
    INT,
    as_dtype,
    as_inexact,
    as_shape,
    common_dtype,
    converted,
    fitted,
    is_inexact,
    operand,
    operands,
)  # fmt: skip
from opweave.numpy.arrays import check_device, ndarray, wrap
from opweave.numpy.data_types import astype, cast
from opweave.numpy.eager import run
from opweave.numpy.elementwise import where
from opweave.numpy.views import broadcast_arrays, broadcast_to, moveaxis, owned, reshaped

__all__ = [
    "arange", "array", "asarray", "ascontiguousarray", "empty", "empty_like", "eye", "from_dlpack",
    "fromfunction", "full", "full_like", "geomspace", "identity", "linspace", "logspace",
    "meshgrid", "ones", "ones_like", "tri", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> ndarray:
    """An array of numbers, nested lists, another library's array or a graph's traced value.

    Another library's array is copied, unless `copy` is False.
    """
    check_device(device)
    wanted = None if dtype is None else as_dtype(dtype)
    x = operand(obj, wanted) if copy is False or wanted is not None else owned(obj)
    if wanted is not None and wanted != x.dtype:
        if copy is False:
            raise ArgumentError(f"unable to avoid a copy while converting {x.dtype} to {wanted}")
        return astype(fitted(x, wanted), wanted)
    if copy is False and x is not obj and isinstance(x._data, np.ndarray):
        if not hasattr(obj, "__dlpack__") or (
            x.size and not np.shares_memory(x._data, np.from_dlpack(obj))
        ):
            raise ArgumentError("unable to avoid a copy while making an array as requested")
        return x
    x = (
        x
        if wanted is None or x is obj
        else wrap(x._data.copy())
        if isinstance(x._data, np.ndarray)
        else x
    )
    return wrap(x._data) if x._is_weak else x.copy() if copy and x is obj else x


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> ndarray:
    """`asarray`, which by default copies."""
    x = asarray(object, dtype, copy=copy)
    return reshaped(x, (1,) * (ndmin - x.ndim) + x.shape) if ndmin > x.ndim else x


def ascontiguousarray(a: Any, dtype: Any = None) -> ndarray:
    x = asarray(a, dtype)
    return array(x, copy=not x._is_dense or None, ndmin=1)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> ndarray:
    """An array that shares the memory of `x` if it can. An assignment to it does not reach `x`."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"a {type(x).__name__} has no __dlpack__")
    check_device(device)
    return operand(x) if copy is None else asarray(x, copy=copy)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> ndarray:
    return broadcast_to(asarray(fill_value, dtype, device=device), shape)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> ndarray:
    return full(shape, 0, FLOAT if dtype is None else dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> ndarray:
    return full(shape, 1, FLOAT if dtype is None else dtype, device=device)


def full_like(
    x: Any, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> ndarray:
    x = operand(x)
    return full(
        x.shape if shape is None else shape,
        fill_value,
        x.dtype if dtype is None else dtype,
        device=device,
    )


def zeros_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> ndarray:
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> ndarray:
    return full_like(x, 1, dtype, shape=shape, device=device)


empty, empty_like = zeros, zeros_like  # No result shows memory that nothing wrote.


def positions(count: Any) -> ndarray:
    return run(lambda n: ops.arange(n), sizes=as_shape(count))


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> ndarray:
    """The numbers from `start` up to but without `stop`. In a graph the bounds must be static."""
    check_device(device)
    bounds = (0, start, step) if stop is None else (start, stop, 1 if step is None else step)
    start, stop, step = (x if type(x) in (int, float, Dim) else operand(x).item() for x in bounds)
    if step == 0:
        raise ArgumentError("the step of a range cannot be 0")
    is_whole = float not in map(type, (start, stop, step))
    wanted = as_dtype(dtype) if dtype is not None else INT if is_whole else FLOAT
    if Dim in (type(start), type(stop)):
        return cast(wrap(ops.arange(start, stop, step)), wanted)
    if not (is_whole or math.isfinite((stop - start) / step)):
        raise ArgumentError(f"a range from {start} to {stop} by {step} has no end")
    count = max(-((start - stop) // step) if is_whole else math.ceil((stop - start) / step), 0)
    if is_whole and not is_inexact(wanted):  # Steps wrap, and the ends must fit.
        operand([start, start + (count - 1) * step][:count], wanted)
        first, by = (operand((x + 2**63) % 2**64 - 2**63) for x in (start, step))
    else:
        first, by = operand(float(start)), operand(float(step))
    return run(
        lambda first, by, n: converted(first + ops.cast(ops.arange(n), first.dtype) * by, wanted),
        *(first, by),
        sizes=[count],
    )


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    check_device(device)
    (count,), natural = as_shape(num), as_inexact(common_dtype(operands((start, stop))))
    first, last = broadcast_arrays(
        *(cast(x, np.promote_types(natural, FLOAT)) for x in (start, stop))
    )
    steps, at = count - bool(endpoint), reshaped(positions(count), [count, *[1] * first.ndim])
    step = (last - first) / (steps if steps != 0 else 1)
    found = where(at == 0, first, where(at == steps, last, first + at * step))
    wanted = natural if dtype is None else as_dtype(dtype)
    found = moveaxis(
        cast(found if is_inexact(wanted) else elementwise.floor(found), wanted), 0, axis
    )
    return (found, step if steps != 0 else step * math.nan) if retstep else found


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> ndarray:
    return asarray(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> ndarray:
    first, last = broadcast_arrays(start, stop)
    found = first * (last / first) ** reshaped(
        linspace(0, 1, num, endpoint), [num, *[1] * first.ndim]
    )
    found = found.at[-1].set(last) if endpoint and num > 1 else found
    return moveaxis(asarray(found, dtype), 0, axis)


def _above_diagonal(rows: Any, columns: Any) -> ndarray:
    return positions(columns) - reshaped(positions(rows), [rows, 1])


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> ndarray:
    check_device(device)
    wanted = FLOAT if dtype is None else as_dtype(dtype)
    return run(
        lambda k, m, n: converted(ops.arange(n) == ops.unsqueeze(ops.arange(m), 1) + k, wanted),
        operand(k, INT),
        sizes=as_shape([n_rows, n_rows if n_cols is None else n_cols]),
    )


def identity(n: int, dtype: Any = None) -> ndarray:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = FLOAT) -> ndarray:  # noqa: N803
    return astype(_above_diagonal(N, N if M is None else M) <= k, dtype, copy=False)


def _triangle(x: Any, k: int, keeps: Callable[..., Any]) -> ndarray:
    if not (x := operand(x)).ndim:
        raise ShapeError("a triangle needs an array with at least one axis")

    def triangle(x: Any, k: Any) -> Any:
        rows, columns = (ops.arange(n) for n in x.shape[-2:])
        return ops.where(keeps(columns, ops.unsqueeze(rows, 1) + k), x, ops.zeros_like(x))

    return run(triangle, broadcast_to(x, x.shape * 2) if x.ndim == 1 else x, operand(k, INT))


def tril(x: Any, /, k: int = 0) -> ndarray:
    return _triangle(x, k, ops.le)


def triu(x: Any, /, k: int = 0) -> ndarray:
    return _triangle(x, k, ops.ge)


def meshgrid(*arrays: Any, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ArgumentError("valid values for indexing are 'xy' and 'ij'")
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][::-1] if indexing == "xy" else axes[:2]
    lines = [
        reshaped(x, [x.size if i == axis else 1 for i in range(len(arrays))])
        for x, axis in zip(map(owned, arrays), axes, strict=True)
    ]
    return lines if sparse else broadcast_arrays(*lines)


def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = FLOAT, **kwargs: Any
) -> Any:
    return function(
        *meshgrid(*(arange(n, dtype=dtype) for n in as_shape(shape)), indexing="ij"), **kwargs
    )
