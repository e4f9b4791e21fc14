"""Regular patterns of a tensor's elements: bands, tiles, runs and pairs."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axis, DimParameter, normalize_axis
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.indexing.gathers import as_positions, gather, put
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.reductions import reduce_min
from opweave.dialect.ops.reduce.scans import cumsum
from opweave.dialect.ops.shape.checks import bind_dim, check_op, require
from opweave.dialect.ops.shape.creation import full, zeros_like
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.slicing import narrow
from opweave.dialect.ops.shape.views import broadcast_to, flatten, rebind, reshape, unsqueeze
from opweave.dims import Dim, DimLike
from opweave.dtypes import INTEGERS, DType
from opweave.errors import ArgumentError, ShapeError

# Inside the dialect, `ops.repeat` is a loop, so `dsl.ops` imports this one itself.
__all__ = [
    "as_interleaved_complex", "band_part", "expand", "repeat_interleave", "tile", "tril", "triu",
]  # fmt: skip


@composite()
def as_interleaved_complex(x: Value) -> Value:
    """`x` with its last axis split into (real, imaginary) pairs, as `[..., n / 2, 2]`."""
    if not x.rank:
        raise ShapeError(f"{x.type} has no axis to split into pairs")
    *outer, length = x.shape
    require(-(length % 2), f"the last axis of {x.type} must have an even size")
    return reshape(x, [*outer, length // 2, 2])


@composite()
def band_part(
    x: Value, num_lower: int | None = None, num_upper: int | None = None, exclude: bool = False
) -> Value:
    """Each matrix in the last two axes, with zeros outside a band around its diagonal.

    The band has `num_lower` diagonals below the main one and `num_upper` above; None or -1 takes
    a whole triangle. With `exclude`, the band is zeroed instead.
    """
    if x.rank < 2:
        raise ShapeError(f"needs a matrix or a batch of them, not {x.type}")
    row, column = iota(x.shape, -2), iota(x.shape, -1)
    inside = full(x.shape, True, DType.bool)
    sides = [("num_lower", num_lower, row - column), ("num_upper", num_upper, column - row)]
    for name, width, distance in sides:
        if width is None or width == -1:
            continue
        if width < 0:
            raise ArgumentError(f"{name} must be at least 0, or -1 or None for all, not {width}")
        inside = inside & (distance <= width)
    zeros = zeros_like(x)
    return where(inside, *((zeros, x) if exclude else (x, zeros)))


def _above_diagonal(x: Value) -> Value:
    if x.rank < 2:
        raise ShapeError(f"needs a matrix or a batch of them, not {x.type}")
    return iota(x.shape, -1) - iota(x.shape, -2)


@composite()
def tril(x: Value, diagonal: DimParameter = 0) -> Value:
    """Each matrix with zeros above a diagonal. Diagonals count upward from the main one."""
    return where(_above_diagonal(x) <= diagonal, x, zeros_like(x))


@composite()
def triu(x: Value, diagonal: DimParameter = 0) -> Value:
    """Each matrix with zeros below a diagonal. Diagonals count upward from the main one."""
    return where(_above_diagonal(x) >= diagonal, x, zeros_like(x))


@wrapper
def expand(x: Any, shape: Sequence[DimLike]) -> Value:
    """`broadcast_to`, where a size of -1 keeps that axis of `x` as it is."""
    x, sizes = promotion.as_value(x), Shape(shape)
    new = len(sizes) - x.rank
    if new < 0 or -1 in sizes[:new]:
        raise ShapeError(f"cannot expand {x.type} to {sizes}")
    kept = [old if size == -1 else size for old, size in zip(x.shape, sizes[new:], strict=True)]
    return broadcast_to(x, [*sizes[:new], *kept])


@composite()
def tile(x: Value, repeats: Shape) -> Value:
    """`x` laid end to end `repeats[i]` times along each axis `i`."""
    if len(repeats) != x.rank:
        raise ShapeError(f"{x.type} needs one count for each of its axes, not {repeats}")
    for axis, count in enumerate(repeats):
        require(count, f"a count cannot be negative, as in {repeats}")
        x = _repeated(x, axis, count, whole=True)
    return x


@wrapper
def repeat(x: Any, repeats: Sequence[DimLike]) -> Value:
    """`tile`, where counts beyond the rank of `x` make new axes at the front."""
    x, counts = promotion.as_value(x), Shape(repeats)
    return tile(reshape(x, [*[1] * (len(counts) - x.rank), *x.shape]), counts)


def _repeated(x: Value, axis: int, count: dims.Size, whole: bool) -> Value:
    """`count` copies along `axis`: of the whole axis, or else of each of its positions."""
    if count == 1:
        return x
    split = unsqueeze(x, new_axis := axis if whole else axis + 1)
    copies = broadcast_to(split, split.shape.replace(new_axis, count))
    return reshape(copies, x.shape.replace(axis, x.shape[axis] * count))


@composite(name="repeat_interleave")
def _repeat_evenly(x: Value, repeats: DimParameter, axis: Axis) -> Value:
    """Each position of `axis`, `repeats` times in a row."""
    require(repeats, f"repeats cannot be negative, but is {repeats}")
    return _repeated(x, axis, repeats, whole=False)


@composite(name="repeat_runs")
def _repeat_runs(x: Value, repeats: Value, axis: Axis, out_dim: DimParameter) -> Value:
    """Each position `i` of `axis`, `repeats[i]` times in a row."""
    promotion.check_dtype(repeats, INTEGERS, "repeats")
    length = x.shape[axis]
    if repeats.rank > 1 or not all(n == 1 or promotion.same_size(n, length) for n in repeats.shape):
        raise ShapeError(
            f"repeats is {repeats.type}, but must hold one count, "
            f"or one for each position of axis {axis} of {x.type}"
        )
    counts = promotion.conform(as_positions(repeats), [length])
    check_op(reshape(reduce_min(counts), []) >= 0, "repeats cannot be negative")
    message = f"out_dim is {out_dim}, which is not the sum of the repeats"
    bind_dim(reshape(reductions.sum(counts), []), out_dim, message)
    # A position of the result comes from the run after all those that have ended by then.
    none, ones = full([out_dim + 1], 0, DType.int64), full([length], 1, DType.int64)
    endings = put(none, ones, [cumsum(counts)], accumulate=True)
    return gather(x, narrow(cumsum(endings), 0, 0, out_dim), axis)


def _with_out_dim(x: Value, axis: int, out_dim: DimLike | None) -> Value:
    """`x`, whose size along `axis` is already known, under the user's name for it."""
    if out_dim is None:
        return x
    message = f"out_dim is {out_dim}, but the repeated axis has size {x.shape[axis]}"
    return rebind(x, x.shape.replace(axis, dims.as_size(out_dim)), message)


@wrapper
def repeat_interleave(
    x: Any, repeats: Any, axis: int | None = None, out_dim: DimLike | None = None
) -> Value:
    """Each position of `axis` repeated in a row, as `np.repeat`. Without `axis`, `x` is flattened.

    `repeats` is one count, or a tensor with a count for each position. A traced tensor needs
    `out_dim`, which names or states the new size of the axis.
    """
    x = promotion.as_value(x)
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.rank))
    if isinstance(repeats, numbers.Integral | Dim):
        return _with_out_dim(_repeat_evenly(x, repeats, axis), axis, out_dim)
    counts = promotion.as_value(repeats)
    promotion.check_dtype(counts, INTEGERS, "repeats")
    if isinstance(repeats, list | tuple | np.ndarray):
        known = [int(count) for count in np.ravel(repeats)]
        if min(known, default=0) < 0:
            raise ShapeError(f"repeats cannot be negative, but holds {min(known)}")
        total = known[0] * x.shape[axis] if len(known) == 1 else sum(known)
        return _with_out_dim(_repeat_runs(x, counts, axis, total), axis, out_dim)
    if out_dim is None:
        raise ArgumentError("repeats that are traced values need out_dim, to name the new size")
    return _repeat_runs(x, counts, axis, out_dim)
