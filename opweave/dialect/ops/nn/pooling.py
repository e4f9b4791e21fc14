"""Reductions over sliding windows, and `fold`, which adds such windows back into an image."""

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.math.arithmetic import convert, sign, widen
from opweave.dialect.ops.nn.spatial import PerAxis, per_axis
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.reductions import reduce_max
from opweave.dialect.ops.reduce.sliding_windows import overlap_add, windows
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.checks import require, require_equal
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.slicing import pad, slice_op
from opweave.dialect.ops.shape.views import permute, reshape
from opweave.dtypes import NUMBERS, DType, extremes
from opweave.errors import ShapeError

__all__ = ["avg_pool2d", "fold", "max_pool2d"]

OFFSETS = (4, 5)  # The axes that walk one window.


def _check_pair(sizes: Shape, name: str, least: int) -> None:
    if len(sizes) != 2:
        raise ShapeError(f"{name} must be (height, width), not {sizes}")
    for size in sizes:
        require(size - least, f"{name} must be at least {least}, not {sizes}")


def _patches(
    x: Value,
    fill: float,
    kernel_size: Shape,
    stride: PerAxis,
    dilation: PerAxis,
    padding: PerAxis,
    ceil_mode: bool,
) -> Value:
    """The windows of NHWC images that are surrounded by `fill`, as `[N, H, W, C, *kernel_size]`."""
    _check_pair(kernel_size, "kernel_size", least=1)
    strides, dilations = per_axis(stride, 2, "stride"), per_axis(dilation, 2, "dilation")
    sides = []
    for side, step in zip(per_axis(padding, 2, "padding", least=0), strides, strict=True):
        sides += [side, side + (step - 1) * ceil_mode]  # Rounds the number of windows up.
    if any(sides):
        x = pad(x, [0, 0, *sides, 0, 0], value=fill)
    return windows(x, [1, 2], kernel_size, strides, dilations)


def _pooled(reduced: Value) -> Value:
    return reshape(reduced, reduced.shape[:4])


@composite()
def max_pool2d(
    input: Value,
    kernel_size: Shape,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
) -> Value:
    """The largest element of each window of NHWC images. NaN wins, and the padding never does.

    `stride` is 1 by default, not the kernel size. `padding` is added on both sides of each axis.
    `ceil_mode` keeps a last window that overhangs the padding, even one that starts in it.
    """
    promotion.check_rank(input, 4, "the input")
    lowest, _ = extremes(input.dtype)
    patches = _patches(input, lowest, kernel_size, stride, dilation, padding, ceil_mode)
    return _pooled(reduce_max(patches, OFFSETS))


@composite()
def avg_pool2d(
    input: Value,
    kernel_size: Shape,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_boundary: bool = True,
) -> Value:
    """The mean of each window of NHWC images, with the windows of `max_pool2d`.

    With `count_boundary` every sum is divided by the whole kernel size, and without it by the
    number of elements that lie in the image. The mean of integers truncates.
    """
    promotion.check_rank(input, 4, "the input")
    promotion.check_dtype(input, NUMBERS, "the input")

    def window_sums(x: Value) -> Value:
        patches = _patches(x, 0, kernel_size, stride, dilation, padding, ceil_mode)
        return _pooled(reductions.sum(patches, OFFSETS))

    integers = DType.int64 if input.dtype.is_signed_integral() else DType.uint64
    total = window_sums(widen(input) if input.dtype.is_float() else input.cast(integers))
    if count_boundary:
        count = convert(literals.size(dims.product(kernel_size)), total.dtype)
    else:
        count = window_sums(full([1, *input.shape[1:3], 1], 1, total.dtype))
    mean = total / count if input.dtype.is_float() else sign(total) * (abs(total) // count)
    return convert(mean, input.dtype)


@composite()
def fold(
    input: Value,
    output_size: Shape,
    kernel_size: Shape,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
) -> Value:
    """Sliding blocks added into NCHW images whose height and width are `output_size`.

    `input` is `[batch, channels * kernel height * kernel width, blocks]`, as in PyTorch.
    """
    promotion.check_rank(input, 3, "the input")
    promotion.check_dtype(input, NUMBERS, "the input")
    _check_pair(output_size, "output_size", least=0)
    _check_pair(kernel_size, "kernel_size", least=1)
    strides, dilations = per_axis(stride, 2, "stride"), per_axis(dilation, 2, "dilation")
    sides = per_axis(padding, 2, "padding", least=0)
    lengths = [size + 2 * side for size, side in zip(output_size, sides, strict=True)]
    counts = Shape(
        (length - gap * (size - 1) - 1) // step + 1
        for length, size, step, gap in zip(lengths, kernel_size, strides, dilations, strict=True)
    )
    for count in counts:
        require(count, f"the kernel {kernel_size} does not fit the output {output_size}")
    (batch, rows, blocks), area = input.shape, dims.product(kernel_size)
    require(-(rows % area), f"axis 1 of {input.type} is no multiple of the kernel's {area}")
    message = f"the output has {counts[0]} x {counts[1]} blocks, but {input.type} has {blocks}"
    require_equal(dims.product(counts), blocks, message)
    patches = reshape(input, [batch, rows // area, *kernel_size, *counts])
    patches = permute(patches, [0, 1, 4, 5, 2, 3])
    padded = overlap_add(patches, [2, 3], lengths, strides, dilations)
    return slice_op(padded, [0, 0, *sides], [1] * 4, [*padded.shape[:2], *output_size])
