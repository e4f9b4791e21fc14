"""Ops that move elements without computing any. Inside a kernel they are only indexing."""

from collections.abc import Sequence
from typing import Any

from opweave import dims
from opweave.devices import DeviceRef
from opweave.dialect.core import promotion, python_floats
from opweave.dialect.core.definition import composite, primitive, wrapper
from opweave.dialect.core.elementwise import Reader
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Axis, AxisOrder, normalize_axis
from opweave.dialect.core.scalar import Index, Scalar
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.math.arithmetic import cast
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.checks import bind_dim, require_equal
from opweave.dims import DimLike
from opweave.dtypes import COMPLEX, INTEGERS, DType, complex_dtype, real_dtype
from opweave.errors import ArgumentError, ShapeError

__all__ = [
    "along_axis", "as_complex", "as_pairs", "as_words", "broadcast_op", "broadcast_to", "flatten",
    "move", "move_axis",
    "permute", "rebind", "rebind_op", "reshape", "reshape_op", "squeeze", "transfer_to",
    "transfer_weakly", "transpose", "unbatched", "unsqueeze",
]  # fmt: skip


@primitive(name="broadcast_to", keeps_splats=True)
def broadcast_op(x: Value, shape: Shape) -> TensorType:
    """`x` repeated along new first axes and axes of size 1."""
    aligned = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.rank > len(shape) or any(have not in (1, want) for have, want in aligned):
        raise ShapeError(f"cannot broadcast {x.type} to {shape}")
    return x.tensor_type.with_shape(shape)


@broadcast_op.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    (x,) = op.operands
    aligned = zip(at[len(at) - x.rank :], x.shape, strict=True)
    return read(x, [0 if size == 1 else position for position, size in aligned])


@broadcast_op.batch
def _(op: Op, x: Value) -> Value:
    count, *rest = x.shape
    return broadcast_to(
        reshape(x, [count, *[1] * (len(op.shape) - len(rest)), *rest]), [count, *op.shape]
    )


def unbatched(x: Value) -> Value | None:
    """For batching rules: the one value that `x` repeats along its first axis, if it does."""
    op = producer(x, broadcast_op)
    return op.operands[0] if op and op.operands[0].shape == x.shape[1:] else None


@wrapper
def broadcast_to(x: Any, shape: Any, out_dims: Sequence[DimLike] | None = None) -> Value:
    """`x` repeated to fill `shape`, by NumPy's rule.

    If `shape` is a rank-1 tensor of sizes, `out_dims` names or states them.
    """
    if isinstance(shape, Value):
        promotion.check_dtype(shape, INTEGERS, "the shape")
        if out_dims is None or shape.shape != [len(out_dims)]:
            raise ArgumentError(
                f"the shape {shape.type} needs out_dims, with one dim for each size"
            )
        for axis, dim in enumerate(out_dims):
            bind_dim(cast(shape[axis], DType.int64), dim, "the shape differs from out_dims")
        shape = out_dims
    return broadcast_op(x, shape)


@primitive(keeps_splats=True)
def permute(x: Value, dims: AxisOrder) -> TensorType:
    """`x` with its axes reordered: axis `i` of the result is axis `dims[i]` of `x`."""
    if len(dims) != x.rank:
        raise ShapeError(f"{x.type} has {x.rank} axes, but the order lists {len(dims)}")
    return x.tensor_type.with_shape(x.shape[axis] for axis in dims)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


permute.element(lambda op, at, read: read(op.operands[0], [at[i] for i in _inverse(op.dims)]))
permute.transpose(lambda op, g: [permute(g, _inverse(op.dims))])
permute.batch(lambda op, x: permute(x, [0, *(axis + 1 for axis in op.dims)]))


@primitive(name="reshape", keeps_splats=True)
def reshape_op(x: Value, shape: Shape) -> TensorType:
    """The elements of `x` in row-major order, under another shape."""
    result = x.tensor_type.with_shape(shape)
    message, excess = f"cannot reshape {x.type} to {shape}", x.type.size - result.size
    has_one_sign = dims.is_nonnegative(excess) or dims.is_nonnegative(-excess)
    if has_one_sign and dims.unclamped(excess) != 0:  # Clamps alone may well cancel.
        raise ShapeError(message, f"It has {x.type.size} elements, not {result.size}.")
    require_equal(x.type.size, result.size, message)
    return result


@reshape_op.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    (x,) = op.operands
    before, after = list(x.shape), list(op.shape)
    # Axes that stay as they are keep their index, which spares a division that may not cancel.
    head = next((i for i, (a, b) in enumerate(zip(before, after)) if a != b), None)  # noqa: B905
    head = min(len(before), len(after)) if head is None else head
    tail = 0
    while tail < min(len(before), len(after)) - head and before[-1 - tail] == after[-1 - tail]:
        tail += 1
    offset = dims.flatten(at[head : len(after) - tail], after[head : len(after) - tail])
    middle = dims.unflatten(offset, before[head : len(before) - tail])
    return read(x, [*at[:head], *middle, *at[len(after) - tail :]])


reshape_op.transpose(lambda op, g: [reshape_op(g, op.operands[0].shape)])
reshape_op.batch(lambda op, x: reshape_op(x, [x.shape[0], *op.shape]))


@wrapper
def reshape(x: Any, shape: Sequence[DimLike]) -> Value:
    """The elements of `x` in row-major order, under another shape. One size may be -1."""
    x, sizes = promotion.as_value(x), Shape(shape)
    if -1 in sizes:
        rest = dims.product(sizes.replace(sizes.index(-1)))
        if sizes.count(-1) > 1 or rest == 0:
            raise ShapeError(f"the -1 in {sizes} is ambiguous")
        sizes = sizes.replace(sizes.index(-1), dims.quotient(x.type.size, rest))
    return reshape_op(x, sizes)


@primitive(name="rebind")
def rebind_op(x: Value, shape: Shape, message: str = "") -> TensorType:
    """`x` with its sizes spelled another way."""
    message = message or f"{x.type} does not have the shape {shape}"
    if len(shape) != x.rank:
        raise ShapeError(message)
    for have, want in zip(x.shape, shape, strict=True):
        require_equal(have, want, message)
    return x.tensor_type.with_shape(shape)


rebind_op.element(lambda op, at, read: read(op.operands[0], at))
rebind_op.transpose(lambda op, g: [rebind_op(g, op.operands[0].shape)])
rebind_op.batch(lambda op, x: rebind_op(x, [x.shape[0], *op.shape], op.message))


@wrapper
def rebind(x: Any, shape: Sequence[DimLike], message: str = "", layout: Any = None) -> Value:
    """`x` with its sizes spelled as `shape`. A new name takes the size; others are checked.

    A check that fails at run time raises `ShapeError` with `message`.
    """
    x, sizes = promotion.as_value(x), Shape(shape)
    for have, want in zip(x.shape, sizes, strict=False):
        if have != want and dims.symbol_name(want):
            bind_dim(
                literals.size(have), want, message or f"{x.type} does not have the shape {sizes}"
            )
    return rebind_op(x, sizes, message)


@primitive()
def transfer_to(x: Value, device: DeviceRef) -> TensorType:
    """`x` on `device`."""
    return TensorType(x.dtype, x.shape, DeviceRef.from_device(device))


def transfer_weakly(x: Value, device: DeviceRef) -> Value:
    """`transfer_to` for a Python number, which is taken from where it is."""
    return python_floats.emit(transfer_to, [x], {"device": device})[0]


@primitive()
def move(x: Value, device: DeviceRef) -> TensorType:
    """A `transfer_to` that copies, because the two devices do not share memory."""
    return TensorType(x.dtype, x.shape, device)


transfer_to.element(lambda op, at, read: read(op.operands[0], at))
transfer_to.transpose(lambda op, g: [transfer_to(g, op.operands[0].device)])
transfer_to.batch(lambda op, x: op.again(x))


@composite()
def transpose(x: Value, axis_1: Axis, axis_2: Axis) -> Value:
    """`x` with two axes swapped."""
    order = list(range(x.rank))
    order[axis_1], order[axis_2] = axis_2, axis_1
    return permute(x, order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return x if order == sorted(order) else permute(x, order)


def along_axis(vector: Value, axis: int, rank: int) -> Value:
    """`vector` shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(vector, [*vector.shape, *[1] * (rank - 1 - axis)])


@composite()
def squeeze(x: Value, axis: Axis) -> Value:
    """`x` without an axis of size 1."""
    if x.shape[axis] != 1:
        raise ShapeError(f"axis {axis} of {x.type} does not have size 1")
    return reshape(x, x.shape.replace(axis))


@composite()
def unsqueeze(x: Value, axis: int) -> Value:
    """`x` with a new axis of size 1, which is at `axis` in the result."""
    axis = normalize_axis(axis, x.rank + 1)
    return reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


@composite()
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    """`x` with the axes from `start_dim` through `end_dim` merged."""
    first, last = (normalize_axis(axis, max(x.rank, 1)) for axis in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"start_dim ({start_dim}) comes after end_dim ({end_dim})")
    merged = dims.product(x.shape[first : last + 1])
    return reshape(x, [*x.shape[:first], merged, *x.shape[last + 1 :]])


@primitive()
def as_words(x: Value) -> TensorType:
    """The memory of `x`, with each four i8 of its last axis read as one little-endian i32."""
    promotion.check_dtype(x, [DType.int8])
    if not x.rank or x.shape[-1] % 4 != 0:
        raise ShapeError(f"the last axis of {x.type} is not made of whole words")
    return TensorType(DType.int32, [*x.shape[:-1], x.shape[-1] // 4], x.device)


@primitive()
def as_pairs(z: Value) -> TensorType:
    """The memory of complex numbers, with a new last axis of their two parts."""
    promotion.check_dtype(z, COMPLEX)
    return TensorType(real_dtype(z.dtype), [*z.shape, 2], z.device)


@primitive()
def as_complex(pairs: Value) -> TensorType:
    """Undoes `as_pairs`."""
    promotion.check_dtype(pairs, [DType.float32, DType.float64])
    if pairs.shape[-1:] != (2,):
        raise ShapeError(f"the last axis of {pairs.type} is not a real and an imaginary part")
    return TensorType(complex_dtype(pairs.dtype), pairs.shape[:-1], pairs.device)
