"""The ops of linalg that are no single loop nest, and ours for what linalg cannot say."""

from collections.abc import Sequence
from typing import Any

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core.nodes import Value
from opweave.dialect.text.attributes import decoded
from opweave.dims import Size
from opweave.errors import ArgumentError
from opweave.passes.importing import accesses
from opweave.passes.importing.lanes import Item, Lanes
from opweave.passes.importing.reader import Reader, rule, with_shape
from opweave.passes.importing.reductions import COMBINERS, as_operand, as_result
from opweave.passes.importing.tensors import mixed, padded


@rule("linalg.softmax")
def _(reader: Reader, op: Any, x: Value, out: Value) -> Value:
    return ops.softmax(x, op.attributes["dimension"].value)


def _tiling(
    reader: Reader, op: Any, operands: Sequence[Item], rank: int
) -> tuple[dict[int, Size], list[int]]:
    """The tile of each axis that has one, and the order of the packed axes after splitting."""
    tiles = mixed(op.attributes["static_inner_tiles"], iter(operands))
    sizes = dict(zip(op.attributes["inner_dims_pos"], map(reader.size, tiles), strict=True))
    outer = list(op.attributes["outer_dims_perm"] if "outer_dims_perm" in op.attributes else ())
    starts = [axis + sum(tiled < axis for tiled in sizes) for axis in range(rank)]
    return sizes, [
        *(starts[axis] for axis in outer or range(rank)),
        *(starts[a] + 1 for a in sizes),
    ]


@rule("linalg.pack")
def _(reader: Reader, op: Any, x: Value, out: Value, *operands: Item) -> Value:
    fills = op.attributes["operandSegmentSizes"][2]
    tiles, order = _tiling(reader, op, operands[fills:], x.rank)
    split = [out.shape[order.index(axis)] for axis in range(out.rank)]
    sizes = iter(split)
    whole = [next(sizes) * (next(sizes) if axis in tiles else 1) for axis in range(x.rank)]
    if fills:
        paddings = [n for have, want in zip(x.shape, whole, strict=True) for n in (0, want - have)]
        x = padded(x, paddings, reader.tensor(operands[0]))
    return ops.permute(ops.reshape_op(with_shape(x, whole), split), order)


@rule("linalg.unpack")
def _(reader: Reader, op: Any, x: Value, out: Value, *operands: Item) -> Value:
    tiles, order = _tiling(reader, op, operands, out.rank)
    split = ops.permute(x, [order.index(axis) for axis in range(x.rank)])
    sizes = iter(split.shape)
    whole = [next(sizes) * (next(sizes) if axis in tiles else 1) for axis in range(out.rank)]
    return ops.slice_op(ops.reshape_op(split, whole), [0] * out.rank, [1] * out.rank, out.shape)


def _option(op: Any, name: str, kind: type, choices: Any = None) -> Any:
    """MLIR checks nothing of our ops inside kernels."""
    value = decoded(op.attributes, name) if name in op.attributes else None
    if not isinstance(value, kind) or (choices is not None and value not in choices):
        raise ArgumentError(f"{name} cannot be {value!r}")
    return value


def _operands(op: Any, operands: Sequence[Item], count: int) -> list[Value]:
    tensors = [x for x in operands if isinstance(x, Value)]
    if (len(tensors), len(operands), len(op.results)) != (count, count, 1):
        raise ArgumentError(f"it takes {count} tensors and gives one")
    return tensors


def _last_axis(op: Any, x: Value) -> tuple[Value, int]:
    """A stage along an axis of size 1 has no such loop, and states none."""
    axes = _option(op, "along", tuple, [(), *((axis,) for axis in range(x.rank))])
    return (x, axes[0]) if axes else (ops.reshape(x, [*x.shape, 1]), x.rank)


_INSTRUCTIONS = [name for name in COMBINERS if not name.endswith("numf")]


@rule("ow.kernel_scan")
def _(reader: Reader, op: Any, *operands: Item) -> Value:
    (x,), instruction = _operands(op, operands, 1), _option(op, "combine", str, _INSTRUCTIONS)
    terms, axis = _last_axis(op, as_operand(instruction, x))
    options = (_option(op, name, bool) for name in ("exclusive", "reverse"))
    found = ops.cumulative(terms, COMBINERS[instruction], axis, *options)
    return as_result(ops.reshape(found, x.shape), x.dtype)


@rule("ow.kernel_sort")
def _(reader: Reader, op: Any, *operands: Item) -> Value:
    if len(operands) == 2:  # The second is how many of the first ranks it gives.
        (x,) = _operands(op, operands[:1], 1)
        _option(op, "along", tuple, [(x.rank - 1,)])
        return ops.sort_order(x, reader.size(operands[1]))
    (x,) = _operands(op, operands, 1)
    keys, axis = _last_axis(op, x)
    return ops.reshape(
        ops.move_axis(ops.sort_order(ops.move_axis(keys, axis, -1)), -1, axis), x.shape
    )


@rule("ow.kernel_scatter")
def _(reader: Reader, op: Any, *operands: Item) -> Value:
    x, values, offsets = _operands(op, operands, 3)
    instruction = _option(op, "combine", str, ["", *_INSTRUCTIONS])
    flat, lanes = ops.reshape_op(x, [dims.product(x.shape)]), Lanes.over(values.shape)
    if not instruction:
        return ops.reshape_op(accesses.write(lanes, flat, [offsets], values), x.shape)
    flat, values = as_operand(instruction, flat), as_operand(instruction, values)
    found = accesses.write(lanes, flat, [offsets], values, COMBINERS[instruction])
    return ops.reshape_op(as_result(found, x.dtype), x.shape)
