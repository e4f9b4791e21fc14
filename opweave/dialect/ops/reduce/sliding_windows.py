"""Sliding windows and their transpose, from which convolutions and pools are built."""

import math
from collections.abc import Sequence

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.definition import composite, primitive
from opweave.dialect.core.elementwise import Reader
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import AxisOrder
from opweave.dialect.core.scalar import Index, Scalar
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.slicing import pad, slice_op
from opweave.dialect.ops.shape.views import reshape
from opweave.dims import Size
from opweave.errors import ArgumentError, ShapeError

__all__ = ["overlap_add", "spread_windows", "windows"]


def _check_geometry(axes: Sequence[int], sizes: Shape, *steps: Sequence[int]) -> None:
    if any(len(listed) != len(axes) for listed in (sizes, *steps)):
        raise ShapeError("needs a size, a stride and a dilation for each axis")
    if any(step < 1 for listed in steps for step in listed):
        raise ArgumentError("strides and dilations must be at least 1")


@primitive()
def windows(
    x: Value, axes: AxisOrder, sizes: Shape, strides: Sequence[int], dilations: Sequence[int]
) -> TensorType:
    """Every window that fits: `out[.., o, .., w] = x[.., o * stride + w * dilation, ..]`.

    Each of `axes` counts the windows along it, and their offsets are new last axes.
    """
    _check_geometry(axes, sizes, strides, dilations)
    shape = list(x.shape)
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations, strict=True):
        require(size - 1, "a window cannot be empty")
        span = dilation * (size - 1) + 1
        shape[axis] = (shape[axis] - span) // stride + 1
        require(shape[axis], f"a window of {span} does not fit axis {axis} of {x.type}")
    return x.tensor_type.with_shape([*shape, *sizes])


@windows.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    (x,) = op.operands
    index = list(at[: x.rank])
    for axis, stride, dilation, w in zip(
        op.axes, op.strides, op.dilations, at[x.rank :], strict=True
    ):
        index[axis] = index[axis] * stride + w * dilation
    return read(x, index)


@windows.transpose
def _(op: Op, g: Value) -> list[Value]:
    lengths = [op.operands[0].shape[axis] for axis in op.axes]
    return [overlap_add(g, op.axes, lengths, op.strides, op.dilations)]


def _next_axes(op: Op, x: Value) -> Value:
    return op.again(x, axes=tuple(axis + 1 for axis in op.axes))


windows.batch(_next_axes)


@primitive()
def spread_windows(
    x: Value, axes: AxisOrder, lengths: Shape, strides: Sequence[int], dilations: Sequence[int]
) -> TensorType:
    """For each position of `lengths`, the elements of windows that lie there, filled up with 0.

    With a stride, only some of a window's offsets can reach a position, so the last axes shrink.
    """
    _check_geometry(axes, lengths, strides, dilations)
    if any(axis >= x.rank - len(axes) for axis in axes):
        raise ShapeError(f"the last {len(axes)} axes of {x.type} are window offsets")
    shape = list(x.shape)
    for last, (axis, length, stride, dilation) in enumerate(
        zip(axes, lengths, strides, dilations, strict=True), -len(axes)
    ):
        shape[axis] = length
        shape[last] = dims.ceil_divide(shape[last], stride // math.gcd(stride, dilation))
    return x.tensor_type.with_shape(shape)


@spread_windows.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    (x,), index, inside = op.operands, list(at), scalar.TRUE
    steps = zip(op.axes, op.strides, op.dilations, strict=True)
    for last, (axis, stride, dilation) in enumerate(steps, -len(op.axes)):
        # The offsets `w` that solve `o * stride + w * dilation == position` are a period apart.
        common = math.gcd(stride, dilation)
        period, position = stride // common, dims.quotient(at[axis], common)
        first = position * pow(dilation // common, -1, period) % period
        index[last] = first + at[last] * period
        index[axis] = dims.quotient(position - index[last] * (dilation // common), period)
        inside &= scalar.within(index[axis], x.shape[axis])
        inside &= scalar.nonnegative(position * common - at[axis])
        if x.shape[last] % period != 0:
            inside &= scalar.nonnegative(x.shape[last] - 1 - index[last])
    return scalar.select(inside, read(x, index, inside), 0)


@composite()
def overlap_add(
    x: Value, axes: AxisOrder, lengths: Shape, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """The transpose of `windows`: adds each window into `lengths` positions, where it lies."""
    spread = spread_windows(x, axes, lengths, strides, dilations)
    rank = x.rank - len(axes)
    return reshape(reductions.sum(spread, range(rank, x.rank)), spread.shape[:rank])


@overlap_add.transpose
def _(op: Op, g: Value) -> list[Value]:
    (x,) = op.operands
    sizes, paddings = x.shape[g.rank :], list[Size]([0] * 2 * g.rank)
    for axis, size, stride, dilation in zip(op.axes, sizes, op.strides, op.dilations, strict=True):
        reach = (x.shape[axis] - 1) * stride + dilation * (size - 1) + 1
        paddings[2 * axis + 1] = dims.maximum(reach - g.shape[axis], 0)
    every = windows(pad(g, paddings), op.axes, sizes, op.strides, op.dilations)
    return [slice_op(every, [0] * x.rank, [1] * x.rank, x.shape)]


overlap_add.batch(_next_axes)
