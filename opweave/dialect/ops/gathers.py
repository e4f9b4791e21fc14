"""Reading and writing at positions that come from data."""

from collections.abc import Mapping, Sequence

from opweave import dims
from opweave.dialect import ops, promotion, scalar
from opweave.dialect.definition import composite, primitive
from opweave.dialect.elementwise import Reader
from opweave.dialect.graph import Op
from opweave.dialect.parameters import Axis
from opweave.dialect.scalar import Index, Scalar
from opweave.dialect.types import Shape, TensorType
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import INTEGERS, NUMBERS, DType
from opweave.errors import ShapeError

__all__ = ["as_positions", "embedding", "gather", "put", "take", "take_at"]


def as_positions(indices: Value) -> Value:
    """Integer indices as i64."""
    promotion.check_dtype(indices, INTEGERS, "the indices")
    if indices.dtype is DType.uint64:  # The largest would otherwise count from the end.
        indices = ops.minimum(indices, 2**63 - 1)
    return ops.convert(indices, DType.int64)


def _check_indices(x: Value, indices: Sequence[Value]) -> Shape:
    if len(indices) != x.rank or not indices or any(i.shape != indices[0].shape for i in indices):
        raise ShapeError(f"needs one index tensor for each axis of {x.type}, all of one shape")
    for axis, positions in enumerate(indices):
        promotion.check_dtype(positions, [DType.int64], "the indices")
        message = f"axis {axis} of {x.type} is empty, so every index is out of range"
        if x.shape[axis] not in positions.shape:
            ops.require(x.shape[axis] - 1, message, "bounds", unless_zero=positions.type.size)
    return indices[0].shape


@primitive()
def take(x: Value, indices: Sequence[Value]) -> TensorType:
    """`x[indices[0], indices[1], ...]`, with an i64 tensor of one shape for each axis.

    Negative indices count from the end. Use `iota` for an axis that is simply walked.
    """
    return x.tensor_type.with_shape(_check_indices(x, indices))


def scattered_index(op: Op, at: Index, read: Reader) -> list[Size]:
    """Where an element of a `take` or a `put` lies."""
    x = op.operands[0]
    indices = op.operands[len(op.operands) - x.rank :]
    return [read.position(i, at, size) for i, size in zip(indices, x.shape, strict=True)]


@take.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    x, place = op.operands[0], scattered_index(op, at, read)
    walked, used = (set().union(*map(scalar.loops_in, index)) for index in (at, place))
    # A read may be lifted out of a loop that it ignores. If that loop is empty, `x` may be too.
    return read(x, place, scalar.TRUE if walked <= used else scalar.nonnegative(x.type.size - 1))


@take.transpose
def _(op: Op, g: Value) -> list[Value | None]:
    x, *indices = op.operands
    total = put(ops.widen(ops.zeros_like(x)), ops.widen(g), indices, accumulate=True)
    return [ops.convert(total, x.dtype), *[None] * len(indices)]


take.batch(lambda op, x, *indices: take(x, [ops.iota(indices[0].shape, 0), *indices]))


@primitive()
def put(
    x: Value,
    updates: Value,
    indices: Sequence[Value],
    accumulate: bool = False,
    prechecked: bool | None = None,
) -> TensorType:
    """`x` with `updates` stored at, or added to, the places that `take` would read.

    Updates apply in row-major order, so the last one to a place stands. If the indices are
    `prechecked`, one out of range raises nothing, and stands for 0.
    """
    if _check_indices(x, indices) != updates.shape:
        raise ShapeError(f"the updates {updates.type} differ in shape from the indices")
    promotion.check_storable(x, updates)
    if accumulate:
        promotion.check_dtype(x, NUMBERS)
    return x.tensor_type


@put.transpose
def _(op: Op, g: Value) -> list[Value | None]:
    x, updates, *indices = op.operands
    picked, untouched = take(g, indices), [None] * len(indices)
    if op.accumulate:
        return [g, picked, *untouched]
    order = ops.reshape(ops.iota([dims.product(updates.shape)], 0), updates.shape)
    stood = take(put(ops.full(x.shape, 0, DType.int64), order, indices), indices) == order
    return [put(g, ops.zeros_like(updates), indices), ops.where(stood, picked, 0), *untouched]


put.batch(
    lambda op, x, updates, *indices: put(
        x, updates, [ops.iota(updates.shape, 0), *indices], op.accumulate
    )
)


def take_at(
    x: Value, picked: Mapping[int, Value], before: Sequence[int], after: Sequence[int]
) -> Value:
    """Picks along some axes by index tensors of one shape, which goes between the other axes."""
    middle = next(iter(picked.values())).shape
    shape = [*(x.shape[axis] for axis in before), *middle, *(x.shape[axis] for axis in after)]
    indices = {axis: ops.iota(shape, at) for at, axis in enumerate(before)}
    indices |= {axis: ops.iota(shape, at - len(after)) for at, axis in enumerate(after)}
    for axis, positions in picked.items():
        aligned = ops.reshape(as_positions(positions), [*middle, *[1] * len(after)])
        indices[axis] = promotion.conform(aligned, shape)
    return take(x, [indices[axis] for axis in range(x.rank)])  # type: ignore[no-any-return]


@composite()
def gather(input: Value, indices: Value, axis: Axis) -> Value:
    """The slices of `input` at `indices` along `axis`, as `np.take`. Negative indices wrap."""
    return take_at(input, {axis: indices}, range(axis), range(axis + 1, input.rank))


@composite()
def embedding(input: Value, weight: Value, padding_idx: int | None = None) -> Value:
    """The row of `weight` for each integer in `input`. A negative one raises `IndexError`.

    The row `padding_idx` gets no derivative.
    """
    promotion.check_rank(weight, 2, "the weight")
    ids, count = as_positions(input), weight.shape[0]
    rows = gather(weight, ops.where(ids < 0, count, ids), 0)
    if padding_idx is None:
        return rows
    padding = padding_idx + count if padding_idx < 0 else padding_idx
    for slack in (padding, count - 1 - padding):
        ops.require(slack, f"padding_idx {padding_idx} is no row of {weight.type}")
    return ops.where(ops.unsqueeze(ids, -1) == padding, ops.stop_gradient(rows), rows)
