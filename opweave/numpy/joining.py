"""Joining, splitting and repeating."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.dsl import Dim, ops
from opweave.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from opweave.numpy.arguments import (
    INT,
    Axes,
    along,
    as_axis,
    as_dtype,
    as_shape,
    as_sizes,
    common_dtype,
    differ,
    operand,
)  # fmt: skip
from opweave.numpy.arrays import is_tracing, ndarray, wrap
from opweave.numpy.data_types import cast
from opweave.numpy.eager import has_contents, new_dim, own_axes, run
from opweave.numpy.views import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    broadcast_to,
    moveaxis,
    owned,
    ravel,
    reshaped,
)  # fmt: skip

__all__ = [
    "append", "apply_along_axis", "array_split", "block", "column_stack", "concat", "concatenate",
    "dstack", "hsplit", "hstack", "insert", "repeat", "roll", "split", "stack", "tile", "unstack",
    "vsplit", "vstack",
]  # fmt: skip


def _joined(arrays: Sequence[ndarray], axis: int) -> ndarray:
    """Outside a graph, two at a time, so that one kernel serves any number."""
    if is_tracing() or len(arrays) == 1:
        return run(lambda *values: ops.concat(values, axis), *arrays)
    middle, shape = len(arrays) // 2, arrays[0].shape
    a, b = (x[0] if len(x) == 1 else _joined(x, axis) for x in (arrays[:middle], arrays[middle:]))
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    rows = [reshaped(x, [outer, x.shape[axis] * inner]) for x in (a, b)]
    found = run(lambda a, b: ops.concat([a, b], 1), *rows, axes=lambda: ["ra", "rb"])
    return reshaped(found, [*shape[:axis], a.shape[axis] + b.shape[axis], *shape[axis + 1 :]])


def concat(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> ndarray:
    """The arrays joined along an axis. With `axis=None` they are flattened first."""
    parts = [operand(x) if axis is not None else ravel(x) for x in arrays]
    if not parts or not parts[0].ndim:
        raise ShapeError("need at least one array to concatenate, and none may be zero-dimensional")
    first, axis = parts[0], as_axis(axis or 0, parts[0].ndim)
    for number, x in enumerate(parts):
        others = (
            differ(a, b)
            for i, (a, b) in enumerate(zip(x.shape, first.shape, strict=False))
            if i != axis
        )
        if x.ndim != first.ndim or any(others):
            raise ShapeError(
                "all the input array dimensions except for the concatenation axis must match "
                f"exactly, but array 0 has shape {first.shape} and array {number} has {x.shape}"
            )
    dtype = common_dtype(parts) if dtype is None else as_dtype(dtype)
    return _joined([cast(x, dtype) for x in parts], axis)


concatenate = concat


def stack(arrays: Any, /, axis: int = 0, *, dtype: Any = None) -> ndarray:
    parts = [*map(operand, arrays)]
    if not parts or any(
        x.ndim != parts[0].ndim or any(map(differ, x.shape, parts[0].shape)) for x in parts
    ):
        raise ShapeError("need at least one array to stack, and all must have the same shape")
    axis = as_axis(axis, parts[0].ndim + 1)
    return concat(
        [reshaped(x, [*x.shape[:axis], 1, *x.shape[axis:]]) for x in parts], axis, dtype=dtype
    )


def hstack(tup: Any) -> ndarray:
    parts = [*map(atleast_1d, tup)]
    return concat(parts, int(bool(parts) and parts[0].ndim > 1))


def vstack(tup: Any) -> ndarray:
    return concat(map(atleast_2d, tup))


def dstack(tup: Any) -> ndarray:
    return concat(map(atleast_3d, tup), 2)


def column_stack(tup: Any) -> ndarray:
    return concat([x if x.ndim > 1 else reshaped(x, [x.size, 1]) for x in map(operand, tup)], 1)


def block(arrays: Any) -> ndarray:
    """Nested lists of blocks: the innermost are joined along the last axis."""

    def depth(x: Any) -> int:
        return 1 + max(map(depth, x), default=0) if type(x) is list else 0

    def rank(x: Any) -> int:
        return max(map(rank, x), default=0) if type(x) is list else operand(x).ndim

    def built(x: Any, levels: int) -> ndarray:
        if (type(x) is list) != bool(levels):
            raise ShapeError("list depths are mismatched")
        if levels:
            return concat([built(item, levels - 1) for item in x], -levels)
        return reshaped(x := owned(x), (1,) * (whole - x.ndim) + x.shape)

    whole = max(depth(arrays), rank(arrays))
    return built(arrays, depth(arrays))


def append(arr: Any, values: Any, axis: int | None = None) -> ndarray:
    return concat([arr, values], axis)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> ndarray:
    """In a graph the positions must be static."""
    x = ravel(arr) if axis is None else moveaxis(arr, axis, 0)
    given = np.arange(len(x))[obj] if isinstance(obj, slice) else np.asarray(obj)
    if given.dtype.kind not in "iu" or not all(-len(x) <= i <= len(x) for i in given.flat):
        raise BoundsError(f"{obj} is no position in an axis of size {len(x)}")
    places = [i + len(x) * (i < 0) for i in given.ravel().tolist()]
    new = cast(values, x.dtype)
    new = reshaped(new, (1,) * (x.ndim - new.ndim) + new.shape)
    new = moveaxis(new, axis or 0, 0) if given.ndim else new
    places *= len(new) if len(places) == 1 else 1
    keys = [*((i, 1) for i in range(len(x))), *((i, 0) for i in places)]
    joined = concat([x, broadcast_to(new, (len(places), *x.shape[1:]))])
    return moveaxis(joined[sorted(range(len(keys)), key=keys.__getitem__)], 0, axis or 0)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[ndarray, ...]:
    axis = as_axis(axis, (x := owned(x)).ndim)
    return tuple(x[along(axis, i)] for i in range(x.shape[axis]))


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[ndarray]:
    axis, cuts = as_axis(axis, (x := owned(ary)).ndim), as_sizes(indices_or_sections)
    if not np.ndim(indices_or_sections):
        if cuts[0] <= 0:
            raise ArgumentError("number sections must be larger than 0")
        each, extra = divmod(x.shape[axis], cuts[0])
        cuts = tuple(i * each + min(i, extra) for i in range(1, cuts[0]))
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise((0, *cuts, None))]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[ndarray]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError("array split does not result in an equal division")
    return parts


def hsplit(ary: Any, indices_or_sections: Any) -> list[ndarray]:
    return split(ary, indices_or_sections, int(operand(ary).ndim > 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[ndarray]:
    return split(ary, indices_or_sections, 0)


def tile(x: Any, repetitions: Any, /) -> ndarray:
    x, counts = operand(x), as_shape(repetitions)
    x, counts = (
        reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape),
        (1,) * (x.ndim - len(counts)) + counts,
    )
    return run(lambda x, *counts: ops.tile(x, counts), x, sizes=counts)


def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> ndarray:
    x, axis = (ravel(x), 0) if axis is None else (operand(x), as_axis(axis, operand(x).ndim))
    if (counts := operand(repeats)).dtype.kind not in "biu" and counts.size != 0:
        raise DTypeError(f"repeats must be integers, not {counts.dtype}")
    if isinstance(repeats, Dim) or (counts.size == 1 and has_contents(counts)):
        count = as_shape(repeats if isinstance(repeats, Dim) else counts.item())
        return run(lambda x, n: ops.repeat_interleave(x, n, axis), x, sizes=count)
    counts = broadcast_to(counts, x.shape[axis : axis + 1])
    if is_tracing() and has_contents(counts):
        return wrap(ops.repeat_interleave(x, counts._data.astype(int), axis))
    names = own_axes(x)
    return run(
        lambda x, counts: ops.repeat_interleave(x, counts, axis, new_dim()),
        *(x, cast(counts, INT)),
        axes=lambda: [names, [names[axis]]],
    )


def roll(x: Any, /, shift: Any, axis: Axes = None) -> ndarray:
    x = operand(x)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.shape)
    shifts = (
        list(shift) if isinstance(shift, tuple | list) or getattr(shift, "shape", None) else [shift]
    )
    axes = [as_axis(i, x.ndim) for i in as_sizes(axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"there are {len(shifts)} shifts for {len(axes)} axes")
    for by, each in zip(shifts * (len(axes) if len(shifts) == 1 else 1), itertools.cycle(axes)):
        x = _rolled(x, by, each)
    return wrap(x._data)


def _rolled(x: ndarray, shift: Any, axis: int) -> ndarray:
    if is_tracing():
        is_fixed = not isinstance(shift, ndarray) or has_contents(shift)
        return wrap(ops.roll(x, as_sizes(shift)[0] if is_fixed else shift._data, axis))
    cut = -as_sizes(shift)[0] % max(x.shape[axis], 1)
    return _joined([x[along(axis, slice(cut, None))], x[along(axis, slice(cut))]], axis)


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> ndarray:
    """It calls `func1d` for each row in turn. `vmap` is far faster."""
    axis = as_axis(axis, operand(arr).ndim)
    *outer, length = (x := moveaxis(arr, axis, -1)).shape
    found = stack([func1d(row, *args, **kwargs) for row in reshaped(x, [math.prod(outer), length])])
    own = range(len(outer), len(outer) + found.ndim - 1)
    return moveaxis(reshaped(found, [*outer, *found.shape[1:]]), own, range(axis, axis + len(own)))
