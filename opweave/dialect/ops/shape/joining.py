"""Joining and splitting."""

import itertools
from collections.abc import Sequence

from opweave import dims
from opweave.dialect.core import promotion, scalar
from opweave.dialect.core.definition import composite, primitive
from opweave.dialect.core.elementwise import Reader
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Axis, normalize_axis
from opweave.dialect.core.scalar import Index, Scalar
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.shape.checks import require, require_equal
from opweave.dialect.ops.shape.slicing import narrow
from opweave.dialect.ops.shape.views import rebind_op, unsqueeze
from opweave.dims import Size
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["chunk", "concat", "offsets_of", "split", "stack"]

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
    return concat([unsqueeze(x, axis) for x in values], axis)


@composite()
def split(x: Value, split_sizes: Shape, axis: Axis = 0) -> list[Value]:
    """`x` cut along `axis` into pieces of the given sizes."""
    message = f"the sizes {split_sizes} do not add up to axis {axis} of {x.type}"
    require_equal(dims.total(split_sizes), x.shape[axis], message)
    pieces = zip(offsets_of(split_sizes), split_sizes, strict=False)
    return [narrow(x, axis, start, size) for start, size in pieces]


split.transpose(
    lambda op, *gs: [
        rebind_op(concat([*map(promotion.dense, gs, op.results)], op.axis), op.operands[0].shape)
    ]
)


@composite()
def chunk(x: Value, chunks: int, axis: Axis = 0) -> list[Value]:
    """`x` cut along `axis` into `chunks` equal pieces. `chunks` must divide the axis."""
    if not 1 <= chunks <= MOST_CHUNKS:
        raise ArgumentError(f"chunks must be at least 1 and at most {MOST_CHUNKS:,}, not {chunks}")
    size = x.shape[axis]
    require(-(size % chunks), f"{chunks} chunks do not divide axis {axis} of {x.type}")
    return split(x, [size // chunks] * chunks, axis)
