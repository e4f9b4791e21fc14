"""Evenly spaced numbers, and the window that is made from them."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave import dims
from opweave.devices import DeviceRef
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.arithmetic import cast, convert, maximum, minimum
from opweave.dialect.ops.math.elementary import sin
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape.checks import bind_dim, check_op, require, require_equal
from opweave.dialect.ops.shape.creation import placed
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dims import DimLike
from opweave.dtypes import FLOATS, NUMBERS, DType, as_dtype, integer_range
from opweave.errors import ArgumentError

__all__ = ["hann_window", "range"]


@composite(name="range")
def _range(start: Value, step: Value, length: DimParameter) -> Value:
    """`length` numbers, from `start` and `step` apart."""
    wide = DType.float64 if start.dtype.is_float() else DType.int64
    return convert(start, wide) + convert(iota([length], 0), wide) * convert(step, wide)


@wrapper
def range(
    start: Any,
    stop: Any,
    step: Any = 1,
    out_dim: DimLike | None = None,
    *,
    dtype: DType = DType.int64,
    device: DeviceRef | None = None,
) -> Value:
    """The numbers from `start` up to but without `stop`, `step` apart.

    Bounds that are traced values need `out_dim`, which names or states the length.
    """
    promotion.check_dtype(TensorType(dtype := as_dtype(dtype), []), NUMBERS, "the result")
    wide = DType.float64 if dtype.is_float() else DType.int64
    bounds = [dims.as_size(x) if isinstance(x, str) else x for x in (start, stop, step)]
    length = _range_length(*bounds)
    if length is None and out_dim is None:
        raise ArgumentError("bounds that are traced values need out_dim, to name the length")
    with graph.changed(device=placed(device)):
        start, stop, step = (convert(promotion.as_value(x, wide), wide) for x in bounds)
        for bound in (start, stop, step):
            promotion.check_rank(bound, 0, "a bound")
        wanted = length if out_dim is None else dims.as_size(out_dim)
        assert wanted is not None
        message = f"out_dim is {wanted}, which is not the length of the range"
        if length is not None and (wanted == length or not dims.symbol_name(wanted)):
            require_equal(length, wanted, message)
        else:
            check_op(step != 0, "the step of a range cannot be 0")
            count = cast(maximum(-((start - stop) // step), 0), DType.int64)
            bind_dim(count if length is None else size(length), wanted, message)
        _check_range_fits(bounds, wanted, dtype)
        return convert(_range(start, step, wanted), dtype)


def _check_range_fits(bounds: Sequence[Any], length: dims.Size, dtype: DType) -> None:
    """Raises unless the first and the last number of a range of integers fit `dtype`."""
    start, _, step = bounds
    low, high = integer_range(dtype)
    if dtype is DType.int64 or low < -(2**63):
        return
    message, high = f"the range does not fit {dtype}", min(high, 2**63 - 1)
    if all(isinstance(x, int | np.integer | dims.Dim) for x in (start, step)):
        for end in map(dims.as_size, (start, start + (length - 1) * step)):
            require(end - low, message, "dtype", unless_zero=length)
            require(high - end, message, "dtype", unless_zero=length)
    elif dtype.is_integral():
        first, by = (cast(x, DType.int64) for x in (start, step))
        last = first + by * (length - 1)
        fits = (minimum(first, last) >= low) & (maximum(first, last) <= high)
        check_op(fits | (size(length) == 0), message, "dtype")


def _range_length(start: Any, stop: Any, step: Any) -> dims.Size | None:
    if not all(isinstance(x, int | float | np.number | dims.Dim) for x in (start, stop, step)):
        return None
    if step == 0:
        raise ArgumentError("the step of a range cannot be 0")
    if all(isinstance(x, int | np.integer | dims.Dim) for x in (start, stop, step)):
        if isinstance(step, dims.Dim):
            return None
        return dims.maximum(-((dims.as_size(start) - dims.as_size(stop)) // int(step)), 0)
    if any(isinstance(x, dims.Dim) for x in (start, stop, step)):
        return None
    if not math.isfinite(count := (stop - start) / step):
        raise ArgumentError(f"a range from {start} to {stop} by {step} has no end")
    return builtins.max(math.ceil(count), 0)


@composite(name="hann_window")
def _hann_window(length: DimParameter, periodic: bool, dtype: DType, device: DeviceRef) -> Value:
    """A Hann window."""
    promotion.check_dtype(TensorType(dtype, [length]), FLOATS, "the window")
    with graph.changed(device=device):
        period = cast(size(length if periodic else length - 1), DType.float64)
        wave = sin(cast(iota([length], 0), DType.float64) * math.pi / period)
        return convert(where(size(length) == 1, 1.0, wave * wave), dtype)


@wrapper
def hann_window(
    window_length: DimLike,
    device: DeviceRef | None = None,
    periodic: bool = True,
    dtype: DType = DType.float32,
) -> Value:
    """A Hann window. A periodic one is the symmetric one of `window_length + 1`, less its end."""
    return _hann_window(window_length, periodic, dtype, placed(device))
