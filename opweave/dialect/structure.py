"""Finds the constants that an op can make, which then need no memory: splats, ranges, masks."""

from typing import Any

import numpy as np

from opweave.dialect import ops
from opweave.dialect.value import Value
from opweave.dtypes import DType


def recognize(array: Any) -> Value | None:
    """Ops that make exactly `array`, or None."""
    dtype = DType.from_numpy(array.dtype)
    if not array.size:
        return ops.full(array.shape, 0, dtype)
    bits = array.view(f"u{array.itemsize}")  # Tells -0.0 from 0.0, and makes NaN equal itself.
    # A sample rules out real weights at once.
    sample = set(bits.flat[:: max(1, array.size // 61) | 1].tolist())
    if len(sample) == 1 and (bits == bits.flat[0]).all():
        return ops.broadcast_to(_element(array, 0), array.shape)
    if len(sample) <= 2 and array.ndim >= 2 and array.size == np.prod(array.shape[-2:]):
        return _triangle(array, bits.reshape(array.shape[-2:]))
    if array.size == max(array.shape) and array.dtype.kind in "iuf":
        return _range(array.ravel(), array.shape)
    return None


def _element(array: Any, position: int) -> Value:
    return ops.constant(np.array(array.flat[position], array.dtype))


def _triangle(array: Any, bits: Any) -> Value | None:
    """One value up to a diagonal, and another above it."""
    rows, columns = bits.shape
    lower = bits == bits[-1, 0]
    diagonal = int(lower[0].sum()) - 1 if lower[0, 0] else int(lower[:, 0].sum()) - rows
    if not np.array_equal(lower, np.tri(rows, columns, diagonal, dtype=bool)):
        return None
    if not (lower | (bits == bits[0, -1])).all():
        return None
    row, column = ops.iota(array.shape, -2), ops.iota(array.shape, -1)
    mask = row + diagonal >= column if diagonal else row >= column
    if array.dtype == bool:
        return mask if bits[-1, 0] else ~mask
    return ops.where(mask, _element(array, (rows - 1) * columns), _element(array, columns - 1))


def _range(values: Any, shape: tuple[int, ...]) -> Value | None:
    """Whole numbers an equal step apart."""
    start, second = values[:2].tolist()
    if not all(abs(x) < 2**31 and x == int(x) for x in (start, second)):
        return None
    start, step = int(start), int(second - start)
    with np.errstate(over="ignore"):
        if (start + step * np.arange(len(values))).astype(
            values.dtype
        ).tobytes() != values.tobytes():
            return None
    positions = ops.iota(shape, shape.index(len(values)))
    return ops.convert(positions * step + start, DType.from_numpy(values.dtype))
