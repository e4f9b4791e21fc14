"""The vocabulary of the algorithms, for tensors of `[..., rows, columns, lanes]`.

Each lane is a matrix of its own, and a lone matrix has one lane. Nothing here drops an axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave import dims
from opweave.dialect.core.cloning import fresh_dim
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.control.flow import cond, repeat
from opweave.dialect.ops.control.regions import barrier
from opweave.dialect.ops.indexing.gathers import put, take
from opweave.dialect.ops.linalg.contractions import contract
from opweave.dialect.ops.math.arithmetic import bitcast, convert, maximum
from opweave.dialect.ops.math.complex_numbers import complex_op
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.checks import bind_dim
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dialect.ops.shape.slicing import slice_op, update_slice
from opweave.dialect.ops.shape.views import broadcast_to, reshape, transpose
from opweave.dims import Size
from opweave.dtypes import DType

ROWS, COLUMNS = -3, -2
Step = Callable[..., Sequence[Value]]


class Cut:
    """`Cut(x)[k:, j]` is a box of each matrix. Its bounds are sizes, and lie within the axes."""

    def __init__(self, x: Value) -> None:
        self.x = x

    def __getitem__(self, index: tuple[Any, Any]) -> Value:
        starts, counts = [0] * self.x.rank, list(self.x.shape)
        for axis, part in zip((ROWS, COLUMNS), index, strict=True):
            start, stop = (part.start, part.stop) if isinstance(part, slice) else (part, part + 1)
            starts[axis] = 0 if start is None else start
            counts[axis] = (counts[axis] if stop is None else stop) - starts[axis]
        return slice_op(self.x, starts, [1] * self.x.rank, counts)


def stored(x: Value, box: Value, row: Size, column: Size) -> Value:
    """`x` with a box replaced, from this row and column on."""
    starts = [*[0] * (x.rank - 3), row, column, 0]
    return update_slice(x, box, [*map(size, starts)], [1] * x.rank)


def computed(x: Value) -> Value:
    """`x` in memory of its own, so that a store of it need not first copy what it was made from."""
    return barrier(x, [])


def sides(x: Value) -> tuple[Size, Size]:
    return x.shape[ROWS], x.shape[COLUMNS]


def shaped(x: Value, rows: Size, columns: Size) -> list[Size]:
    """The shape of other matrices in the lanes of `x`."""
    return [*x.shape[:ROWS], rows, columns, x.shape[-1]]


def row_numbers(x: Value) -> Value:
    return iota([x.shape[ROWS], 1, 1], 0)


def column_numbers(x: Value) -> Value:
    return iota([x.shape[COLUMNS], 1], 0)


def turned(x: Value) -> Value:
    return transpose(x, ROWS, COLUMNS)


def identity(like: Value, rows: Size, columns: Size) -> Value:
    shape = shaped(like, rows, columns)
    return convert(iota(shape, ROWS) == iota(shape, COLUMNS), like.dtype)


def places(shape: Sequence[Size], rows: Value | None, columns: Value | None) -> list[Value]:
    """Indices into matrices, which walk the axis that is not given."""
    found = [iota(shape, axis) for axis in range(len(shape))]
    for axis, given in ((ROWS, rows), (COLUMNS, columns)):
        found[axis] = found[axis] if given is None else broadcast_to(given, shape)
    return found


def rows_at(x: Value, rows: Value) -> Value:
    """The rows of `x` that a column of positions names."""
    return take(x, places(shaped(x, rows.shape[ROWS], x.shape[COLUMNS]), rows, None))


def columns_at(x: Value, columns: Value) -> Value:
    """The columns of `x` that a row of positions names."""
    return take(x, places(shaped(x, x.shape[ROWS], columns.shape[COLUMNS]), None, columns))


def diagonal(x: Value) -> Value:
    """As a column."""
    shape = shaped(x, dims.minimum(*sides(x)), 1)
    return take(x, places(shape, None, iota(shape, ROWS)))


def inverse_order(order: Value) -> Value:
    """The column of positions that undoes another."""
    return put(
        order, row_numbers(order).broadcast_to(order.shape), places(order.shape, order, None)
    )


def rising(values: Value, rows: Value) -> list[Value]:
    """Puts a column of eigenvalues in order, and makes columns of their eigenvectors."""
    own, others = row_numbers(values), turned(values)
    comes_after = (others < values) | ((others == values) & (turned(own) < own))
    rank = reductions.sum(convert(comes_after, DType.int64), COLUMNS)
    order = inverse_order(rank)
    return [rows_at(values, order), turned(rows_at(rows, order))]


def product(a: Value, b: Value, subscripts: str = "mk,kn->mn") -> Value:
    """That of two lone matrices."""
    found = contract(reshape(a, sides(a)), reshape(b, sides(b)), subscripts)
    return reshape(found, [*found.shape, 1])


def squared(x: Value) -> Value:
    """The square of each magnitude."""
    return x.real * x.real + x.imag * x.imag if x.dtype.is_complex() else x * x


def rough_size(x: Value) -> Value:
    """The magnitude, to within a factor of the root of 2. LAPACK picks pivots by it."""
    return abs(x.real) + abs(x.imag) if x.dtype.is_complex() else abs(x)


def precision(x: Value) -> float:
    return float(np.finfo(x.dtype.to_numpy()).eps)


def scale_of(x: Value, axes: Any = (ROWS, COLUMNS)) -> Value:
    """The largest magnitude, rounded down to a power of two, so that dividing by it is exact.

    It is infinite if some element is not finite.
    """
    limits = np.finfo(x.dtype.to_numpy())
    largest = maximum(reductions.reduce_max(rough_size(x), axes), float(limits.tiny))
    exponent = (2**limits.nexp - 1) << limits.nmant
    return bitcast(bitcast(largest, DType(f"i{limits.bits}")) & exponent, largest.dtype)


def spoiled(x: Value, fails: Value) -> Value:
    """`x`, with NaN all through the matrices that have failed."""
    nan = full([], math.nan, x.real.dtype)
    nan = complex_op(nan, nan) if x.dtype.is_complex() else nan
    if fails.type.size != 1 or (x.type.is_static and x.type.num_elements() <= 2**10):
        return where(fails, nan, x)
    return cond(reshape(fails, []), None, lambda: broadcast_to(nan, x.shape), lambda: x)[0]


def as_dim(count: Value, stem: str) -> Size:
    bind_dim(reshape(count, []), dim := fresh_dim(stem))
    return dim


def counted(
    trips: Size, state: Sequence[Value], step: Step, independent: bool = False
) -> list[Value]:
    """`state = step(j, *state)` in a real loop, where `j` is a size that slices can use."""
    if trips == 0 or trips == 1:
        return list(step(0, *state) if trips else state)
    return repeat(trips, state, lambda i, *values: step(as_dim(i, "step"), *values), independent)


def in_blocks(
    length: Size,
    width: int,
    state: Sequence[Value],
    step: Step,
    reverse: bool = False,
    independent: bool = False,
) -> list[Value]:
    """`state = step(start, stop, *state)` for each block of `width` positions."""
    trips = dims.ceil_divide(length, width)

    def block(number: Size, *values: Value) -> Sequence[Value]:
        start = (trips - 1 - number if reverse else number) * width
        if length % width == 0 or trips == 1:
            return step(start, start + (length if trips == 1 else width), *values)
        # Spelled so that schedules are chosen for a block that is about whole.
        missing = as_dim(size(dims.maximum(start + width - length, 0)), "missing")
        return step(start, start + width - missing, *values)

    return counted(trips, state, block, independent)
