"""Cutting images into patches: overlapping ones for convolutions, and tiles for attention."""

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.nn.spatial import PerAxis, per_axis
from opweave.dialect.ops.reduce import sliding_windows
from opweave.dialect.ops.shape.checks import require, require_equal
from opweave.dialect.ops.shape.slicing import pad, slice_op
from opweave.dialect.ops.shape.views import flatten, move_axis, reshape, transpose
from opweave.errors import ShapeError

__all__ = ["im2col", "window_partition", "window_unpartition"]


@composite()
def im2col(
    input: Value,
    kernel_size: Shape,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
) -> Value:
    """The patch that a convolution would read at each position, as a row.

    `input` is `[batch, channels, *sizes]`, with one axis for each entry of `kernel_size`. The
    result is `[batch, *positions, channels * kernel area]`. `padding` adds zeros on both sides.
    """
    count = len(kernel_size)
    if not count or input.rank != count + 2:
        raise ShapeError(
            f"the kernel {kernel_size} does not fit {input.type}",
            "The input is [batch, channels, *sizes], and the kernel has an entry for each size.",
        )
    strides, dilations = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
    sides = [side for side in (0, 0, *per_axis(padding, count, "padding", least=0)) for _ in "<>"]
    patches = sliding_windows.windows(
        pad(input, sides), range(2, input.rank), kernel_size, strides, dilations
    )
    return flatten(move_axis(patches, 1, count + 1), count + 1)


@composite()
def window_partition(input: Value, size: PerAxis) -> Value:
    """NHWC images cut into windows, as `[batch * windows, *size, channels]`, row by row.

    Zeros fill the windows that cross the bottom or right edge.
    """
    promotion.check_rank(input, 4, "the input")
    (batch, height, width, channels), (tall, wide) = input.shape, per_axis(size, 2, "size")
    rows, columns = dims.ceil_divide(height, tall), dims.ceil_divide(width, wide)
    padded = pad(input, [0, 0, 0, rows * tall - height, 0, columns * wide - width, 0, 0])
    grid = reshape(padded, [batch, rows, tall, columns, wide, channels])
    return flatten(transpose(grid, 2, 3), 0, 2)


@composite()
def window_unpartition(windows: Value, height: DimParameter, width: DimParameter) -> Value:
    """The inverse of `window_partition`: NHWC images of the given height and width."""
    promotion.check_rank(windows, 4, "the windows")
    count, tall, wide, channels = windows.shape
    for size in (tall, wide, height, width):
        require(size - 1, f"neither {windows.type} nor a {height} x {width} image may be empty")
    rows, columns = dims.ceil_divide(height, tall), dims.ceil_divide(width, wide)
    batch = dims.quotient(count, rows * columns)
    message = f"{windows.type} is no whole number of images of {rows} x {columns} windows"
    require_equal(batch * rows * columns, count, message)
    grid = transpose(reshape(windows, [batch, rows, columns, tall, wide, channels]), 2, 3)
    padded = reshape(grid, [batch, rows * tall, columns * wide, channels])
    return slice_op(padded, [0] * 4, [1] * 4, [batch, height, width, channels])
