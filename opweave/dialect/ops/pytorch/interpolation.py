"""PyTorch's resampling of `[batch, *spatial, channels]`: to another size, and at given points."""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.indexing.gathers import gather, take_at
from opweave.dialect.ops.indexing.patterns import repeat_interleave
from opweave.dialect.ops.math import arithmetic
from opweave.dialect.ops.math.arithmetic import cast, convert, floor, maximum, minimum, widen
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.nn.resizing import cubic_weights
from opweave.dialect.ops.nn.spatial import SpatialSizes, spatial_sizes
from opweave.dialect.ops.pytorch.pooling import adaptive_avg_pool
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape import literals
from opweave.dialect.ops.shape.checks import check_op, require
from opweave.dialect.ops.shape.creation import constant
from opweave.dialect.ops.shape.joining import split
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import along_axis, reshape, squeeze, unsqueeze
from opweave.dims import Size
from opweave.dtypes import FLOATS, DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["grid_sample", "interpolate"]

Mode = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"]
Border = Literal["zeros", "border", "reflection"]


def _taps(coordinate: Value, cubic: bool) -> list[tuple[Value, Value]]:
    """The pixels around a coordinate, as floats, each with its weight."""
    left = floor(coordinate)
    fraction = coordinate - left
    weights = cubic_weights(fraction) if cubic else {0: 1 - fraction, 1: fraction}
    return [(left + offset, weight) for offset, weight in weights.items()]


def _clamped(position: Value, size: Size) -> Value:
    return minimum(maximum(convert(position, DType.int64), 0), size - 1)


@dataclass
class _Axis:
    """One axis of `x`, on its way to `length` pixels."""

    x: Value
    axis: int
    length: Size
    factor: float | None
    align_corners: bool

    def __post_init__(self) -> None:
        self.size = self.x.shape[self.axis]
        require(self.length, f"a size cannot be negative, but one is {self.length}")
        message = f"axis {self.axis} of {self.x.type} is empty, so it has nothing to interpolate"
        require(self.size - 1, message, unless_zero=self.length)

    def _ratio(self) -> tuple[Size, Size]:
        if self.align_corners:
            return self.size - 1, dims.maximum(self.length - 1, 1)
        return self.size, self.length

    def _grid(self, dtype: DType) -> tuple[Value, Value]:
        """The new pixels' numbers, and how many old pixels apart they lie."""
        pixels = cast(iota([self.length], 0), dtype)
        if self.factor and not self.align_corners:
            return pixels, constant(1 / self.factor, dtype)
        old, new = (cast(literals.size(count), dtype) for count in self._ratio())
        return pixels, old / new

    def _is(self, copies: int) -> Value:
        return literals.size(self.length) == literals.size(copies * self.size)

    def _nearest_pixels(self, exact: bool, dtype: DType) -> Value:
        """In PyTorch's precision, whose rounding decides between two that are equally near."""
        pixels, step = self._grid(dtype)
        source = convert((pixels + 0.5 if exact else pixels) * step, DType.float32)
        return _clamped(source, self.size)

    def nearest(self, exact: bool, is_plain: Value) -> Value:
        """`is_plain` says which of its two kernels PyTorch runs."""
        for copies in (1, 2, 4, 8):  # Nothing rounds, so it is a view.
            if self.length == copies * self.size and self.factor in (None, copies):
                return repeat_interleave(self.x, copies, self.axis)
        sources = self._nearest_pixels(exact, DType.float32)
        if self.x.dtype is DType.float64:
            sources = where(is_plain, sources, self._nearest_pixels(exact, DType.float64))
        for copies in (1, 2) if self.factor and not exact else ():
            repeated = iota([self.length], 0) // copies
            sources = where(is_plain & self._is(copies), repeated, sources)
        return gather(self.x, sources, self.axis)

    def _blending_grid(self, cubic: bool) -> tuple[Value, Value]:
        """Only plain bicubic blending applies a factor to an axis that keeps its size."""
        pixels, step = self._grid(DType.float64)
        may_keep = self.factor and not cubic and not isinstance(self.length - self.size, int)
        return pixels, where(self._is(1), 1, step) if may_keep else step

    def _weighted(self, positions: Value, weights: Value) -> Value:
        picked = gather(self.x, _clamped(positions, self.size), self.axis)
        return picked * along_axis(convert(weights, picked.dtype), self.axis, self.x.rank)

    def blended(self, cubic: bool) -> Value:
        pixels, step = self._blending_grid(cubic)
        source = pixels * step if self.align_corners else (pixels + 0.5) * step - 0.5
        taps = _taps(source if cubic else maximum(source, 0), cubic)
        return functools.reduce(operator.add, itertools.starmap(self._weighted, taps))

    def filtered(self, cubic: bool) -> Value:
        """With the kernel stretched to the new pixels' size, and its weights summing to 1."""
        pixels, step = self._blending_grid(cubic=False)
        stretch, radius = maximum(step, 1), 2 if cubic else 1
        by_factor = self.factor and not self.align_corners
        most = math.ceil(1 / (self.factor or 1)) if by_factor else dims.ceil_divide(*self._ratio())
        offsets = iota([1, 2 * radius * dims.maximum(most, 1) + 1], 1)
        centres = unsqueeze((pixels + 0.5) * step, 1)
        positions = floor(centres - radius * stretch + 0.5) + cast(offsets, DType.float64)
        d = abs(positions + 0.5 - centres) / stretch
        weights = 1 - d
        if cubic:  # Keys' kernel with a slope of -1/2, as in Pillow.
            weights = where(d < 1, (1.5 * d - 2.5) * d * d + 1, (1 - d) * (d - 2) ** 2 / 2)
        used = (d < radius) & (positions >= 0) & (positions < self.size)
        weights = where(used, weights, 0)
        terms = self._weighted(positions, weights / reductions.sum(weights))
        terms = where(along_axis(used, self.axis, self.x.rank), terms, 0)
        return squeeze(reductions.sum(terms, self.axis + 1), self.axis + 1)


def _has_plain_kernel(x: Value, size: Sequence[Size]) -> Value:
    """PyTorch's nearest pixels have a kernel of their own for many channels or a small image.

    It computes in f32, and ignores a factor that leaves an axis as long or twice as long.
    """
    is_deep = literals.size(x.shape[-1] if len(size) in (2, 3) else 0) > 3
    return is_deep | (literals.size(dims.total(size)) <= 128) if len(size) == 2 else is_deep


@composite(name="interpolate")
def _interpolate(
    input: Value,
    size: SpatialSizes,
    scale_factor: Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Value:
    """`interpolate` with its sizes worked out."""
    blends = mode.endswith(("linear", "cubic"))
    if (align_corners or antialias) and not blends:
        raise ArgumentError(f"the mode {mode!r} takes neither align_corners nor antialias")
    if scale_factor and (len(scale_factor) != len(size) or min(scale_factor) <= 0):
        raise ArgumentError(f"needs {len(size)} positive scale factors, not {scale_factor}")
    if mode == "area":
        return adaptive_avg_pool(input, size)
    if blends:
        promotion.check_dtype(input, FLOATS, "an interpolated input")
    x = widen(input) if blends else input
    for axis, length in enumerate(size, 1):
        factor = scale_factor[axis - 1] if scale_factor else None
        along = _Axis(x, axis, length, factor, align_corners)
        if not blends:
            x = along.nearest(mode == "nearest-exact", _has_plain_kernel(input, size))
        elif length != x.shape[axis] or (
            mode == "bicubic" and not antialias and factor not in (None, 1)
        ):
            x = (along.filtered if antialias else along.blended)(mode == "bicubic")
    return convert(x, input.dtype)


@wrapper
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Value:
    """`[batch, *spatial, channels]` resampled to `size`, or by `scale_factor` and rounded down.

    `mode` is "nearest", "nearest-exact", "linear" (also spelled "bilinear" or "trilinear"),
    "bicubic" or "area", each as in PyTorch and for any number of spatial axes. A `scale_factor`
    also sets how far apart the new pixels lie, even beside a `size`.
    """
    x = promotion.as_value(input)
    if scale_factor is None:
        if size is None:
            raise ArgumentError("needs a size or a scale_factor")
        return _interpolate(x, size, None, mode, align_corners, antialias)
    old = spatial_sizes(x.shape[1:-1], x.rank)
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(old)
    valid = (
        isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf for factor in factors
    )
    if len(factors) != len(old) or not all(valid):
        raise ArgumentError(f"needs {len(old)} positive scale factors, not {scale_factor}")
    if size is None:
        size = [*map(_scaled_size, old, factors)]
    return _interpolate(x, size, factors, mode, align_corners, antialias)


def _scaled_size(size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return math.floor(size * factor)
    ratio = Fraction(factor).limit_denominator(2**20)
    scaled = dims.quotient(size * ratio.numerator, ratio.denominator)
    if ratio != factor:  # In floats, 100 * 1.15 is just below 115.
        in_floats = cast(cast(literals.size(size), DType.float64) * factor, DType.int64)
        message = f"{size} * {factor} rounds down to less than {scaled}: give interpolate a size"
        check_op(in_floats == literals.size(scaled), message)
    return scaled


def _brought_inside(coordinate: Value, size: Size, border: Border, align_corners: bool) -> Value:
    if border == "zeros":
        return coordinate
    last = cast(literals.size(size - 1), coordinate.dtype)
    if border == "reflection":
        low, span = (0.0, maximum(last, 1)) if align_corners else (-0.5, last + 1)
        phase = abs(coordinate - low) % (2 * span)
        coordinate = where(phase < span, phase, 2 * span - phase) + low
    return where(coordinate <= 0, 0, where(coordinate >= last, last, coordinate))


@composite(prepare=promotion.promote)
def grid_sample(
    input: Value,
    grid: Value,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Border = "zeros",
    align_corners: bool = False,
) -> Value:
    """`[batch, *spatial, channels]` read at the points of `grid`, `[batch, *points, coordinates]`.

    A point lists the last spatial axis first, as `(x, y)`, and the image spans -1 to 1. Outside,
    `padding_mode` gives zeros, repeats the border or reflects the image. The result is
    `[batch, *points, channels]`.
    """
    promotion.check_dtype(input, FLOATS, "the input")
    sizes = spatial_sizes(input.shape[1:-1], input.rank)
    if grid.rank < 2 or (grid.shape[0], grid.shape[-1]) != (input.shape[0], len(sizes)):
        raise ShapeError(
            f"the grid {grid.type} does not fit the input {input.type}",
            f"It must be [{input.shape[0]}, ..., {len(sizes)}].",
        )
    x, points = widen(input), grid.shape[:-1]

    def taps(coordinate: Value, size: Size) -> Sequence[tuple[Value, Any]]:
        require(size - 1, f"{input.type} has no pixel to read", unless_zero=grid.type.size)
        extent = cast(literals.size(size), x.dtype)
        at = (
            (coordinate + 1) / 2 * (extent - 1)
            if align_corners
            else ((coordinate + 1) * extent - 1) / 2
        )
        inside = functools.partial(
            _brought_inside, size=size, border=padding_mode, align_corners=align_corners
        )
        if mode == "bicubic":
            return [(inside(pixel), weight) for pixel, weight in _taps(at, cubic=True)]
        return (
            [(arithmetic.round(inside(at)), 1)]
            if mode == "nearest"
            else _taps(inside(at), cubic=False)
        )

    def term(corner: Sequence[tuple[Value, Any]]) -> Value:
        picked, seen = {0: iota(points, 0)}, constant(True)
        for axis, ((pixel, _), size) in enumerate(zip(corner, sizes, strict=True), 1):
            picked[axis] = reshape(_clamped(pixel, size), points)
            seen &= ~((pixel < 0) | (pixel >= size))
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        return where(seen, take_at(x, picked, [], [x.rank - 1]) * weight, 0)

    coordinates = reversed(split(widen(grid), [1] * len(sizes), -1))
    corners = itertools.product(*map(taps, coordinates, sizes))
    return convert(functools.reduce(operator.add, map(term, corners)), input.dtype)
