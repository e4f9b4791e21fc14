"""Reading and replacing a strided box of a tensor, at fixed or run-time offsets."""

from collections.abc import Sequence

from opweave.dialect import ops, promotion
from opweave.dialect.definition import primitive
from opweave.dialect.elementwise import Reader
from opweave.dialect.graph import Op
from opweave.dialect.scalar import Index, Scalar
from opweave.dialect.types import Shape, TensorType
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["dynamic_slice", "narrow", "row_of", "slice_op", "update_slice", "with_row"]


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
        ops.require(first, message, "bounds", unless_zero=count)
        ops.require(size - 1 - last, message, "bounds", unless_zero=count)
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
        return [
            ops.pad(g, [p for start, count, size in box for p in (start, size - start - count)])
        ]
    return [update_slice(ops.zeros_like(x), g, [*map(ops.size, op.starts)], op.steps)]


slice_op.batch(lambda op, x: slice_op(x, [0, *op.starts], [1, *op.steps], [x.shape[0], *op.shape]))


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` positions of one axis."""
    axis %= x.rank
    starts, steps = [0] * axis + [start] + [0] * (x.rank - axis - 1), [1] * x.rank
    steps[axis] = step
    return slice_op(x, starts, steps, x.shape.replace(axis, count))  # type: ignore[no-any-return]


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
    return [update_slice(ops.zeros_like(x), g, starts, op.steps), *[None] * len(starts)]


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
    return [op.again(g, ops.zeros_like(source), *starts), inside, *[None] * len(starts)]


def _shared(starts: Sequence[Value]) -> list[Value] | None:
    """The starts for a batch, with one for its new axis, if every lane has the same."""
    found = [start for start in map(ops.unbatched, starts) if start is not None]
    return [ops.size(0), *found] if len(found) == len(starts) else None


def _positions(
    x: Value, starts: Sequence[Value], steps: Sequence[int], shape: Shape
) -> list[Value]:
    """The index of each element of boxes that start elsewhere in each lane."""
    indices = [ops.iota(shape, 0)]
    for axis, (start, step) in enumerate(zip(starts, steps, strict=True), 1):
        size = ops.size(x.shape[axis])
        first = ops.reshape(
            ops.where(start < 0, start + size, start), [shape[0], *[1] * len(steps)]
        )
        position = first + ops.iota(shape, axis) * step
        indices.append(ops.where(position < 0, size, position))  # Must fail, not wrap again.
    return indices


@dynamic_slice.batch
def _(op: Op, x: Value, *starts: Value) -> Value:
    shape = Shape([x.shape[0], *op.shape])
    if shared := _shared(starts):
        return dynamic_slice(x, shared, [1, *op.steps], shape)  # type: ignore[no-any-return]
    return ops.take(x, _positions(x, starts, op.steps, shape))  # type: ignore[no-any-return]


@update_slice.batch
def _(op: Op, x: Value, source: Value, *starts: Value) -> Value:
    if shared := _shared(starts):
        return update_slice(x, source, shared, [1, *op.steps])  # type: ignore[no-any-return]
    return ops.put(x, source, _positions(x, starts, op.steps, source.shape))  # type: ignore[no-any-return]


def row_of(stacked: Value, at: Value) -> Value:
    """`stacked[at]`, for a loop's counter, which may be on another device."""
    return stacked[promotion.moved(at, stacked.device)]


def with_row(stacked: Value, at: Value, row: Value) -> Value:
    """`stacked` with position `at` of its first axis replaced."""
    first = ops.constant(0, DType.int64, stacked.device)
    starts = [promotion.moved(at, stacked.device), *[first] * row.rank]
    return update_slice(stacked, ops.reshape(row, [1, *row.shape]), starts, [1] * stacked.rank)  # type: ignore[no-any-return]
