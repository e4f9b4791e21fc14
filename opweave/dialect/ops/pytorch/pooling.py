"""PyTorch's pools, over any number of spatial axes between the batch and the channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, with_checked_options, wrapper
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Axes
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.indexing.gathers import gather
from opweave.dialect.ops.math.arithmetic import cast, convert, maximum, minimum, widen
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.nn.spatial import PerAxis, SpatialSizes, per_axis
from opweave.dialect.ops.reduce import reductions, sliding_windows
from opweave.dialect.ops.reduce.reductions import reduce_max, reduce_min
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.slicing import pad
from opweave.dialect.ops.shape.views import along_axis, flatten, move_axis, reshape, squeeze
from opweave.dims import Size
from opweave.dtypes import FLOATS, DType, extremes
from opweave.errors import ArgumentError

__all__ = [
    "adaptive_avg_pool", "adaptive_avg_pool2d", "adaptive_max_pool", "adaptive_max_pool2d",
    "avg_pool", "max_pool", "max_pool_with_indices",
]  # fmt: skip

NOWHERE = 2**62  # The place of a window's element that lies outside the image.


def _places(x: Value) -> Value:
    """The row-major position of each pixel in its image, as `[1, *spatial, 1]`."""
    spatial = x.shape[1:-1]
    return reshape(iota([dims.product(spatial)], 0), [1, *spatial, 1])


def _winner(
    patches: Value, places: Value, largest: Value, axis: Sequence[int], nowhere: int = NOWHERE
) -> Value:
    """The place of the first maximum, or else of the last NaN, as in PyTorch."""
    ranks = where(patches != patches, ~places, where(patches == largest, places, nowhere))
    best = reduce_min(ranks, axis)
    return where(best < 0, ~best, best)


@composite()
def first_max(patches: Value, places: Value, axis: Axes) -> Value:
    """`reduce_max`, whose derivative goes wholly to the first tied element, or the last NaN."""
    return reduce_max(patches, axis)


def _at_winner(op: Op, d: Value) -> Value:
    patches, places = op.operands
    window = [size if axis in op.axis else 1 for axis, size in enumerate(places.shape)]
    if not isinstance(count := dims.product(window), int) or count >= 2**31 - 1:
        return where(places == _winner(patches, places, op.result, op.axis), d, 0)
    # Places within the window are in the same order, and take half the lanes.
    own = cast(reshape(iota([count], 0), window), DType.int32)
    winner = _winner(patches, where(places == NOWHERE, count, own), op.result, op.axis, count)
    return where(own == winner, d, 0)


first_max.jvp(lambda op, tangent, _: reductions.sum(_at_winner(op, tangent), op.axis))
first_max.vjp(lambda op, g: [_at_winner(op, g), None])
first_max.batch(lambda op, *operands: first_max(*operands, [axis + 1 for axis in op.axis]))


def _largest(x: Value, patches_of: Callable[[Value, float], Value]) -> tuple[Value, Value]:
    """Each window's maximum and its place. `patches_of(x, fill)` puts the window's axes last."""
    patches, places = patches_of(x, extremes(x.dtype)[0]), patches_of(_places(x), NOWHERE)
    window, shape = range(x.rank, patches.rank), patches.shape[: x.rank]
    largest = first_max(patches, places, window)
    winner = _winner(patches, places, largest, window)
    return reshape(largest, shape), reshape(winner, shape)


class _Windows:
    """The windows of a pool. With `ceil_mode`, the last may overhang but starts in the image."""

    def __init__(
        self,
        kernel: Shape,
        stride: PerAxis | None,
        dilation: PerAxis,
        padding: PerAxis,
        ceil_mode: bool,
    ) -> None:
        count, self.kernel = len(kernel), kernel
        if stride is None and kernel.static_dims != list(kernel):
            raise ArgumentError(f"the symbolic kernel_size {kernel} needs a stride")
        for size in kernel:
            require(size - 1, f"kernel_size must be at least 1, not {kernel}")
        self.strides = per_axis(kernel.static_dims if stride is None else stride, count, "stride")
        self.dilations = per_axis(dilation, count, "dilation")
        self.padding, self.sides = per_axis(padding, count, "padding", least=0), list[Size]()
        for size, step, gap, side in zip(
            kernel, self.strides, self.dilations, self.padding, strict=True
        ):
            require(size - 2 * side, f"the padding {padding} exceeds half the kernel {kernel}")
            self.sides += [
                side,
                dims.minimum(side + step - 1, gap * (size - 1)) if ceil_mode else side,
            ]

    def __call__(self, x: Value, fill: float) -> Value:
        padded = pad(x, [0, 0, *self.sides, 0, 0], value=fill)
        return sliding_windows.windows(
            padded, range(1, x.rank - 1), self.kernel, self.strides, self.dilations
        )


@composite()
def max_pool_with_indices(
    input: Value,
    kernel_size: SpatialSizes,
    stride: PerAxis | None = None,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    """`max_pool`, and the i64 row-major position of each maximum within its image.

    The first of several equal elements wins, but the last of several NaNs. A dilated window that
    holds only padding has the position `2 ** 62`.
    """
    return _largest(input, _Windows(kernel_size, stride, dilation, padding, ceil_mode))


@composite()
def max_pool(
    input: Value,
    kernel_size: SpatialSizes,
    stride: PerAxis | None = None,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
) -> Value:
    """PyTorch's `max_pool1d`, `2d` and `3d`, of `[batch, *spatial, channels]`. NaN wins.

    Unlike in `max_pool2d`, `stride` defaults to the kernel size, no window starts in the padding
    at the end, and the first of several equal elements gets the whole derivative.
    """
    return _largest(input, _Windows(kernel_size, stride, dilation, padding, ceil_mode))[0]


@composite()
def avg_pool(
    input: Value,
    kernel_size: SpatialSizes,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """PyTorch's `avg_pool1d`, `2d` and `3d`, with the windows of `max_pool`.

    Each sum is divided by `divisor_override`, or else by the number of its elements that lie in
    the image or, with `count_include_pad`, in the padding.
    """
    promotion.check_dtype(input, FLOATS, "the input")
    if divisor_override == 0:
        raise ArgumentError("divisor_override cannot be 0")
    windows = _Windows(kernel_size, stride, 1, padding, ceil_mode)
    patches = windows(widen(input), 0)
    total = reshape(
        reductions.sum(patches, range(input.rank, patches.rank)), patches.shape[: input.rank]
    )
    counts = []
    for axis, (size, step, side) in enumerate(
        zip(kernel_size, windows.strides, windows.padding, strict=True), 1
    ):
        if not ceil_mode and (count_include_pad or not side):
            counts.append(literals.size(size))
            continue
        start, margin = iota([total.shape[axis]], 0) * step - side, side * count_include_pad
        stop = minimum(start + size, input.shape[axis] + margin)
        counts.append(along_axis(stop - maximum(start, -margin), axis, input.rank))
    divisor = divisor_override or math.prod(counts[1:], start=counts[0])
    return convert(total / cast(divisor, total.dtype), input.dtype)


def _bins(x: Value, axis: int, count: Size, fill: float) -> tuple[Value, Value]:
    """`axis` cut into `count` bins, with their elements on a new last axis; and each bin's size.

    Bin `i` reaches from `floor(i * size / count)` to `ceil((i + 1) * size / count)`.
    """
    size = x.shape[axis]
    require(count, f"an output size cannot be negative, but one is {count}")
    require(size - 1, f"axis {axis} of {x.type} is empty, so it has nothing to pool")
    if count != 0 and size % count == 0:
        split = reshape(x, x.shape.replace(axis, count, size // count))
        return move_axis(split, axis + 1, -1), literals.size(size // count)
    bins = iota([count, 1], 0)
    start, stop = bins * size // count, ((bins + 1) * size + count - 1) // count
    positions = start + iota([1, dims.ceil_divide(size, count) + 1], 1)
    picked = gather(x, minimum(positions, size - 1), axis)
    inside = along_axis(positions < stop, axis, x.rank)
    sizes = along_axis(flatten(stop - start), axis, x.rank)
    return move_axis(where(inside, picked, fill), axis + 1, -1), sizes


@composite()
def adaptive_avg_pool(input: Value, output_size: SpatialSizes) -> Value:
    """The means of `[batch, *spatial, channels]` over a grid of `output_size` bins.

    Bin `i` of `n` reaches from `floor(i * size / n)` to `ceil((i + 1) * size / n)`.
    """
    promotion.check_dtype(input, FLOATS, "the input")
    x = widen(input)
    for axis, count in enumerate(output_size, 1):
        binned, sizes = _bins(x, axis, count, 0)
        x = squeeze(reductions.sum(binned), -1) / cast(sizes, x.dtype)
    return convert(x, input.dtype)


@composite(name="adaptive_max_pool")
def _adaptive_max_pool(input: Value, output_size: SpatialSizes) -> tuple[Value, Value]:
    """The maximum of each bin, and its place."""

    def binned(x: Value, fill: float) -> Value:
        for axis, count in enumerate(output_size, 1):
            x, _ = _bins(x, axis, count, fill)
        return x

    return _largest(input, binned)


@with_checked_options
def adaptive_max_pool(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """The maximum of each bin of `adaptive_avg_pool`.

    With `return_indices`, also its position as in `max_pool_with_indices`.
    """
    found = _adaptive_max_pool(input, output_size)
    return found if return_indices else found[0]


def _image_and_sizes(input: Any, sizes: Any) -> tuple[Value, Any]:
    promotion.check_rank(x := promotion.as_value(input), 4, "the input")
    if isinstance(sizes, list | tuple) and len(sizes) == 2:
        sizes = [x.shape[axis] if size is None else size for axis, size in enumerate(sizes, 1)]
    return x, sizes


@wrapper
def adaptive_avg_pool2d(input: Any, output_size: Any) -> Value:
    """`adaptive_avg_pool` of NHWC images. A size of None keeps that axis as it is."""
    return adaptive_avg_pool(*_image_and_sizes(input, output_size))


@with_checked_options
def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """`adaptive_max_pool` of NHWC images. A size of None keeps that axis as it is."""
    return adaptive_max_pool(*_image_and_sizes(input, output_size), return_indices)
