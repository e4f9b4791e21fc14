"""Cutting images into patches: overlapping ones for convolutions, and tiles for attention."""

from opweave import dims
from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite
from opweave.dialect.ops.spatial import PerAxis, per_axis
from opweave.dialect.parameters import DimParameter
from opweave.dialect.types import Shape
from opweave.dialect.value import Value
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
    patches = ops.windows(
        ops.pad(input, sides), range(2, input.rank), kernel_size, strides, dilations
    )
    return ops.flatten(ops.move_axis(patches, 1, count + 1), count + 1)


@composite()
def window_partition(input: Value, size: PerAxis) -> Value:
    """NHWC images cut into windows, as `[batch * windows, *size, channels]`, row by row.

    Zeros fill the windows that cross the bottom or right edge.
    """
    promotion.check_rank(input, 4, "the input")
    (batch, height, width, channels), (tall, wide) = input.shape, per_axis(size, 2, "size")
    rows, columns = dims.ceil_divide(height, tall), dims.ceil_divide(width, wide)
    padded = ops.pad(input, [0, 0, 0, rows * tall - height, 0, columns * wide - width, 0, 0])
    grid = ops.reshape(padded, [batch, rows, tall, columns, wide, channels])
    return ops.flatten(ops.transpose(grid, 2, 3), 0, 2)


@composite()
def window_unpartition(windows: Value, height: DimParameter, width: DimParameter) -> Value:
    """The inverse of `window_partition`: NHWC images of the given height and width."""
    promotion.check_rank(windows, 4, "the windows")
    count, tall, wide, channels = windows.shape
    for size in (tall, wide, height, width):
        ops.require(size - 1, f"neither {windows.type} nor a {height} x {width} image may be empty")
    rows, columns = dims.ceil_divide(height, tall), dims.ceil_divide(width, wide)
    batch = dims.quotient(count, rows * columns)
    message = f"{windows.type} is no whole number of images of {rows} x {columns} windows"
    ops.require_equal(batch * rows * columns, count, message)
    grid = ops.transpose(ops.reshape(windows, [batch, rows, columns, tall, wide, channels]), 2, 3)
    padded = ops.reshape(grid, [batch, rows * tall, columns * wide, channels])
    return ops.slice_op(padded, [0] * 4, [1] * 4, [batch, height, width, channels])  # type: ignore[no-any-return]
