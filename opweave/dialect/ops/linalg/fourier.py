"""Fourier transforms, in O(n log n) for every length.

Inside this file, complex rows are one tensor `[2, rows, length]` of real and imaginary parts.
"""

import enum
import math
from collections.abc import Callable
from typing import Any

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axis, DimParameter, normalize_axis
from opweave.dialect.ops.control.flow import cond, while_loop
from opweave.dialect.ops.control.regions import barrier
from opweave.dialect.ops.indexing.gathers import gather
from opweave.dialect.ops.linalg.contractions import contract
from opweave.dialect.ops.linalg.fourier_rows import Kind, fourier_rows, has_kernel
from opweave.dialect.ops.math.arithmetic import cast, convert, minimum, widen
from opweave.dialect.ops.math.complex_numbers import complex_op, conj
from opweave.dialect.ops.math.elementary import cos, sqrt
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.joining import stack
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dialect.ops.shape.slicing import narrow, pad
from opweave.dialect.ops.shape.views import move_axis, reshape, transpose, unsqueeze
from opweave.dims import Size
from opweave.dtypes import COMPLEX, FLOATS, DType, complex_dtype
from opweave.errors import ShapeError

__all__ = ["Normalization", "fft", "ifft", "irfft", "rfft"]

LARGEST_RADIX = 32  # The longest transform that is done as one matrix product.


class Normalization(enum.Enum):
    """Which transform is divided by `n`: the inverse, the forward one, or each by `sqrt(n)`."""

    BACKWARD = "backward"
    ORTHO = "ortho"
    FORWARD = "forward"


def _cosine(steps: Value, period: Any, dtype: DType) -> Value:
    """`cos(2 pi steps / period)`. The angle is reduced in integers, so long ones lose nothing."""
    turns = cast(steps % period, DType.float64) / cast(period, DType.float64)
    table = convert(cos(turns * math.tau), dtype)
    # Fused into a product, each tile would make it again in f64, which most GPUs are slow at.
    return barrier(table, []) if table.device.is_gpu() else table


def _part(rank: int) -> Value:
    """0 for real parts and 1 for imaginary ones."""
    return iota([2, *[1] * (rank - 1)], 0)


def _roots(powers: Value, n: Any, dtype: DType) -> Value:
    """`exp(-2 pi i powers / n)` as `[2, 1, *powers.shape]`. A sine is a cosine a quarter later."""
    return _cosine(4 * powers + _part(powers.rank + 2) * n, 4 * n, dtype)


def _conjugate(z: Value) -> Value:
    return where(_part(z.rank) == 0, z, -z)


def _times(z: Value, w: Value) -> Value:
    swapped = narrow(z, 0, 1, 2, step=-1)
    return z * narrow(w, 0, 0, 1) - _conjugate(swapped) * narrow(w, 0, 1, 1)


def _fitted(x: Value, length: Size) -> Value:
    """`x` with its last axis cut, or padded with zeros."""
    if (missing := dims.maximum(length - x.shape[-1], 0)) != 0:
        x = pad(x, [*[0] * (2 * x.rank - 1), missing])
    return x if x.shape[-1] == length else narrow(x, -1, 0, length)


def _cooley_tukey(z: Value, radix: int) -> Value:
    """Transforms of length `radix` as a matrix product, then the remaining factor's."""
    _, rows, n = z.shape
    rest, shape = n // radix, [2, radix, 2, radix]
    part_in, j, part_out, k = (iota(shape, axis) for axis in range(4))
    matrix = _cosine(4 * j * k + (part_out - part_in) * radix, 4 * radix, z.dtype)
    if rest == 1:
        return contract(z, matrix, "pbj,pjqk->qbk")
    z = contract(reshape(z, [2, rows, radix, rest]), matrix, "pbjm,pjqk->qbkm")
    z = _times(z, _roots(iota([radix, rest], 0) * iota([radix, rest], 1), n, z.dtype))
    z = _transform(reshape(z, [2, rows * radix, rest]))
    return reshape(transpose(reshape(z, [2, rows, radix, rest]), 2, 3), [2, rows, n])


def _runs_whole(x: Value, n: Size, kind: Kind) -> bool:
    """Whether one kernel should transform the rows. It has a row in each lane, so it wants many."""
    rows = x.shape[-2]
    is_worth_it = not isinstance(rows, int) or rows >= 8 or (isinstance(n, int) and n <= 2**11)
    return x.device.is_cpu() and has_kernel(n, kind) and is_worth_it


def _by_columns_and_rows(z: Value, first: int) -> Value:
    """A long signal as a matrix with `first` rows: its columns are transformed, then its rows."""
    _, rows, n = z.shape
    rest = n // first
    z = transpose(reshape(z, [2, rows, first, rest]), 2, 3)
    z = reshape(_transform(reshape(z, [2, rows * rest, first])), [2, rows, rest, first])
    z = transpose(_turned(z, n), 2, 3)
    z = reshape(_transform(reshape(z, [2, rows * first, rest])), [2, rows, first, rest])
    return reshape(transpose(z, 2, 3), [2, rows, n])


def _turned(z: Value, n: Size) -> Value:
    """Element `[j, k]` times `exp(-2 pi i j k / n)`, from two small tables of roots."""
    *_, down, across = z.shape
    low = next(x for x in range(math.isqrt(int(down)), 0, -1) if down % x == 0)
    split = reshape(z, [*z.shape[:2], down // low, low, across])
    for shape, axis, step in (([down // low, 1, across], 0, low), ([1, low, across], 1, 1)):
        split = _times(split, _roots(iota(shape, axis) * step * iota(shape, 2), n, z.dtype))
    return reshape(split, z.shape)


def _stockham(z: Value, n: Value) -> Value:
    """Transforms the first `n` elements, a power of two known only at run time, in a real loop."""
    position = iota(z.shape[-1:], 0) & (n - 1)  # The room after `n` repeats the start.
    roots = _roots(position, n, z.dtype)

    def butterflies(stride: Value, z: Value) -> list[Value]:
        block, upper = (position >> 1) & -stride, (position & stride) != 0
        source = block + (position & (stride - 1))
        a, b = gather(z, source, 2), gather(z, source + (n >> 1), 2)
        return [2 * stride, where(upper, _times(a - b, gather(roots, block, 2)), a + b)]

    return while_loop([size(1), z], lambda stride, _: stride < n, butterflies)[1]


def _bluestein(z: Value, room: Size, period: Value, transform: Callable[[Value], Value]) -> Value:
    """Any length, as a circular convolution with a chirp: `2jk = j*j + k*k - (k - j)**2`.

    `transform` works on the first `period` of `room` elements, and `period >= 2n - 1`.
    """
    n, position = z.shape[-1], iota([room], 0)
    distance = minimum(position, period - position)
    chirp = where(distance < n, _roots(distance * distance, 2 * n, z.dtype), 0)
    spectrum = _times(transform(_times(_fitted(z, room), chirp)), transform(_conjugate(chirp)))
    convolved = _conjugate(transform(_conjugate(spectrum))) / cast(period, z.dtype)
    return _fitted(_times(convolved, chirp), n)


def _next_power_of_two(least: Value) -> Value:
    bits = least - 1
    for shift in (1, 2, 4, 8, 16, 32):
        bits |= bits >> shift
    return bits + 1


def _transform(z: Value) -> Value:
    """The discrete Fourier transform of each complex row."""
    n = z.shape[-1]
    if not isinstance(n, int):
        # No dim can spell a power of two, so the rows get room for the largest it may be.
        period = _next_power_of_two(size(2 * n - 1))
        return cond(
            size(n) & size(n - 1) == 0,
            None,
            lambda: _stockham(z, size(n)),
            lambda: _bluestein(z, 4 * n, period, lambda rows: _stockham(rows, period)),
        )[0]
    if _runs_whole(z, n, "complex"):
        pairs = fourier_rows(reshape(move_axis(z, 0, -1), [z.shape[1], 2 * n]), n, "complex")
        return move_axis(reshape(pairs, [z.shape[1], n, 2]), -1, 0)
    halves = (x for x in range(math.isqrt(n), 1, -1) if n % x == 0 and has_kernel(x, "complex"))
    if z.device.is_cpu() and (first := next(halves, 0)) > LARGEST_RADIX:
        return _by_columns_and_rows(z, first)
    radix = max(factor for factor in range(1, LARGEST_RADIX + 1) if n % factor == 0)
    if radix > 1:
        return _cooley_tukey(z, radix)
    room = 1 << (2 * n - 2).bit_length()
    return z if n == 1 else _bluestein(z, room, size(room), _transform)


def _scaled(x: Value, n: Size, normalization: Normalization, divides: Normalization) -> Value:
    count = cast(size(n), x.dtype)
    if normalization is Normalization.ORTHO:
        return x / sqrt(count)
    return x / count if normalization is divides else x


def _scale(n: int, normalization: Normalization, divides: Normalization) -> float:
    return (
        n**-0.5
        if normalization is Normalization.ORTHO
        else 1 / n
        if normalization is divides
        else 1.0
    )


def _as_complex(real: Value) -> Value:
    return pad(unsqueeze(real, 0), [0, 1, *[0, 0] * real.rank])


def _check_length(n: Size) -> None:
    require(n - 1, f"a signal needs a length of at least 1, not {n}")


@composite()
def fourier(z: Value) -> Value:
    """The unscaled transform along the last axis. Its matrix is its own transpose."""
    promotion.check_dtype(z, COMPLEX)
    *batch, n = z.shape
    _check_length(n)
    rows = reshape(stack([z.real, z.imag]), [2, dims.product(batch), n])
    parts = reshape(_transform(rows), [2, *z.shape])
    return complex_op(parts[0], parts[1])


fourier.jvp(lambda op, tangent: fourier(tangent))
fourier.vjp(lambda op, g: [fourier(g)])
fourier.batch(lambda op, z: fourier(z))


def _complex_transform(
    x: Value, n: Size | None, axis: int, normalization: Normalization, is_inverse: bool
) -> Value:
    promotion.check_dtype(x, FLOATS | COMPLEX, "the input")
    z = move_axis(convert(x, complex_dtype(x.dtype)), axis, -1)
    _check_length(n := z.shape[-1] if n is None else n)
    z = conj(fourier(conj(_fitted(z, n)))) if is_inverse else fourier(_fitted(z, n))
    divides = Normalization.BACKWARD if is_inverse else Normalization.FORWARD
    parts = (_scaled(part, n, normalization, divides) for part in (z.real, z.imag))
    return move_axis(complex_op(*parts), -1, axis)


@composite()
def fft(
    x: Value,
    n: DimParameter | None = None,
    axis: Axis = -1,
    normalization: Normalization = Normalization.BACKWARD,
) -> Value:
    """The complex Fourier coefficients of a real or complex signal along `axis`.

    The signal is first cut, or padded with zeros, to the length `n`, which may be any number.
    """
    return _complex_transform(x, n, axis, normalization, is_inverse=False)


@composite()
def ifft(
    x: Value,
    n: DimParameter | None = None,
    axis: Axis = -1,
    normalization: Normalization = Normalization.BACKWARD,
) -> Value:
    """The inverse of `fft`."""
    return _complex_transform(x, n, axis, normalization, is_inverse=True)


@composite()
def rfft(
    input_tensor: Value,
    n: DimParameter | None = None,
    axis: Axis = -1,
    normalization: Normalization = Normalization.BACKWARD,
) -> Value:
    """The first `n // 2 + 1` Fourier coefficients along `axis`, with a new last axis of (re, im).

    The signal is first cut, or padded with zeros, to the length `n`. `normalization` may also be
    `"backward"`, `"ortho"` or `"forward"`.
    """
    promotion.check_dtype(input_tensor, FLOATS, "the input")
    x = move_axis(widen(input_tensor), axis, -1)
    *batch, length = x.shape
    _check_length(n := length if n is None else n)
    rows = reshape(_fitted(x, n), [dims.product(batch), n])
    if isinstance(n, int) and _runs_whole(rows, n, "of_real"):
        pairs = fourier_rows(rows, n, "of_real", _scale(n, normalization, Normalization.FORWARD))
        bins = move_axis(reshape(pairs, [*batch, n // 2 + 1, 2]), -2, axis)
        return convert(bins, input_tensor.dtype)
    bins = narrow(_transform(_as_complex(rows)), -1, 0, n // 2 + 1)
    bins = reshape(bins, [2, *batch, n // 2 + 1])
    bins = _scaled(bins, n, normalization, divides=Normalization.FORWARD)
    return convert(move_axis(move_axis(bins, -1, axis + 1), 0, -1), input_tensor.dtype)


@composite()
def irfft(
    input_tensor: Value,
    n: DimParameter | None = None,
    axis: int = -1,
    normalization: Normalization = Normalization.BACKWARD,
    input_is_complex: bool = False,
    buffer_size_mb: int = 512,
) -> Value:
    """The real signal of length `n` whose first Fourier coefficients lie along `axis`.

    With `input_is_complex` the last axis is (re, im), and `axis` does not count it. The input is
    cut, or padded with zeros, to `n // 2 + 1` coefficients; `n` is `2 * (count - 1)` by default.
    `normalization` may also be `"backward"`, `"ortho"` or `"forward"`. `buffer_size_mb` is unused.
    """
    promotion.check_dtype(input_tensor, FLOATS, "the input")
    x = widen(input_tensor)
    if input_is_complex and x.shape[-1:] != (2,):
        raise ShapeError(
            f"the last axis of a complex input is (re, im), unlike {input_tensor.type}"
        )
    z = move_axis(x, -1, 0) if input_is_complex else _as_complex(x)
    axis = normalize_axis(axis, z.rank - 1)
    z = move_axis(z, axis + 1, -1)
    _, *batch, count = z.shape
    _check_length(n := 2 * (count - 1) if n is None else n)
    fitted = _fitted(z, n // 2 + 1)
    z = reshape(fitted, [2, dims.product(batch), n // 2 + 1])
    if isinstance(n, int) and _runs_whole(z, n, "to_real"):
        pairs = reshape(move_axis(fitted, 0, -1), [z.shape[1], n + 2])
        rows = fourier_rows(pairs, n, "to_real", _scale(n, normalization, Normalization.BACKWARD))
        return convert(move_axis(reshape(rows, [*batch, n]), -1, axis), input_tensor.dtype)
    # The inverse of a spectrum is the transform of its conjugate, whose upper half mirrors `z`.
    k = iota([n], 0)
    z = gather(z, minimum(k, size(n) - k), 2)
    z = where(2 * k < n, _conjugate(z), z)
    z = where((_part(3) == 1) & ((k == 0) | (2 * k == n)), 0, z)  # These bins are real.
    signal = reshape(narrow(_transform(z), 0, 0, 1), [*batch, n])
    signal = _scaled(signal, n, normalization, divides=Normalization.BACKWARD)
    return convert(move_axis(signal, -1, axis), input_tensor.dtype)
