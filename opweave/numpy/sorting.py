"""Sorting, searching and sets. NaN sorts last, and every sort is stable."""

import math
from typing import Any, Literal, NamedTuple

from opweave.dsl import DType, Value, ops
from opweave.errors import ArgumentError, ShapeError
from opweave.numpy.arguments import INT, common_dtype, operand
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import full, positions, zeros
from opweave.numpy.data_types import cast
from opweave.numpy.eager import as_one_op, run
from opweave.numpy.elementwise import isnan, minimum, where
from opweave.numpy.indexing import flat_or_along, flatnonzero, take, take_along_axis
from opweave.numpy.joining import concat
from opweave.numpy.reductions import any, cumsum
from opweave.numpy.views import moveaxis, ravel, reshaped

__all__ = [
    "argpartition", "argsort", "digitize", "intersect1d", "isin", "lexsort", "partition",
    "searchsorted", "setdiff1d", "sort", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


@as_one_op
def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    kind: Any = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> ndarray:
    x, along = flat_or_along(x, axis)
    if x.dtype.kind == "c":
        return lexsort([-x.imag, -x.real] if descending else [x.imag, x.real], along)
    return run(lambda x: ops.sort(x, along, bool(descending))[1], x)


@as_one_op
def sort(
    x: Any,
    /,
    axis: int | None = -1,
    kind: Any = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> ndarray:
    x, along = flat_or_along(x, axis)
    return take_along_axis(x, argsort(x, along, descending=descending), along)


def lexsort(keys: Any, axis: int = -1) -> ndarray:
    """The order by the last key, then by the one before it, and so on."""
    first, *others = keys
    order = argsort(first, axis)
    for key in others:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def partition(a: Any, kth: Any, axis: int | None = -1) -> ndarray:
    """A whole sort, which is one of the partitions."""
    return sort(a, axis)


def argpartition(a: Any, kth: Any, axis: int | None = -1) -> ndarray:
    return argsort(a, axis)


def _search(rising: Value, wanted: Value, is_right: bool) -> Value:
    """Bisects for all at once. The answer lies from `low` to `low + length`."""
    (count,) = rising.shape

    def goes_before(position: Value) -> Value:
        x = ops.gather(
            ops.pad(rising, [0, 1]) if not isinstance(count, int) or not count else rising,
            position,
            0,
        )
        return (
            (x <= wanted) | (wanted != wanted)
            if is_right
            else (x < wanted) | ((wanted != wanted) & (x == x))
        )

    def halve(length: Value, low: Value) -> list[Value]:
        middle = low + (length >> 1)
        return [length - (length >> 1), ops.where(goes_before(middle), middle, low)]

    start = [ops.full([], count, DType.int64), ops.zeros(wanted.shape, DType.int64)]
    length, low = ops.while_loop(start, lambda length, _: length > 1, halve)
    return low + ops.cast(goes_before(low), DType.int64) * length


def searchsorted(
    x1: Any, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> ndarray:
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right', not {side!r}")
    if (rising := operand(x1 if sorter is None else take(x1, sorter))).ndim != 1:
        raise ShapeError(f"the sorted array must have one axis, not {rising.ndim}")
    dtype, is_right = common_dtype([rising, wanted := operand(x2)]), side == "right"
    found = run(
        lambda a, v: _search(a, v, is_right), cast(rising, dtype), cast(ravel(wanted), dtype)
    )
    return reshaped(found, wanted.shape)


def digitize(x: Any, bins: Any, right: bool = False) -> ndarray:
    edges, side = operand(bins), "left" if right else "right"
    falling = edges.size - searchsorted(edges[::-1], x, side)  # type: ignore[arg-type]
    return where(any(edges[:1] > edges[-1:]), falling, searchsorted(edges, x, side))  # type: ignore[arg-type]


def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> ndarray:
    x, rising = operand(element), sort(test_elements, None)
    if rising.size == 0:
        return full(x.shape, bool(invert))
    is_there = rising[minimum(searchsorted(rising, x), rising.size - 1)] == x
    return ~is_there if invert else is_there


class UniqueAllResult(NamedTuple):
    values: ndarray
    indices: ndarray
    inverse_indices: ndarray
    counts: ndarray


class UniqueCountsResult(NamedTuple):
    values: ndarray
    counts: ndarray


class UniqueInverseResult(NamedTuple):
    values: ndarray
    inverse_indices: ndarray


def _unique_rows(rows: ndarray, equal_nan: bool) -> UniqueAllResult:
    count, width = rows.shape
    order = lexsort(rows.T[::-1]) if width != 0 else positions(count)
    ordered = rows[order]
    before = ordered[positions(count) - 1]
    differs = (
        (ordered != before) & ~(isnan(ordered) & isnan(before)) if equal_nan else ordered != before
    )
    is_first = any(differs, 1) | (positions(count) == 0)
    starts, group = flatnonzero(is_first), cumsum(is_first) - 1
    counts = zeros(starts.shape, INT).at[group].add(1)
    return UniqueAllResult(
        ordered[starts], order[starts], zeros(count, INT).at[order].set(group), counts
    )


def _unique(x: Any, equal_nan: bool) -> UniqueAllResult:
    x = operand(x)
    values, indices, inverse, counts = _unique_rows(reshaped(x, [x.size, 1]), equal_nan)
    return UniqueAllResult(values[:, 0].copy(), indices, reshaped(inverse, x.shape), counts)


def unique_all(x: Any, /) -> UniqueAllResult:
    return _unique(x, equal_nan=False)


def unique_counts(x: Any, /) -> UniqueCountsResult:
    return UniqueCountsResult(*unique_all(x)[::3])


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    return UniqueInverseResult(*unique_all(x)[::2])


def unique_values(x: Any, /) -> ndarray:
    return unique_all(x).values


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    if axis is None:
        values, *others = _unique(ar, equal_nan)
    else:
        x = moveaxis(ar, axis, 0)
        rows, *others = _unique_rows(reshaped(x, [x.shape[0], math.prod(x.shape[1:])]), False)
        values = moveaxis(reshaped(rows, [rows.shape[0], *x.shape[1:]]), 0, axis)
    wanted = [
        x
        for x, want in zip(others, (return_index, return_inverse, return_counts), strict=True)
        if want
    ]
    return (values, *wanted) if wanted else values


def union1d(ar1: Any, ar2: Any) -> ndarray:
    return _unique(concat([ar1, ar2], None), equal_nan=True).values


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> ndarray:
    values = cast(unique(ar1), common_dtype([operand(ar1), operand(ar2)]))
    return values[isin(values, ar2)]


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> ndarray:
    values = ravel(ar1) if assume_unique else unique(ar1)
    return values[isin(values, ar2, invert=True)]
