"""Resizing images, one axis at a time."""

import enum

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.indexing.gathers import gather
from opweave.dialect.ops.math import arithmetic
from opweave.dialect.ops.math.arithmetic import cast, convert, maximum, minimum
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import along_axis, rebind_op
from opweave.dims import Size
from opweave.dtypes import NUMBERS, DType
from opweave.errors import ShapeError

__all__ = ["InterpolationMode", "resize"]

CUBIC_SLOPE = -0.75  # Of Keys' kernel at distance 1, as in PyTorch and OpenCV.


class InterpolationMode(enum.Enum):
    """How `resize` makes a pixel: from the nearest one, or from 2 x 2 or 4 x 4 neighbours."""

    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"


def cubic_weights(fraction: Value) -> dict[int, Value]:
    """The weight of each pixel by its offset from the one at or before a coordinate."""

    def near(distance: Value) -> Value:
        return ((CUBIC_SLOPE + 2) * distance - (CUBIC_SLOPE + 3)) * distance * distance + 1

    def far(beyond_one: Value) -> Value:
        return CUBIC_SLOPE * beyond_one * (1 - beyond_one) * (1 - beyond_one)

    return {-1: far(fraction), 0: near(fraction), 1: near(1 - fraction), 2: far(1 - fraction)}


def _resampled(x: Value, axis: int, length: Size, mode: InterpolationMode) -> Value:
    size = x.shape[axis]
    if size == length:
        return x
    message = f"axis {axis} of {x.type} is empty, so it has nothing to interpolate"
    require(size - 1, message, unless_zero=length)
    # Source coordinates are counted in steps of 1 / unit of a pixel, which makes them exact.
    centres, unit = (2 * iota([length], 0) + 1) * size, 2 * length
    if mode is InterpolationMode.NEAREST:
        return gather(x, centres // unit, axis)
    coordinates = centres - length
    left, fraction = coordinates // unit, cast(coordinates % unit, DType.float64) / unit
    linear = mode is InterpolationMode.BILINEAR
    weights = {0: 1 - fraction, 1: fraction} if linear else cubic_weights(fraction)
    terms = [
        gather(x, minimum(maximum(left + offset, 0), size - 1), axis)
        * along_axis(convert(weight, x.dtype), axis, x.rank)
        for offset, weight in weights.items()
    ]
    return sum(terms[1:], terms[0])


@composite()
def resize(
    input: Value, shape: Shape, interpolation: InterpolationMode = InterpolationMode.BILINEAR
) -> Value:
    """NCHW images resampled to `shape`, which also repeats their batch and channel sizes.

    Pixel centres lie at half-integers, edges repeat, and there is no antialiasing. Interpolated
    integers are rounded, and saturate.
    """
    promotion.check_rank(input, 4, "the input")
    if len(shape) != 4:
        raise ShapeError(f"the shape must be [batch, channels, height, width], not {shape}")
    for size in shape:
        require(size, f"the shape {shape} has a negative size")
    x = input
    if x.shape[:2] != shape[:2]:
        message = f"the shape {shape} must keep the batch and channels of {input.type}"
        x = rebind_op(x, [*shape[:2], *x.shape[2:]], message)
    if interpolation is not InterpolationMode.NEAREST:
        promotion.check_dtype(x, NUMBERS, "an interpolated input")
        fits_f32 = x.dtype.bits <= 16 or x.dtype is DType.float32
        x = convert(x, DType.float32 if fits_f32 else DType.float64)
    for axis in (3, 2):  # The width goes first, so that the second pass reads whole rows.
        x = _resampled(x, axis, shape[axis], interpolation)
    rounds = x.dtype.is_float() and input.dtype.is_integral()
    return convert(arithmetic.round(x) if rounds else x, input.dtype)
