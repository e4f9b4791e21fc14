"""Reversing and rotating axes, and the paddings that are made from a tensor's own elements."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from opweave import dims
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
    is_fixed = isinstance(shift, numbers.Integral) and dims.is_nonnegative(size)
    if is_fixed and (isinstance(size, int) or abs(int(shift)) < 2**31):
        # A remainder by a dim that is 0 is the shift itself.
        moved = dims.maximum(dims.minimum(int(shift) % size, size), 0) if size != 0 else 0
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


Border = Callable[
    [Value, int, Size, bool], Value
]  # Of a tensor, axis and width, and if at the end.


def _pieces(x: Value, paddings: Shape, border: Border, axis: int) -> list[Value]:
    before, after = (
        [] if width == 0 else [border(x, axis, width, is_end)]
        for width, is_end in zip(paddings[2 * axis :], (False, True), strict=False)
    )
    return [*before, x, *after]


def _bordered(x: Value, paddings: Shape, border: Border) -> Value:
    """`x` between its borders on each side of each axis."""
    if len(paddings) != 2 * x.rank:
        raise ShapeError(f"{x.type} needs {2 * x.rank} paddings, not {len(paddings)}")
    for padding in paddings:
        require(padding, f"a padding cannot be negative, as in {paddings}")
    for axis in reversed(range(x.rank)):
        pieces = _pieces(x, paddings, border, axis)
        x = concat(pieces, axis) if len(pieces) > 1 else x
    return x


def _bordered_at_once(x: Value, paddings: Shape, border: Border) -> Value:
    """The same, with each piece bordered on its own, so that one kernel reads them all from `x`."""

    def along(part: Value, axes: Sequence[int]) -> Value:
        if not axes:
            return part
        pieces = _pieces(part, paddings, border, axes[0])
        return concat([along(piece, axes[1:]) for piece in pieces], axes[0])

    padded = [
        axis for axis in range(x.rank) if any(n != 0 for n in paddings[2 * axis : 2 * axis + 2])
    ]
    return along(x, padded) if len(padded) <= 3 else _bordered(x, paddings, border)


def _mirrored(x: Value, axis: int, width: Size, is_end: bool) -> Value:
    size = x.shape[axis]
    message = f"a padding of {width} must be less than axis {axis}, whose size is {size}"
    require(size - 1 - width, message, unless_zero=width)
    return narrow(x, axis, size - 2 if is_end else width, width, step=-1)


def _repeated(x: Value, axis: int, width: Size, is_end: bool) -> Value:
    size = x.shape[axis]
    require(size - 1, f"axis {axis} is empty, so it has no edge to repeat")
    edge = narrow(x, axis, size - 1 if is_end else 0, 1)
    return broadcast_to(edge, x.shape.replace(axis, width))


def _wrapped(x: Value, axis: int, width: Size, is_end: bool) -> Value:
    size = x.shape[axis]
    require(size - width, f"a padding of {width} exceeds axis {axis}, whose size is {size}")
    return narrow(x, axis, 0 if is_end else size - width, width)


@composite()
def reflection_pad(input: Value, paddings: Shape) -> Value:
    """`input` surrounded by its mirror image, which does not repeat the edge itself.

    `paddings` is as in `pad`, and each must be less than the size of its axis.
    """
    return _bordered(input, paddings, _mirrored)


@composite()
def replication_pad(input: Value, paddings: Shape) -> Value:
    """`input` surrounded by copies of its edges. `paddings` is as in `pad`."""
    return _bordered(input, paddings, _repeated)


@composite()
def circular_pad(input: Value, paddings: Shape) -> Value:
    """`input` continued at each end by its other end.

    `paddings` is as in `pad`, and none may exceed the size of its axis.
    """
    return _bordered(input, paddings, _wrapped)


reflection_pad.shortcut(lambda op, x: _bordered_at_once(x, op.paddings, _mirrored))
replication_pad.shortcut(lambda op, x: _bordered_at_once(x, op.paddings, _repeated))
circular_pad.shortcut(lambda op, x: _bordered_at_once(x, op.paddings, _wrapped))
