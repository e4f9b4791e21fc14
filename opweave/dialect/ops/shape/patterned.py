"""Finds the constants that an op can make, which then need no memory: splats, ranges, masks."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape.literals import inline, iota
from opweave.dialect.ops.shape.views import broadcast_to
from opweave.dtypes import DType

Recipe: TypeAlias = Callable[[], Value]  # It does not read the array again.


def recognize(array: Any) -> Recipe | None:
    """What emits the ops that make exactly `array`, or None."""
    shape = array.shape
    if not array.size:
        return lambda: broadcast_to(inline(np.zeros((), array.dtype)), shape)
    if array.dtype.kind == "c":
        return None
    bits = array.view(f"u{array.itemsize}")  # Tells -0.0 from 0.0, and makes NaN equal itself.
    # A sample rules out real weights at once.
    sample = set(bits.flat[:: max(1, array.size // 61) | 1].tolist())
    if len(sample) == 1 and (bits == bits.flat[0]).all():
        only = _element(array, 0)
        return lambda: broadcast_to(only(), shape)
    if len(sample) <= 2 and array.ndim >= 2 and array.size == np.prod(array.shape[-2:]):
        return _triangle(array, bits.reshape(array.shape[-2:]))
    if array.size == max(array.shape) and array.dtype.kind in "iuf":
        return _range(array.ravel(), array.shape)
    return None


def _element(array: Any, position: int) -> Recipe:
    element = np.array(array.flat[position], array.dtype)
    return lambda: inline(element)


def _triangle(array: Any, bits: Any) -> Recipe | None:
    """One value up to a diagonal, and another above it."""
    rows, columns = bits.shape
    lower = bits == bits[-1, 0]
    diagonal = int(lower[0].sum()) - 1 if lower[0, 0] else int(lower[:, 0].sum()) - rows
    if not np.array_equal(lower, np.tri(rows, columns, diagonal, dtype=bool)):
        return None
    if not (lower | (bits == bits[0, -1])).all():
        return None
    shape, is_mask, starts_true = array.shape, array.dtype == bool, bool(bits[-1, 0])
    below, above = _element(array, (rows - 1) * columns), _element(array, columns - 1)

    def triangle() -> Value:
        row, column = iota(shape, -2), iota(shape, -1)
        mask = row + diagonal >= column if diagonal else row >= column
        if is_mask:
            return mask if starts_true else ~mask
        return where(mask, below(), above())

    return triangle


def _range(values: Any, shape: tuple[int, ...]) -> Recipe | None:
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
    axis, dtype = shape.index(len(values)), DType.from_numpy(values.dtype)
    return lambda: convert(iota(shape, axis) * step + start, dtype)
