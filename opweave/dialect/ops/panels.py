"""The form that `qmatmul` takes on a CPU: a product with blocks that were repacked into panels.

A panel interleaves the blocks of 32 rows word by word. So each vector lane has an output of its
own, and nothing is ever summed across lanes.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Literal

from opweave import dims
from opweave.dialect import ops, promotion, scalar
from opweave.dialect.blocks import FileBlock, PanelBlock
from opweave.dialect.definition import primitive
from opweave.dialect.elementwise import Reader
from opweave.dialect.graph import Op
from opweave.dialect.ops.quantized import STEP, QuantizationEncoding, block_format
from opweave.dialect.scalar import Index, Scalar
from opweave.dialect.types import TensorType
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ShapeError

__all__ = ["as_words", "panel_product", "qmatmul_by_panels", "to_panels"]

PANEL = 32
MOST_DEPTH = 2**17  # The steps of a row are added one after another in f32.


@primitive()
def as_words(x: Value) -> TensorType:
    """The memory of `x`, with each four i8 of its last axis read as one little-endian i32."""
    promotion.check_dtype(x, [DType.int8])
    if not x.rank or x.shape[-1] % 4 != 0:
        raise ShapeError(f"the last axis of {x.type} is not made of whole words")
    return TensorType(DType.int32, [*x.shape[:-1], x.shape[-1] // 4], x.device)


def _panel_type(
    encoding: QuantizationEncoding, part: str, rows: Size, blocks: Size, like: Value
) -> TensorType:
    layout = block_format(encoding)
    dtype, count = (DType.float16, layout.units) if part == "units" else (DType.int32, layout.words)
    return TensorType(dtype, [dims.ceil_divide(rows, PANEL), blocks, count, PANEL], like.device)


@primitive()
def to_panels(
    x: Value, encoding: QuantizationEncoding, part: Literal["units", "words"]
) -> TensorType:
    """A part of each block, as `[panel, block, part, row]`. The last row fills its panel."""
    promotion.check_dtype(x, [DType.uint8])
    promotion.check_rank(x, 2, "the blocks")
    if x.shape[1] % encoding.block_size != 0:
        raise ShapeError(f"the rows of {x.type} are not whole {encoding.name} blocks")
    return _panel_type(encoding, part, x.shape[0], x.shape[1] // encoding.block_size, x)


@to_panels.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    (x,), layout, (panel, number, part, lane) = op.operands, block_format(op.encoding), at
    row = dims.minimum(panel * PANEL + lane, x.shape[0] - 1)
    block = FileBlock(layout, lambda byte: read(x, [row, number * layout.size + byte]))
    return block.unit(part) if op.part == "units" else block.panel_word(part)


@primitive()
def panel_product(
    units: Value, words: Value, lhs: Sequence[Value], encoding: QuantizationEncoding, columns: int
) -> TensorType:
    """`lhs @ weights.T`, for the first `columns` rows of weights in panels.

    `lhs` is one tensor `[rows, steps, 32]` of f32, or three for 8-bit levels: their words, their
    scales, and what their sums add. That is an i32 for each group of weights with a bias, and an
    f32 to multiply by the offset otherwise.
    """
    layout = block_format(encoding)
    if not lhs or lhs[0].rank != 3 or units.rank != 4:
        raise ShapeError("needs panels of rank 4 and rows of rank 3")
    rows, blocks = lhs[0].shape[0], units.shape[1]
    sums = (DType.float32, 1) if layout.has_offsets else (DType.int32, STEP // layout.group)
    parts = [(DType.int32, STEP // 4), (DType.float32, 1), sums]
    wanted = [_panel_type(encoding, part, columns, blocks, units) for part in ("units", "words")]
    wanted += [
        TensorType(dtype, [rows, blocks * layout.weights // STEP, count], units.device)
        for dtype, count in (parts if len(lhs) > 1 else [(DType.float32, STEP)])
    ]
    if (given := [x.type for x in (units, words, *lhs)]) != wanted:
        raise ShapeError(f"takes {wanted}, but is given {given}")
    return TensorType(DType.float32, [rows, columns], units.device)


def step_product(op: Op, at: Index, read: Reader) -> Scalar:
    """What 32 weights add to a `panel_product`, at `[row, column, block, step]`."""
    (units, words, *lhs), (row, column, number, step) = op.operands, at
    layout = block_format(op.encoding)

    def of_block(x: Value, part: Size) -> Scalar:
        return read(x, [column // PANEL, number, part, column % PANEL])

    def of_row(x: Value, part: int) -> Scalar:
        return read(x, [row, number * (layout.weights // STEP) + step, part])

    block = PanelBlock(functools.partial(of_block, units), functools.partial(of_block, words))
    # Positions 16 apart often share a word, which then needs a register only briefly.
    positions = sorted(range(0, STEP, 4), key=lambda i: (i // layout.group, i % 16))
    found = {i: layout.decode(block, step * STEP + i) for i in positions}
    if len(lhs) == 1:
        (weight, factor), *rest = [
            (layout.weight(four, (four.levels >> 8 * j) & 255), of_row(lhs[0], i + j))
            for i, four in found.items()
            for j in range(4)
        ]
        total = weight * factor
        for weight, factor in rest:
            total = scalar.fma(weight, factor, total)
        return total
    (levels, scales, sums), scaled = lhs, []
    for first in range(0, STEP, layout.group):
        total = of_row(sums, first // layout.group) if layout.bias else found[0].levels.like(0)
        for i in (i for i in positions if first <= i < first + layout.group):
            small = not layout.has_wide_levels
            total = scalar.dot(total, found[i].levels, of_row(levels, i // 4), small)
        scaled.append(total.convert(DType.float32) * found[first].scale)
    product: Scalar = functools.reduce(operator.add, scaled)
    if (offset := found[0].offset) is None:
        return product * of_row(scales, 0)
    return scalar.fma(product, of_row(scales, 0), offset * of_row(sums, 0))


def qmatmul_by_panels(
    lhs: Value, rhs: Value, encoding: QuantizationEncoding, activations: str
) -> Value | None:
    """A `qmatmul` as a `panel_product`, if it can be one."""
    if lhs.device.is_gpu() or lhs.dtype is DType.float64 or not rhs.type.is_static:
        return None
    layout, (columns, length) = block_format(encoding), rhs.shape.static_dims
    depth, rows = length // layout.size * layout.weights, dims.product(lhs.shape[:-1])
    if columns < PANEL or not 0 < depth <= MOST_DEPTH or lhs.shape[-1] != depth:
        return None
    x = ops.reshape(ops.widen(lhs), [rows, depth])
    if activations == "int8":
        levels, scales = ops.eight_bit_groups(x)
        shape = [rows, depth // STEP, STEP // layout.group]
        sums = ops.sum(ops.reshape(ops.cast(levels, DType.int32), [*shape, layout.group]))
        sums = ops.reshape(sums, shape)
        added = (
            ops.cast(sums, DType.float32) * scales if layout.has_offsets else sums * -layout.bias
        )
        parts = [as_words(levels), scales, added]
    else:
        parts = [ops.reshape(x, [rows, depth // STEP, STEP])]
    panels = [to_panels(rhs, encoding, part) for part in ("units", "words")]
    product = panel_product(*panels, parts, encoding, columns)
    return ops.convert(ops.reshape(product, [*lhs.shape[:-1], columns]), lhs.dtype)
