"""Reversing and rotating axes, and the paddings that are made from a tensor's own elements."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axes, normalize_axis
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.indexing.gathers import gather
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.joining import concat, split
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.slicing import narrow, slice_op
from opweave.dialect.ops.shape.views import broadcast_to, flatten, reshape
from opweave.dims import Size
from opweave.dtypes import INTEGERS, DType
from opweave.errors import ShapeError

__all__ = ["circular_pad", "flip", "reflection_pad", "replication_pad", "roll"]


@composite()
def flip(x: Value, axis: Axes = -1) -> Value:
    """`x` in reverse order along an axis or a tuple of axes."""
    starts = [size - 1 if i in axis and size != 0 else 0 for i, size in enumerate(x.shape)]
    return slice_op(x, starts, [-1 if i in axis else 1 for i in range(x.rank)], x.shape)


flip.transpose(lambda op, g: [op.again(g)])


def _rolled(x: Value, shift: Any, axis: int) -> Value:
    size = x.shape[axis]
    if isinstance(shift, numbers.Integral) and isinstance(size, int):
        moved = int(shift) % max(size, 1)
        return concat(split(x, [size - moved, moved], axis)[::-1], axis)
    distance = promotion.as_value(shift)
    promotion.check_dtype(distance, INTEGERS, "a shift")
    promotion.check_rank(distance, 0, "a shift")
    # A negative position counts from the end.
    return gather(x, iota([size], 0) - convert(distance, DType.int64) % size, axis)


@wrapper
def roll(x: Any, shifts: Any, axis: int | Sequence[int] | None = None) -> Value:
    """`x` moved `shifts` positions up `axis`, with what leaves at the end coming in at the start.

    Both may be tuples, and a shift may be traced. Without `axis`, `x` rolls as if it were flat.
    """
    x = promotion.as_value(x)
    if axis is None:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    shifts, axes = (v if isinstance(v, Sequence) else [v] for v in (shifts, axis))
    if len(shifts) != len(axes):
        raise ShapeError(f"there are {len(shifts)} shifts for {len(axes)} axes")
    for shift, along in zip(shifts, axes, strict=True):
        x = _rolled(x, shift, normalize_axis(along, x.rank))
    return x  # type: ignore[no-any-return]


def _bordered(
    x: Value, paddings: Shape, border: Callable[[Value, int, Size, bool], Value]
) -> Value:
    """`x` between `border(x, axis, width, is_end)` on each side of each axis."""
    if len(paddings) != 2 * x.rank:
        raise ShapeError(f"{x.type} needs {2 * x.rank} paddings, not {len(paddings)}")
    for padding in paddings:
        require(padding, f"a padding cannot be negative, as in {paddings}")
    for axis in reversed(range(x.rank)):
        before, after = (
            [] if width == 0 else [border(x, axis, width, is_end)]
            for width, is_end in zip(paddings[2 * axis :], (False, True), strict=False)
        )
        x = concat([*before, x, *after], axis) if before or after else x
    return x


@composite()
def reflection_pad(input: Value, paddings: Shape) -> Value:
    """`input` surrounded by its mirror image, which does not repeat the edge itself.

    `paddings` is as in `pad`, and each must be less than the size of its axis.
    """

    def mirrored(x: Value, axis: int, width: Size, is_end: bool) -> Value:
        size = x.shape[axis]
        message = f"a padding of {width} must be less than axis {axis} of {input.type}"
        require(size - 1 - width, message, unless_zero=width)
        return narrow(x, axis, size - 2 if is_end else width, width, step=-1)

    return _bordered(input, paddings, mirrored)


@composite()
def replication_pad(input: Value, paddings: Shape) -> Value:
    """`input` surrounded by copies of its edges. `paddings` is as in `pad`."""

    def repeated(x: Value, axis: int, width: Size, is_end: bool) -> Value:
        size = x.shape[axis]
        require(size - 1, f"axis {axis} of {input.type} is empty, so it has no edge to repeat")
        edge = narrow(x, axis, size - 1 if is_end else 0, 1)
        return broadcast_to(edge, x.shape.replace(axis, width))

    return _bordered(input, paddings, repeated)


@composite()
def circular_pad(input: Value, paddings: Shape) -> Value:
    """`input` continued at each end by its other end.

    `paddings` is as in `pad`, and none may exceed the size of its axis.
    """

    def wrapped(x: Value, axis: int, width: Size, is_end: bool) -> Value:
        size = x.shape[axis]
        require(size - width, f"a padding of {width} exceeds axis {axis} of {input.type}")
        return narrow(x, axis, 0 if is_end else size - width, width)

    return _bordered(input, paddings, wrapped)
