"""`x[key]` and `x.at[key]`. Slices are taken first, and index arrays pick from what is left."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.dsl import Dim, Value, ops
from opweave.errors import BoundsError, DTypeError, ShapeError
from opweave.numpy import elementwise
from opweave.numpy.arguments import (
    BOOL,
    broadcast_axes,
    broadcast_shapes,
    differ,
    fitted,
    operand,
)
from opweave.numpy.arrays import is_tracing, ndarray, wrap
from opweave.numpy.data_types import cast
from opweave.numpy.eager import concretely, has_contents, new_dim, own_axes, run, run_for_all
from opweave.numpy.views import broadcast_to, owned, permuted, reshaped

_WHOLE = slice(None)


def nonzero(x: Any, /) -> tuple[ndarray, ...]:
    """For each axis, the positions of the elements that are not zero."""
    if not (x := operand(x)).ndim:
        raise ShapeError("calling nonzero on 0d arrays is not allowed")
    if has_contents(x) and is_tracing():
        return tuple(wrap(found._data) for found in concretely(nonzero, x))

    def columns(x: Value) -> list[Value]:
        found = ops.nonzero(x, new_dim())
        return [found[:, axis] for axis in range(x.rank)]

    return run_for_all(columns, x)


def _entry(index: Any) -> Any:
    """None, `...`, a slice, a size, or an array of integers or booleans."""
    if index is None or index is ... or type(index) in (int, slice, Dim):
        return index
    is_empty_list = isinstance(index, list | tuple) and not index
    array = (
        None if isinstance(index, str) else operand(np.zeros(0, int) if is_empty_list else index)
    )
    if array is None or array.dtype.kind not in "biu":
        raise BoundsError(
            "only integers, slices (`:`), ellipsis (`...`), newaxis (`None`) and integer or "
            "boolean arrays are valid indices"
        )
    is_number = not array.ndim and array.dtype != BOOL and has_contents(array)
    return operator.index(array) if is_number else array


def _is_mask(index: Any) -> bool:
    return type(index) is ndarray and index.dtype == BOOL


class Index:
    """A key for an array of some shape: a box, and the arrays that pick from its axes."""

    def __init__(self, key: Any, shape: Sequence[Any]) -> None:
        entries = [*map(_entry, key if isinstance(key, tuple) else (key,))]
        used = sum([x.ndim if _is_mask(x) else x is not None and x is not ... for x in entries])
        gaps = [i for i, x in enumerate(entries) if x is ...]
        if len(gaps) > 1:
            raise BoundsError("an index can only have a single ellipsis ('...')")
        if used > len(shape):
            raise BoundsError(
                f"too many indices for array: array is {len(shape)}-dimensional, "
                f"but {used} were indexed"
            )
        at = gaps[0] if gaps else len(entries)
        entries[at : at + 1] = [_WHOLE] * (len(shape) - used)
        self.is_advanced = any(
            [type(x) is ndarray and (x.ndim or x.dtype == BOOL) for x in entries]
        )
        self.box: list[Any] = []
        self.picks: dict[int, ndarray] = {}  # By the axis of the box.
        axis = 0
        for entry in entries:
            axis += self._add(entry, shape, axis)
        # A `...` that stands for no axis still keeps two index arrays apart.
        axes = list(self.picks)
        are_adjacent = bool(axes) and axes[-1] - axes[0] == len(axes) - 1
        if (
            gaps
            and used == len(shape)
            and any(map(_picks, entries[:at]))
            and any(map(_picks, entries[at:]))
        ):
            are_adjacent = False
        self.place = axes[0] if are_adjacent else 0

    def _add(self, entry: Any, shape: Sequence[Any], axis: int) -> int:
        """Gives how many axes the entry takes."""
        if _is_mask(entry):
            for i, (have, want) in enumerate(zip(entry.shape, shape[axis:], strict=False), axis):
                if differ(have, want):
                    raise BoundsError(
                        f"boolean index did not match indexed array along axis {i}; size of axis "
                        f"is {want} but size of corresponding boolean axis is {have}"
                    )
            for positions in nonzero(entry if entry.ndim else reshaped(entry, [1])):
                self.picks[len(self.box)] = positions
                self.box.append(_WHOLE if entry.ndim else None)
            return int(entry.ndim)
        if type(entry) is int and type(size := shape[axis]) is int and not -size <= entry < size:
            raise BoundsError(f"index {entry} is out of bounds for axis {axis} with size {size}")
        if self.is_advanced and _picks(entry):
            self.picks[len(self.box)], entry = operand(entry), _WHOLE
        self.box.append(entry)
        return entry is not None

    def picked_shape(self) -> tuple[Any, ...]:
        try:
            return broadcast_shapes(*(x.shape for x in self.picks.values()))
        except ShapeError:
            shapes = " ".join(str(x.shape) for x in self.picks.values())
            raise BoundsError(
                f"shape mismatch: indexing arrays could not be broadcast together "
                f"with shapes {shapes}"
            ) from None


def _picks(entry: Any) -> bool:
    return entry is not None and type(entry) is not slice


def _for_graph(entry: Any) -> Any:
    if type(entry) is slice:
        return slice(*map(_for_graph, (entry.start, entry.stop, entry.step)))
    if type(entry) is ndarray:
        return operator.index(entry) if has_contents(entry) else entry._data
    return entry


class _Box:
    """Integers and slices of an array outside a graph, as sizes that one kernel takes."""

    def __init__(self, entries: Sequence[Any], shape: Sequence[int]) -> None:
        self.shape, self.starts, self.counts, steps = list[int](), list[int](), list[int](), []
        sizes = iter(shape)
        for entry in entries:
            if entry is None:
                self.shape.append(1)
                continue
            size = next(sizes)
            if type(entry) is slice:
                start, stop, step = _indices(entry, size)
                self.shape.append(count := len(range(start, stop, step)))
            else:
                start, step, count = operator.index(entry) % size, 1, 1
            self.starts.append(0 if not count else start if step > 0 else size - 1 - start)
            self.counts.append(count)
            steps.append(step)
        self.steps = tuple(steps)
        self.is_whole = self.counts == list(shape) and min(steps, default=1) > 0


def _indices(entry: slice, size: int) -> tuple[int, int, int]:
    try:
        return entry.indices(size)
    except (TypeError, ValueError) as error:
        raise (DTypeError if isinstance(error, TypeError) else ShapeError)(str(error)) from None


def _forward(x: Value, steps: Sequence[int]) -> Value:
    return (
        ops.flip(x, [axis for axis, step in enumerate(steps) if step < 0]) if min(steps) < 0 else x
    )


def _slices(starts: Sequence[Any], counts: Sequence[Any], steps: Sequence[int]) -> list[Any]:
    box = zip(starts, counts, map(abs, steps), strict=True)
    return [slice(start, start + count * step, step) for start, count, step in box]


def _read(x: ndarray, entries: Sequence[Any]) -> ndarray:
    if is_tracing():
        return wrap(x._traced()[tuple(map(_for_graph, entries))])
    box = _Box(entries, x.shape)
    if box.is_whole:
        return reshaped(x, box.shape)
    steps = box.steps

    def cut(x: Value, *sizes: Any) -> Value:
        return ops.slice_tensor(
            _forward(x, steps), _slices(sizes[: x.rank], sizes[x.rank :], steps)
        )

    return reshaped(run(cut, x, sizes=box.starts + box.counts), box.shape)


def _fitted(value: ndarray, shape: Sequence[Any]) -> ndarray:
    """A value may have further first axes, if they are of size 1."""
    extra = max(value.ndim - len(shape), 0)
    return broadcast_to(
        reshaped(value, value.shape[extra:]) if {*value.shape[:extra]} == {1} else value, shape
    )


def _written(x: ndarray, entries: Sequence[Any], value: ndarray) -> ndarray:
    if is_tracing():
        key = tuple(map(_for_graph, entries))
        return wrap(ops.slice_scatter(x, _fitted(value, x._traced()[key].shape), key))
    box = _Box(entries, x.shape)
    value, steps = reshaped(_fitted(value, box.shape), box.counts), box.steps
    if box.is_whole:
        return value

    def replace(x: Value, value: Value, *starts: Any) -> Value:
        where = _slices(starts, value.shape, steps)
        return _forward(ops.slice_scatter(_forward(x, steps), value, where), steps)

    return run(replace, x, value, sizes=box.starts)


def _picked(x: ndarray, index: Index) -> ndarray:
    axes, place, arrays = tuple(index.picks), index.place, list(index.picks.values())
    rank = len(index.picked_shape())

    def pick(x: Value, *positions: Value) -> Value:
        chosen = dict(zip(axes, positions, strict=True))
        found = x[tuple(chosen.get(axis, _WHOLE) for axis in range(x.rank))]
        at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        if at == place:
            return found
        return ops.permute(
            found, [*range(at, at + rank), *range(at), *range(at + rank, found.rank)]
        )

    return run(pick, x, *arrays, axes=lambda: [own_axes(x, "length"), *broadcast_axes(*arrays)])


def _stays_dense(entries: Sequence[Any], view: ndarray, base: ndarray) -> bool:
    inner = [size for size in view.shape if size != 1][1:]
    has_no_steps = all(type(x) is not slice or x.step in (None, 1) for x in entries)
    leading = next((i for i, x in enumerate(entries) if type(x) is slice), len(entries))
    keeps_the_rest = all(x is None or type(x) is slice for x in entries[leading:])
    sizes = [size for size in base.shape if size != 1]
    return has_no_steps and keeps_the_rest and inner == sizes[len(sizes) - len(inner) :]


def getitem(x: ndarray, key: Any) -> ndarray:
    index = Index(key, x.shape)
    found, box = _read(x, index.box), index.box
    if index.is_advanced:
        return _picked(found, index)
    if not found.ndim:  # NumPy gives a scalar.
        return found
    return found._viewing(
        x,
        lambda x: _read(x, box),
        lambda x, view: _written(x, box, view),
        _stays_dense(box, found, x),
    )


def scattered(x: ndarray, axis: int, positions: ndarray, updates: ndarray, how: str) -> ndarray:
    """`x` with slice `i` of `updates` put at `positions[i]` along `axis`, or combined there."""

    def scatter(x: Value, positions: Value, updates: Value) -> Value:
        along = ops.reshape(positions, [*positions.shape, *[1] * (x.rank - 1 - axis)])
        places = ops.broadcast_to(along, updates.shape)
        if how in ("set", "sum"):
            return (ops.scatter if how == "set" else ops.scatter_add)(x, updates, places, axis)
        return ops.scatter_reduce(x, updates, places, how, axis)

    if x.dtype == BOOL and how != "set":
        how = "amax" if how in ("sum", "amax") else "amin"
        return cast(scattered(cast(x, _BYTE), axis, positions, cast(updates, _BYTE), how), BOOL)
    names = own_axes(x)
    others = [*names[:axis], "count", *names[axis + 1 :]]
    return run(scatter, x, positions, updates, axes=lambda: [names, ["count"], others])


_BYTE = np.dtype(np.uint8)


def flat_positions(arrays: Sequence[ndarray], sizes: Sequence[Any]) -> ndarray:
    """The row-major positions of indices, each of which must be in range."""
    count = len(arrays)

    def flatten(*args: Any) -> Value:
        found = ops.constant(0)
        for given, size in zip(args[:count], args[count:], strict=True):
            found = found * size + ops.gather(ops.arange(size), given, 0)
        return found

    return run(flatten, *arrays, axes=lambda: broadcast_axes(*arrays), sizes=sizes)


def _put(x: ndarray, index: Index, value: ndarray, how: str) -> ndarray:
    """The picked axes become one, in the place where their indices' shape goes."""
    picked, place, middle = list(index.picks), index.place, index.picked_shape()
    rest = [axis for axis in range(x.ndim) if axis not in picked]
    order = (*rest[:place], *picked, *rest[place:])
    before, sizes, after = (
        [x.shape[i] for i in part] for part in (rest[:place], picked, rest[place:])
    )
    arrays, count = list(index.picks.values()), math.prod(middle)
    positions = arrays[0] if len(arrays) == 1 else flat_positions(arrays, sizes)
    updates = reshaped(_fitted(value, [*before, *middle, *after]), [*before, count, *after])
    merged = reshaped(permuted(x, order), [*before, math.prod(sizes), *after])
    found = scattered(merged, place, reshaped(positions, [count]), updates, how)
    return permuted(
        reshaped(found, [*before, *sizes, *after]), tuple(map(order.index, range(x.ndim)))
    )


_COMBINED: dict[str, Callable[..., ndarray]] = {
    "sum": elementwise.add,
    "prod": elementwise.multiply,
    "amin": elementwise.minimum,
    "amax": elementwise.maximum,
}


class Place:
    """`x.at[key]`. Each method gives a new array, and a repeated index counts each time."""

    def __init__(self, array: ndarray, key: Any) -> None:
        self._array, self._key = array, key

    def get(self) -> ndarray:
        return wrap(getitem(self._array, self._key)._data)

    def set(self, values: Any) -> ndarray:
        """Of several values for one place, the last stands."""
        return self._updated(values, "set")

    def add(self, values: Any) -> ndarray:
        return self._updated(values, "sum")

    def subtract(self, values: Any) -> ndarray:
        return self.add(elementwise.negative(self._as_update(values, "sum")))

    def multiply(self, values: Any) -> ndarray:
        return self._updated(values, "prod")

    def divide(self, values: Any) -> ndarray:
        ones = broadcast_to(operand(1, self._array.dtype), self._array.shape)
        return elementwise.divide(self._array, Place(ones, self._key).multiply(values))

    def min(self, values: Any) -> ndarray:
        return self._updated(values, "amin")

    def max(self, values: Any) -> ndarray:
        return self._updated(values, "amax")

    def _as_update(self, values: Any, how: str) -> ndarray:
        dtype, given = self._array.dtype, operand(values) if type(values) is not int else None
        if given is not None and given.dtype.kind == "c" != dtype.kind:
            raise DTypeError(f"an array of {dtype} has no place for an imaginary part")
        if given is not None and how != "set" and not np.can_cast(given.dtype, dtype, "same_kind"):
            raise DTypeError(f"cannot combine {given.dtype} with an array of {dtype}")
        is_python = type(values) in (bool, int, float, complex, list, tuple)
        return cast(operand(values, dtype) if is_python else fitted(owned(values), dtype), dtype)

    def _updated(self, values: Any, how: str) -> ndarray:
        x, value = self._array, self._as_update(values, how)
        mask: Any = None if isinstance(self._key, tuple) else _entry(self._key)
        if (
            _is_mask(mask)
            and mask.shape == x.shape[: mask.ndim]
            and value.ndim <= x.ndim - mask.ndim
        ):
            # The count of the true elements is not needed, so this also works under vmap.
            mask = reshaped(mask, [*mask.shape, *[1] * (x.ndim - mask.ndim)])
            value = _fitted(value, x.shape[x.ndim - value.ndim :])
            return elementwise.where(mask, value if how == "set" else _COMBINED[how](x, value), x)
        index = Index(self._key, x.shape)
        if index.is_advanced:
            value = _put(_read(x, index.box), index, value, how)
            if all(entry is None or entry is _WHOLE for entry in index.box):
                return reshaped(value, x.shape)
        elif how != "set":
            value = _COMBINED[how](_read(x, index.box), value)
        return _written(x, index.box, value)


class Places:
    """`x.at`."""

    def __init__(self, array: ndarray) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Place:
        return Place(self._array, key)
