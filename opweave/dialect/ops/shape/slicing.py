"""A strided box of a tensor, at fixed or run-time offsets: reading, replacing and padding it."""

from collections.abc import Sequence
from typing import Literal

from opweave.dialect.core import promotion, scalar
from opweave.dialect.core.definition import primitive
from opweave.dialect.core.elementwise import Reader
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Number
from opweave.dialect.core.scalar import Index, Scalar
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.creation import constant, zeros_like
from opweave.dialect.ops.shape.views import reshape
from opweave.dims import Size
from opweave.dtypes import DType, integer_range
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["dynamic_slice", "narrow", "pad", "row_of", "slice_op", "update_slice", "with_row"]


def _check_box(x: Value, steps: Sequence[int], *others: Sequence[object]) -> None:
    if any(len(listed) != x.rank for listed in (steps, *others)):
        raise ShapeError(f"needs a start, a step and a size for each axis of {x.type}")
    if 0 in steps:
        raise ArgumentError("a step cannot be 0")


@primitive(name="slice")
def slice_op(x: Value, starts: Shape, steps: Sequence[int], shape: Shape) -> TensorType:
    """The elements `x[start + i * step]`, for each index `i` of `shape`."""
    _check_box(x, steps, starts, shape)
    for axis, (size, start, step, count) in enumerate(
        zip(x.shape, starts, steps, shape, strict=True)
    ):
        first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        message = f"the slice is out of range for axis {axis} of {x.type}"
        require(first, message, "bounds", unless_zero=count)
        require(size - 1 - last, message, "bounds", unless_zero=count)
    return x.tensor_type.with_shape(shape)


@slice_op.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    box = zip(op.starts, op.steps, at, strict=True)
    return read(op.operands[0], [start + step * i for start, step, i in box])


@slice_op.transpose
def _(op: Op, g: Value) -> list[Value]:
    (x,) = op.operands
    if set(op.steps) == {1} and g.type.is_static and x.type.is_static and g.type.size:
        box = zip(op.starts, g.shape, x.shape, strict=True)
        return [pad(g, [p for start, count, size in box for p in (start, size - start - count)])]
    return [update_slice(zeros_like(x), g, [*map(literals.size, op.starts)], op.steps)]


slice_op.batch(lambda op, x: slice_op(x, [0, *op.starts], [1, *op.steps], [x.shape[0], *op.shape]))


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` positions of one axis."""
    axis %= x.rank
    starts, steps = [0] * axis + [start] + [0] * (x.rank - axis - 1), [1] * x.rank
    steps[axis] = step
    return slice_op(x, starts, steps, x.shape.replace(axis, count))


def _check_starts(starts: Sequence[Value]) -> None:
    for start in starts:
        promotion.check_rank(start, 0, "a start")
        promotion.check_dtype(start, [DType.int64], "a start")


@primitive()
def dynamic_slice(
    x: Value, starts: Sequence[Value], steps: Sequence[int], shape: Shape
) -> TensorType:
    """`ow.slice` with starts that are computed. A negative one counts from the end."""
    _check_box(x, steps, starts, shape)
    _check_starts(starts)
    return x.tensor_type.with_shape(shape)


def box_index(op: Op, at: Index, shape: Sequence[Size], read: Reader) -> list[Size]:
    """Where an element of the box of a `dynamic_slice` or an `update_slice` lies."""
    x = op.operands[0]
    box = zip(op.operands[len(op.operands) - x.rank :], x.shape, shape, op.steps, at, strict=True)
    return [read.start(start, size, count, step) + step * i for start, size, count, step, i in box]


dynamic_slice.element(lambda op, at, read: read(op.operands[0], box_index(op, at, op.shape, read)))


@dynamic_slice.transpose
def _(op: Op, g: Value) -> list[Value | None]:
    x, *starts = op.operands
    return [update_slice(zeros_like(x), g, starts, op.steps), *[None] * len(starts)]


@primitive()
def update_slice(
    x: Value, source: Value, starts: Sequence[Value], steps: Sequence[int]
) -> TensorType:
    """`x` with a box replaced by `source`. It works in place if nothing reads `x` later."""
    _check_box(x, steps, starts, source.shape)
    _check_starts(starts)
    promotion.check_storable(x, source)
    return x.tensor_type


@update_slice.transpose
def _(op: Op, g: Value) -> list[Value | None]:
    _, source, *starts = op.operands
    inside = dynamic_slice(g, starts, op.steps, source.shape)
    return [op.again(g, zeros_like(source), *starts), inside, *[None] * len(starts)]


def row_of(stacked: Value, at: Value) -> Value:
    """`stacked[at]`, for a loop's counter, which may be on another device."""
    return stacked[promotion.moved(at, stacked.device)]


def with_row(stacked: Value, at: Value, row: Value) -> Value:
    """`stacked` with position `at` of its first axis replaced."""
    first = constant(0, DType.int64, stacked.device)
    starts = [promotion.moved(at, stacked.device), *[first] * row.rank]
    return update_slice(stacked, reshape(row, [1, *row.shape]), starts, [1] * stacked.rank)


@primitive()
def pad(
    input: Value, paddings: Shape, mode: Literal["constant"] = "constant", value: Number = 0
) -> TensorType:
    """`input` surrounded by `value`. `paddings` is `[before, after]` per axis, first axis first."""
    if len(paddings) != 2 * input.rank:
        raise ShapeError(f"{input.type} needs {2 * input.rank} paddings, not {len(paddings)}")
    low, high = integer_range(input.dtype)
    is_whole = isinstance(value, int) or not input.dtype.is_inexact()
    if is_whole and not (low <= value <= high and float(value).is_integer()):
        raise DTypeError(f"{value} does not fit {input.dtype}")
    for padding in paddings:
        require(padding, f"a padding cannot be negative, as in {paddings}")
    sides = zip(input.shape, paddings[::2], paddings[1::2], strict=True)
    return input.tensor_type.with_shape(before + size + after for size, before, after in sides)


@pad.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    (x,), inside, index = op.operands, scalar.TRUE, []
    for i, size, before, after in zip(
        at, x.shape, op.paddings[::2], op.paddings[1::2], strict=True
    ):
        index.append(i - before)
        inside &= scalar.TRUE if before == 0 else scalar.nonnegative(i - before)
        inside &= scalar.TRUE if after == 0 else scalar.nonnegative(before + size - 1 - i)
    return scalar.select(inside, read(x, index, inside), op.value)


pad.jvp(lambda op, tangent: pad(tangent, op.paddings))


pad.vjp(lambda op, g: [slice_op(g, op.paddings[::2], [1] * g.rank, op.operands[0].shape)])


pad.batch(lambda op, x: pad(x, [0, 0, *op.paddings], value=op.value))
