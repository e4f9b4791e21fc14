"""Joining, splitting and padding."""

import itertools
from collections.abc import Sequence
from typing import Literal

from opweave import dims
from opweave.dialect import ops, promotion, scalar
from opweave.dialect.definition import composite, primitive
from opweave.dialect.elementwise import Reader
from opweave.dialect.graph import Op
from opweave.dialect.parameters import Axis, Number, normalize_axis
from opweave.dialect.scalar import Index, Scalar
from opweave.dialect.types import Shape, TensorType
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import integer_range
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["chunk", "concat", "offsets_of", "pad", "split", "stack"]

MOST_CHUNKS = 2**16


def _promote_some(*values: object) -> list[Value]:
    if not values:
        raise ArgumentError("needs at least one tensor")
    return promotion.promote(*values)


@primitive(prepare=_promote_some)
def concat(original_vals: Sequence[Value], axis: Axis = 0) -> TensorType:
    """The tensors joined along an existing axis."""
    first = original_vals[0]
    for other in original_vals:
        if other.rank != first.rank or other.shape.replace(axis) != first.shape.replace(axis):
            raise ShapeError(f"{first.type} and {other.type} differ outside axis {axis}")
        if other.dtype is not first.dtype:
            raise DTypeError(f"{first.type} and {other.type} differ in dtype")
    length = dims.total(x.shape[axis] for x in original_vals)
    return first.tensor_type.with_shape(first.shape.replace(axis, length))


def offsets_of(sizes: Sequence[Size]) -> list[Size]:
    """Where each of some consecutive pieces starts."""
    return list(itertools.accumulate(sizes[:-1], initial=0))


@concat.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    result, sizes = scalar.constant(0, op.result.dtype), [x.shape[op.axis] for x in op.operands]
    for x, start, size in zip(op.operands, offsets_of(sizes), sizes, strict=True):
        position = at[op.axis] - start
        inside = scalar.within(position, size)
        element = read(x, [*at[: op.axis], position, *at[op.axis + 1 :]], inside)
        result = (
            element
            if x is op.operands[0] and start == 0
            else scalar.select(inside, element, result)
        )
    return result


@concat.transpose
def _(op: Op, g: Value) -> list[Value]:
    return split(g, [x.shape[op.axis] for x in op.operands], op.axis)


concat.batch(lambda op, *values: concat(values, op.axis + 1))


@composite(prepare=_promote_some)
def stack(values: Sequence[Value], axis: int = 0) -> Value:
    """Tensors of one shape, joined along a new axis."""
    for other in values:
        if other.shape != values[0].shape:
            raise ShapeError(f"{values[0].type} and {other.type} differ in shape")
    axis = normalize_axis(axis, values[0].rank + 1 if values else 0)
    return concat([ops.unsqueeze(x, axis) for x in values], axis)  # type: ignore[no-any-return]


@composite()
def split(x: Value, split_sizes: Shape, axis: Axis = 0) -> list[Value]:
    """`x` cut along `axis` into pieces of the given sizes."""
    message = f"the sizes {split_sizes} do not add up to axis {axis} of {x.type}"
    ops.require_equal(dims.total(split_sizes), x.shape[axis], message)
    pieces = zip(offsets_of(split_sizes), split_sizes, strict=False)
    return [ops.narrow(x, axis, start, size) for start, size in pieces]


split.transpose(
    lambda op, *gs: [
        ops.rebind_op(
            concat([*map(promotion.dense, gs, op.results)], op.axis), op.operands[0].shape
        )
    ]
)


@composite()
def chunk(x: Value, chunks: int, axis: Axis = 0) -> list[Value]:
    """`x` cut along `axis` into `chunks` equal pieces. `chunks` must divide the axis."""
    if not 1 <= chunks <= MOST_CHUNKS:
        raise ArgumentError(f"chunks must be at least 1 and at most {MOST_CHUNKS:,}, not {chunks}")
    size = x.shape[axis]
    ops.require(-(size % chunks), f"{chunks} chunks do not divide axis {axis} of {x.type}")
    return split(x, [size // chunks] * chunks, axis)


@primitive()
def pad(
    input: Value, paddings: Shape, mode: Literal["constant"] = "constant", value: Number = 0
) -> TensorType:
    """`input` surrounded by `value`. `paddings` is `[before, after]` per axis, first axis first."""
    if len(paddings) != 2 * input.rank:
        raise ShapeError(f"{input.type} needs {2 * input.rank} paddings, not {len(paddings)}")
    low, high = integer_range(input.dtype)
    is_whole = isinstance(value, int) or not input.dtype.is_float()
    if is_whole and not (low <= value <= high and float(value).is_integer()):
        raise DTypeError(f"{value} does not fit {input.dtype}")
    for padding in paddings:
        ops.require(padding, f"a padding cannot be negative, as in {paddings}")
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
pad.vjp(lambda op, g: [ops.slice_op(g, op.paddings[::2], [1] * g.rank, op.operands[0].shape)])
pad.batch(lambda op, x: pad(x, [0, 0, *op.paddings], value=op.value))
