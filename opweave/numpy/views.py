"""Functions that rearrange axes. As in NumPy, an assignment to their result reaches the operand."""

import math
from collections.abc import Sequence
from typing import Any

from opweave.dsl import Value, ops
from opweave.errors import ArgumentError, ShapeError
from opweave.numpy.arguments import (
    Axes,
    as_axes,
    as_axis,
    as_shape,
    as_sizes,
    broadcast_shapes,
    differ,
    operand,
)  # fmt: skip
from opweave.numpy.arrays import is_tracing, ndarray, wrap
from opweave.numpy.eager import run

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "copy", "expand_dims", "flip", "fliplr", "flipud", "matrix_transpose",
    "moveaxis", "ndim", "permute_dims", "ravel", "reshape", "rot90", "shape", "size", "squeeze",
    "swapaxes", "transpose",
]  # fmt: skip


def shape(a: Any) -> tuple[Any, ...]:
    return operand(a).shape


def ndim(a: Any) -> int:
    return operand(a).ndim


def size(a: Any, axis: int | None = None) -> Any:
    return operand(a).size if axis is None else shape(a)[as_axis(axis, ndim(a))]


def copy(a: Any, order: str = "K") -> ndarray:
    return run(lambda x: x, operand(a))


def owned(x: Any) -> ndarray:
    """For a result that may share its operand's contents: another library's could change."""
    if type(x) is ndarray:
        return x
    made = operand(x)
    return made if is_tracing() else wrap(made._data.copy())


def reshaped(x: ndarray, shape: Sequence[Any]) -> ndarray:
    """With no checks, and as no view. No element moves, so it needs no kernel."""
    data = x._data
    return wrap(ops.reshape(data, shape) if type(data) is Value else data.reshape(shape))


def _shaped_view(x: ndarray, shape: Sequence[Any]) -> ndarray:
    return reshaped(x, shape)._viewing(
        x, lambda x: reshaped(x, shape), lambda x, view: reshaped(view, x.shape), is_dense=True
    )


def reshape(x: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> ndarray:
    """The elements in row-major order, or for `"F"` column-major. One size may be -1."""
    x, sizes = owned(x), as_sizes(shape)
    if order not in ("C", "F"):
        raise ArgumentError(f"order must be 'C' or 'F', not {order!r}")
    if order == "F":
        return transpose(reshape(transpose(x), sizes[::-1]))
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known != 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if any(type(n) is int and n < 0 for n in sizes) or differ(math.prod(sizes), x.size):
        raise ShapeError(f"cannot reshape array of size {x.size} into shape {as_sizes(shape)}")
    return _shaped_view(x, sizes) if x._is_dense and not copy else reshaped(x, sizes)


def ravel(a: Any, order: str = "C") -> ndarray:
    return reshape(a := owned(a), (a.size,), order)


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> ndarray:
    x = owned(x)
    rank, sizes = x.ndim + len(as_sizes(axis)), iter(x.shape)
    new = as_axes(axis, rank)
    return _shaped_view(x, [1 if i in new else next(sizes) for i in range(rank)])


def squeeze(x: Any, /, axis: Axes = None) -> ndarray:
    x = owned(x)
    axes = as_axes(axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ShapeError("cannot select an axis to squeeze out which has size not equal to one")
    return _shaped_view(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


def _at_least(arrays: Sequence[Any], new_axes: Sequence[tuple[int, ...]]) -> Any:
    found = [
        expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x
        for x in map(owned, arrays)
    ]
    return found[0] if len(found) == 1 else tuple(found)


def atleast_1d(*arys: Any) -> Any:
    return _at_least(arys, [(0,)])


def atleast_2d(*arys: Any) -> Any:
    return _at_least(arys, [(0, 1), (0,)])


def atleast_3d(*arys: Any) -> Any:
    return _at_least(arys, [(0, 1, 2), (0, 2), (2,)])


def permuted(x: ndarray, order: tuple[int, ...]) -> ndarray:
    """With no checks, and as no view."""
    if order == tuple(range(x.ndim)):
        return wrap(x._data)
    return run(lambda x: ops.permute(x, order), x)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> ndarray:
    """`x` with its axes in another order, by default in reverse."""
    x = owned(x)
    order = tuple(range(x.ndim))[::-1] if axes is None else as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError("axes don't match array")
    return permuted(x, order)._viewing(
        x,
        lambda x: permuted(x, order),
        lambda x, view: permuted(view, tuple(map(order.index, range(x.ndim)))),
        is_dense=list(order) == sorted(order),
    )


transpose = permute_dims


def swapaxes(a: Any, axis1: int, axis2: int) -> ndarray:
    order = list(range(rank := ndim(a)))
    first, second = as_axis(axis1, rank), as_axis(axis2, rank)
    order[first], order[second] = second, first
    return permute_dims(a, order)


def matrix_transpose(x: Any, /) -> ndarray:
    if ndim(x) < 2:
        raise ShapeError(f"a matrix transpose needs an array with at least 2 axes, not {ndim(x)}")
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int], /) -> ndarray:
    sources, targets = as_axes(source, rank := ndim(x)), as_axes(destination, rank)
    if len(sources) != len(targets):
        raise ShapeError("source and destination must have the same number of elements")
    moved, rest = (
        dict(zip(targets, sources, strict=True)),
        (i for i in range(rank) if i not in sources),
    )
    return permute_dims(x, [moved[i] if i in moved else next(rest) for i in range(rank)])


def flip(x: Any, /, axis: Axes = None) -> ndarray:
    axes = as_axes(axis, (x := owned(x)).ndim)

    def flipped(x: ndarray) -> ndarray:
        return run(lambda x: ops.flip(x, axes), x)

    return flipped(x)._viewing(x, flipped, lambda _, view: flipped(view))


def flipud(m: Any) -> ndarray:
    return flip(m, 0)


def fliplr(m: Any) -> ndarray:
    return flip(m, 1)


def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> ndarray:
    first, second = as_axes(axes, ndim(m))
    flipped = flip(m, ((), (second,), axes, (first,))[k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


def broadcast_to(x: Any, /, shape: Any) -> ndarray:
    x, sizes = owned(x), as_shape(shape)
    aligned = list(zip(x.shape[::-1], sizes[::-1], strict=False))[::-1]
    if x.ndim > len(sizes) or any(have != 1 and differ(have, want) for have, want in aligned):
        raise ShapeError(f"could not broadcast input array from shape {x.shape} into shape {sizes}")
    if x.shape == sizes:
        return wrap(x._data)
    kept = (False,) * (len(sizes) - x.ndim) + tuple(
        have == want or have != 1 for have, want in aligned
    )

    def spread(x: Value, *new: Any) -> Value:
        own, others = iter(x.shape), iter(new)
        x = ops.reshape(x, [next(own) if is_kept else 1 for is_kept in kept])
        return ops.broadcast_to(
            x, [n if k else next(others) for n, k in zip(x.shape, kept, strict=True)]
        )

    core = reshaped(
        x, [have for (have, _), k in zip(aligned, kept[len(sizes) - x.ndim :], strict=True) if k]
    )
    return run(spread, core, sizes=[n for n, k in zip(sizes, kept, strict=True) if not k])


def broadcast_arrays(*arrays: Any) -> list[ndarray]:
    whole = broadcast_shapes(*map(shape, arrays))
    return [broadcast_to(x, whole) for x in arrays]
