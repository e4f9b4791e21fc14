"""The `tensor` dialect."""

from collections.abc import Iterator, Sequence
from typing import Any

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Value
from opweave.dialect.mlir import ir
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, BoundsError
from opweave.passes.importing import accesses
from opweave.passes.importing.lanes import Item, Lanes
from opweave.passes.importing.reader import Reader, as_index, dtype_of, rule, with_shape
from opweave.passes.importing.scalars import as_signed


def mixed(static: Sequence[int], operands: Iterator[Item]) -> list[Item]:
    """MLIR's lists of numbers, in which a mark stands for the next operand."""
    mark = ir.ShapedType.get_dynamic_size()
    return [next(operands) if number == mark else number for number in static]


def _shape(reader: Reader, op: Any, operands: Sequence[Item]) -> list[Size]:
    return [*map(reader.size, mixed(op.result.type.shape, iter(operands)))]


@rule("tensor.empty", "bufferization.alloc_tensor")
def _(reader: Reader, op: Any, *sizes: Item) -> Value:
    """Zeros, since no kernel may compute on memory that nothing wrote."""
    copies = [
        x for x, given in zip(sizes, op.operands, strict=True) if given.type == op.result.type
    ]
    if copies:
        return reader.tensor(copies[0])
    return ops.full(_shape(reader, op, sizes), 0, dtype_of(op.result.type))


@rule("tensor.splat")
def _(reader: Reader, op: Any, value: Item, *sizes: Item) -> Value:
    return promotion.conform(reader.tensor(value), _shape(reader, op, sizes))


@rule("tensor.from_elements")
def _(reader: Reader, op: Any, *elements: Item) -> Value:
    shape, values = op.result.type.shape, [*map(reader.tensor, elements)]
    made = (
        ops.reshape(ops.stack(values), shape)
        if values
        else ops.full(shape, 0, dtype_of(op.result.type))
    )
    reader.elements[made] = elements
    return made


@rule("tensor.generate")
def _(reader: Reader, op: Any, *sizes: Item) -> Value:
    lanes = Lanes.over(_shape(reader, op, sizes))
    if 0 in lanes.shape:
        return ops.full(lanes.shape, 0, dtype_of(op.result.type))
    with reader.changed(lanes=lanes):
        return lanes.spread(*reader.region(op.regions[0], lanes.index))


@rule("tensor.rank")
def _(reader: Reader, op: Any, x: Value) -> Size:
    return x.rank


@rule("tensor.dim")
def _(reader: Reader, op: Any, x: Value, axis: Item) -> Item:
    if not isinstance(axis, int):
        return accesses.read(reader.lanes, ops.shape_to_tensor(x.shape), [axis])
    if not 0 <= axis < x.rank:
        raise BoundsError(f"{x.type} has no axis {axis}")
    return x.shape[axis]


@rule("tensor.extract")
def _(reader: Reader, op: Any, x: Value, *index: Item) -> Item:
    known = reader.elements.get(x, ())
    if len(index) == 1 and isinstance(index[0], int) and 0 <= index[0] < len(known):
        if isinstance(op.result.type, ir.IndexType):
            return known[index[0]]
    return accesses.read(reader.lanes, x, index)


@rule("tensor.insert")
def _(reader: Reader, op: Any, value: Item, x: Value, *index: Item) -> Value:
    element = ops.reshape(reader.tensor(value), [1] * x.rank)
    return (
        ops.update_slice(x, element, accesses.checked_index(reader.lanes, x, index), [1] * x.rank)
        if index
        else element
    )


class _Box:
    """The offsets, sizes and strides of a slice."""

    def __init__(self, reader: Reader, op: Any, operands: Sequence[Item]) -> None:
        given = iter(operands)
        self.offsets, sizes, self.strides = (
            mixed(op.attributes[f"static_{part}"], given)
            for part in ("offsets", "sizes", "strides")
        )
        self.shape = [*map(reader.size, sizes)]
        # One element has no stride, and may state any.
        pairs = zip(self.strides, self.shape, strict=True)
        self.strides = [1 if size == 1 else stride for stride, size in pairs]
        self.steps = [stride for stride in self.strides if isinstance(stride, int) and stride]
        self.is_regular = len(self.steps) == len(self.strides)

    def points(self) -> tuple[Lanes, list[Item]]:
        lanes = Lanes.over(self.shape)
        axes = zip(self.offsets, self.strides, lanes.index, strict=True)
        return lanes, [lanes.compute("add", at, lanes.compute("mul", by, i)) for at, by, i in axes]


def _kept_axes(sizes: Sequence[int], stated: Sequence[int]) -> list[int]:
    """The axes of a slice, less those of size 1 that its type leaves out."""
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if size != 1 or stated[len(kept) : len(kept) + 1] == [1]:
            kept.append(axis)
    return kept


@rule("tensor.extract_slice")
def _(reader: Reader, op: Any, x: Value, *operands: Item) -> Value:
    box = _Box(reader, op, operands)
    if not box.is_regular:
        lanes, index = box.points()
        part = lanes.spread(accesses.read(lanes, x, index))
    elif any(isinstance(offset, Value) for offset in box.offsets):
        part = ops.dynamic_slice(
            x, accesses.checked_index(reader.lanes, x, box.offsets), box.steps, box.shape
        )
    else:
        part = ops.slice_op(x, box.offsets, box.steps, box.shape)
    kept = _kept_axes(op.attributes["static_sizes"], op.result.type.shape)
    return ops.reshape(part, [box.shape[axis] for axis in kept])


@rule("tensor.insert_slice")
def insert_slice(reader: Reader, op: Any, source: Value, x: Value, *operands: Item) -> Value:
    box = _Box(reader, op, operands)
    wanted = [size for size in box.shape if size != 1]
    if len(wanted) == sum(size != 1 for size in source.shape):
        source = with_shape(ops.reshape(source, [n for n in source.shape if n != 1]), wanted)
    part = ops.reshape_op(source, box.shape)
    if not box.is_regular:
        lanes, index = box.points()
        return accesses.write(lanes, x, index, part)
    return (
        ops.update_slice(x, part, accesses.checked_index(reader.lanes, x, box.offsets), box.steps)
        if x.rank
        else part
    )


@rule("tensor.collapse_shape")
def _(reader: Reader, op: Any, x: Value) -> Value:
    groups = op.attributes["reassociation"]
    return ops.reshape_op(x, [dims.product(x.shape[i.value] for i in group) for group in groups])


@rule("tensor.expand_shape")
def _(reader: Reader, op: Any, x: Value, *sizes: Item) -> Value:
    shape = mixed(op.attributes["static_output_shape"], iter(sizes))
    return ops.reshape_op(x, [*map(reader.size, shape)])


@rule("tensor.reshape")
def _(reader: Reader, op: Any, x: Value, sizes: Value) -> Value:
    stated = op.result.type.shape
    given = reader.elements.get(sizes) or [as_signed(sizes[axis]) for axis in range(len(stated))]
    pairs = zip(stated, given, strict=True)
    return ops.reshape_op(x, [reader.size(own) if n < 0 else n for n, own in pairs])


@rule("tensor.concat")
def _(reader: Reader, op: Any, *parts: Value) -> Value:
    axis = op.attributes["dim"].value
    return ops.concat(
        [with_shape(x, parts[0].shape.replace(axis, x.shape[axis])) for x in parts], axis
    )


def padded(x: Value, paddings: Sequence[Size], fill: Value) -> Value:
    """`ops.pad`, for a `fill` that may be computed. A negative padding cuts."""
    grown = [dims.maximum(padding, 0) for padding in paddings]
    if (known := ops.splat_value(fill)) is not None:
        whole = ops.pad(x, grown, value=int(known) if x.dtype is DType.bool else known)
    else:
        inside = ops.pad(ops.full(x.shape, True), grown)
        whole = ops.where(inside, ops.pad(x, grown), fill)
    starts = [more - given for more, given in zip(grown[::2], paddings[::2], strict=True)]
    sides = zip(x.shape, paddings[::2], paddings[1::2], strict=True)
    return ops.slice_op(whole, starts, [1] * x.rank, [*map(dims.total, sides)])


@rule("tensor.pad")
def _(reader: Reader, op: Any, x: Value, *operands: Item) -> Value:
    given = iter(operands)
    low, high = (
        [*map(reader.size, mixed(op.attributes[f"static_{side}"], given))]
        for side in ("low", "high")
    )
    paddings = [size for pair in zip(low, high, strict=True) for size in pair]
    lanes = Lanes.over([*map(dims.total, zip(low, x.shape, high, strict=True))])
    inside = padded(ops.full(x.shape, True), paddings, ops.constant(False))
    with reader.changed(lanes=lanes.where(~inside)):
        (fill,) = reader.tensors(op.regions[0], lanes.index)
    if not fill.rank:
        return padded(x, paddings, fill)
    return ops.where(inside, padded(x, paddings, ops.full([], 0, x.dtype)), fill)


def _tuples(x: Value, axes: Sequence[int], indices: Value) -> tuple[Lanes, list[Item]]:
    """The points of a gather or a scatter: each tuple of indices, and the other axes of `x`."""
    *outer, depth = indices.shape
    if depth != len(axes):
        raise ArgumentError(f"the last axis of {indices.type} must be {len(axes)}")
    lanes = Lanes.over([*outer, *(1 if axis in axes else n for axis, n in enumerate(x.shape))])
    positions, index = ops.convert(as_signed(indices), DType.int64), lanes.index
    picked = (accesses.read(lanes, positions, [*index[: len(outer)], i]) for i in range(len(axes)))
    chosen: dict[int, Item] = dict(zip(axes, map(as_index, picked), strict=True))
    return lanes, [chosen.get(axis, i) for axis, i in enumerate(index[len(outer) :])]


@rule("tensor.gather")
def _(reader: Reader, op: Any, x: Value, indices: Value) -> Value:
    axes = list(op.attributes["gather_dims"])
    lanes, index = _tuples(x, axes, indices)
    found, outer = lanes.spread(accesses.read(lanes, x, index)), indices.rank - 1
    kept = [n for axis, n in enumerate(found.shape) if axis - outer not in axes]
    return found if op.result.type.rank == found.rank else ops.reshape(found, kept)


@rule("tensor.scatter")
def _(reader: Reader, op: Any, source: Value, x: Value, indices: Value) -> Value:
    lanes, index = _tuples(x, list(op.attributes["scatter_dims"]), indices)
    return accesses.write(lanes, x, index, ops.reshape_op(source, lanes.shape))
