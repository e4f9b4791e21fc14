"""NumPy's indexing syntax and MAX's `slice_tensor`, turned into slices and gathers."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.cloning import fresh_dim
from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import MAX_ELEMENTS
from opweave.dialect.ops.indexing.gathers import as_positions, take_at
from opweave.dialect.ops.indexing.scatters import nonzero
from opweave.dialect.ops.indexing.slice_lengths import span
from opweave.dialect.ops.math.arithmetic import maximum, minimum
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.checks import bind_dim, require, require_equal
from opweave.dialect.ops.shape.slicing import dynamic_slice, slice_op, update_slice
from opweave.dialect.ops.shape.views import reshape
from opweave.dims import Dim, Size
from opweave.dtypes import INTEGERS, DType
from opweave.errors import ArgumentError, BoundsError, ShapeError

__all__ = ["index", "slice_scatter", "slice_tensor"]

_FAR = 2 * MAX_ELEMENTS


@dataclass
class Box:
    """What basic indices select: a strided box, and the shape that it is then given."""

    starts: list[Size | Value] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    counts: list[Size] = field(default_factory=list)
    shape: list[Size] = field(default_factory=list)

    def add(self, start: Size | Value, step: int, count: Size, kept: bool) -> None:
        self.starts.append(start)
        self.steps.append(step)
        self.counts.append(count)
        self.shape += [count] * kept

    def start_values(self) -> list[Value]:
        return [
            start if isinstance(start, Value) else literals.size(start) for start in self.starts
        ]

    def fitted(self, source: Value) -> Value:
        """`source`, broadcast to the box and with an axis for each of its counts."""
        if source.shape == self.counts:
            return source
        try:
            return reshape(promotion.conform(source, self.shape), self.counts)
        except ShapeError:
            raise ShapeError(
                f"cannot store {source.type} in a slice of shape {self.shape}"
            ) from None

    def read(self, x: Value) -> Value:
        if any(isinstance(start, Value) for start in self.starts):
            x = dynamic_slice(x, self.start_values(), self.steps, self.counts)
        elif (
            x.shape != self.counts
            or any(start != 0 for start in self.starts)
            or set(self.steps) - {1}
        ):
            x = slice_op(x, self.starts, self.steps, self.counts)
        return x if x.shape == self.shape else reshape(x, self.shape)


def _spread(indices: Sequence[Any], x: Value) -> list[Any]:
    """The indices with `...` replaced, so that each axis has one."""
    used = sum(i is not None and i is not ... for i in indices)
    gaps = [position for position, i in enumerate(indices) if i is ...]
    if used > x.rank or len(gaps) > 1:
        raise BoundsError(
            f"too many indices for {x.type}" if used > x.rank else "two `...` in an index"
        )
    at = gaps[0] if gaps else len(indices)
    return [*indices[:at], *[slice(None)] * (x.rank - used), *indices[at + 1 :]]


def _position(i: Any) -> Size | Value:
    if isinstance(i, Dim) or (isinstance(i, numbers.Integral) and not isinstance(i, bool)):
        return dims.as_size(i)
    if not isinstance(i, Value | np.ndarray) or i.shape != ():
        raise ArgumentError(f"an index is an integer, a slice, None or ..., not {i!r}")
    value = promotion.as_value(i)
    promotion.check_dtype(value, INTEGERS, "an index")
    return as_positions(value)


def _bound(i: Any) -> Size | Value:
    """Any Python integer may bound a slice. Beyond every axis, one is as good as another."""
    position = _position(i)
    return min(max(position, -_FAR), _FAR) if isinstance(position, int) else position


def box_of(x: Value, indices: Sequence[Any], clamp: bool) -> Box:
    """Bounds past the end are cut if `clamp`, as in NumPy, and are otherwise errors."""
    box = Box()
    for i in _spread(indices, x):
        if i is None:
            box.shape.append(1)
            continue
        axis = len(box.starts)
        size = x.shape[axis]
        if isinstance(i, slice) or (
            isinstance(i, tuple) and len(i) == 2 and isinstance(i[0], slice)
        ):
            bounds, out_dim = (i, None) if isinstance(i, slice) else i
            box.add(*_range(bounds, out_dim, size, clamp), kept=True)
        elif isinstance(start := _position(i), Value):
            box.add(start, 1, 1, kept=False)
        else:
            message = f"index {start} is out of range for axis {axis} of {x.type}"
            start = _from_end(_bound(start), size)  # type: ignore[arg-type]
            require(start, message, "bounds")
            require(size - 1 - start, message, "bounds")
            box.add(start, 1, 1, kept=False)
    return box


def _from_end(position: Size, size: Size) -> Size:
    negative = position != 0 and dims.is_nonnegative(-position)
    return position + size if negative else position


def _range(bounds: slice, out_dim: Any, size: Size, clamp: bool) -> tuple[Size | Value, int, Size]:
    """The start, step and count of a slice of an axis."""
    step = 1 if bounds.step is None else _bound(bounds.step)
    if not isinstance(step, int) or step == 0:
        raise ArgumentError(f"a slice's step must be a fixed integer other than 0, not {step}")
    start, stop = (None if b is None else _bound(b) for b in (bounds.start, bounds.stop))
    wanted = None if out_dim is None else dims.as_size(out_dim)
    message = f"out_dim is {wanted}, which is not the length of the slice"
    if isinstance(start, Value) or isinstance(stop, Value):
        first, count = _traced_range(start, stop, step, size, clamp and out_dim is None)
        whole = _window_length(start, stop, step)
        if wanted is None and (scope.static_windows or not clamp):
            wanted = whole
        if whole is not None and wanted == whole:
            # One that is cut short starts past the end, where the slice's own check finds it.
            return where(count == whole, first, size), step, whole
        bind_dim(count, found := fresh_dim("length") if wanted is None else wanted, message)
        # As with `x[:2]`, an op that needs the whole window can then check for it.
        is_window = wanted is None and isinstance(whole, int)
        return first, step, dims.minimum(found, whole or 0) if is_window else found
    if all(isinstance(x, int | None) for x in (start, stop, size)):
        if not clamp and any(b is not None and not -size - 1 <= b <= size for b in (start, stop)):
            raise BoundsError(
                f"the slice {start}:{stop} is out of range for an axis of size {size}"
            )
        positions = range(*slice(start, stop, step).indices(int(size)))
        begin: Size = positions.start if positions else 0
        length: Size = len(positions)
    else:
        for bound in (start, stop):
            if isinstance(bound, Dim):
                _require_its_sign(bound, size, step)
        begin = (0 if step > 0 else size - 1) if start is None else _from_end(start, size)
        end = (size if step > 0 else -1) if stop is None else _from_end(stop, size)
        if clamp and all(isinstance(bound, int | None) for bound in (start, stop)):
            low, high = (0, size) if step > 0 else (-1, size - 1)
            begin = dims.maximum(begin, low) if step > 0 else dims.minimum(begin, high)
            end = dims.minimum(end, high) if step > 0 else dims.maximum(end, low)
        distance = dims.maximum(end - begin if step > 0 else begin - end, 0)
        length = dims.ceil_divide(distance, abs(step))
    if wanted is not None and wanted != length:
        if dims.symbol_name(wanted):
            bind_dim(literals.size(length), wanted, message)
        require_equal(length, wanted, message)
    return begin, step, length if wanted is None else wanted


def _require_its_sign(bound: Dim, size: Size, step: int) -> None:
    """Whether a bound counts from the end is decided while tracing. A call must not differ."""
    if dims.is_nonnegative(-bound):
        message = f"the bound {bound} of a slice is 0, so it cannot count from the end"
        require(-1 - bound, message, "bounds", unless_zero=size)
    else:  # It does no harm to be negative and before the start, as `n - 1` is if n is 0.
        message = f"the bound {bound} of a slice is negative, but was taken to count from the start"
        require(-bound - size - (step < 0), message, "bounds", dims.maximum(-bound, 0))


def _window_length(start: Any, stop: Any, step: int) -> Size | None:
    """The length of a slice whose traced bounds are a known distance apart, if it is not cut."""
    if not (isinstance(start, Value) and isinstance(stop, Value)):
        return None
    distance = span(start, stop) if step > 0 else span(stop, start)
    if distance is None or not dims.is_nonnegative(distance):
        return None
    return dims.ceil_divide(distance, abs(step))


def _traced_range(start: Any, stop: Any, step: int, size: Size, clamp: bool) -> tuple[Value, Value]:
    length = literals.size(size)
    low, high = (literals.size(0), length) if step > 0 else (literals.size(-1), length - 1)

    def resolve(bound: Any, default: Value) -> Value:
        if bound is None:
            return default
        position = promotion.as_value(bound, DType.int64)
        position = where(position < 0, position + length, position)
        return minimum(maximum(position, low), high) if clamp else position

    first, end = resolve(start, low if step > 0 else high), resolve(stop, high if step > 0 else low)
    count = maximum(-((first - end) // step), 0)
    return where(first < 0, length, first), count  # Still negative: must fail, not wrap again.


@wrapper
def slice_tensor(x: Any, indices: Sequence[Any]) -> Value:
    """A part of `x`, chosen by integers, rank-0 tensors, slices, `None` and `...`.

    Bounds past the end are errors. A slice may come as `(slice, out_dim)`, which names or states
    its length. A window such as `slice(i, i + 2)` needs none.
    """
    x = promotion.as_value(x).tensor
    return box_of(x, indices if isinstance(indices, Sequence) else [indices], clamp=False).read(x)


@wrapper
def slice_scatter(x: Any, source: Any, indices: Sequence[Any]) -> Value:
    """`x` with `source` in the place of `x[indices]`, for integers, rank-0 tensors and slices.

    It works in place if nothing reads `x` later.
    """
    x = promotion.as_value(x).tensor
    box = box_of(x, indices if isinstance(indices, Sequence) else [indices], clamp=True)
    source = box.fitted(promotion.as_value(source, x.dtype))
    return update_slice(x, source, box.start_values(), box.steps)


def _is_array(i: Any) -> bool:
    return isinstance(i, list) or (isinstance(i, Value | np.ndarray) and i.ndim > 0)


@wrapper
def index(x: Value, key: Any) -> Value:
    """`x[key]`, as in NumPy."""
    indices = list(key) if isinstance(key, tuple) else [key]
    if not any(map(_is_array, indices)):
        return box_of(x, indices, clamp=True).read(x)
    expanded: list[Any] = []
    for i in indices:
        value = promotion.as_value(i) if _is_array(i) else i
        masks = _is_array(i) and value.dtype is DType.bool
        expanded += _mask_positions(value) if masks else [value]
    return _index_with_arrays(x, _spread(expanded, x))


@dataclass
class _MaskAxis:
    """One axis of a boolean index: where it is true, and the size that the axis must have."""

    positions: Value
    size: Size


def _mask_positions(mask: Value) -> list[_MaskAxis]:
    found = nonzero(mask, fresh_dim("selected"))
    return [_MaskAxis(found[:, axis], size) for axis, size in enumerate(mask.shape)]


def _index_with_arrays(x: Value, indices: list[Any]) -> Value:
    """Slices first; then the arrays, broadcast together, pick from the axes that are left."""
    picking = [not (i is None or isinstance(i, slice | tuple)) for i in indices]
    x = box_of(
        x, [slice(None) if p else i for p, i in zip(picking, indices, strict=True)], True
    ).read(x)
    axes = [axis for axis, picks in enumerate(picking) if picks]
    for axis in axes:
        if isinstance(mask := indices[axis], _MaskAxis):
            if mask.size != x.shape[axis]:
                raise ShapeError(
                    f"a mask of size {mask.size} cannot index an axis of {x.shape[axis]}"
                )
            indices[axis] = mask.positions
    arrays = promotion.broadcast(*(promotion.as_value(indices[axis]) for axis in axes))
    rest = [axis for axis in range(x.rank) if axis not in axes]
    at = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    return take_at(x, dict(zip(axes, arrays, strict=True)), rest[:at], rest[at:])
