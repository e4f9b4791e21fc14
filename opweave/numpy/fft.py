"""Fourier transforms of any length."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opweave.dsl import Value, ops
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.numpy.arguments import FLOAT, Axes, as_axes, as_axis, as_inexact, as_sizes, operand
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import asarray, positions
from opweave.numpy.data_types import cast
from opweave.numpy.eager import run
from opweave.numpy.elementwise import conj, where
from opweave.numpy.joining import roll
from opweave.numpy.views import moveaxis, reshaped

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm = Literal["backward", "ortho", "forward"] | None
Sizes = Sequence[int] | None
_OPPOSITE: dict[Norm, Norm] = {
    None: "forward",
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
}


def _of_real(x: Value, n: Any, axis: int, norm: str) -> Value:
    pairs = ops.rfft(x, n, axis, norm)
    return ops.complex(pairs[..., 0], pairs[..., 1])


def _to_real(z: Value, n: Any, axis: int, norm: str) -> Value:
    return ops.irfft(ops.stack([z.real, z.imag], -1), n, axis, norm, input_is_complex=True)


def _transform(op: Callable[..., Value], x: Any, n: Any, axis: int, norm: Norm) -> ndarray:
    """One kernel serves every rank and axis, since the signals are first made rows."""
    if norm not in _OPPOSITE:
        raise ArgumentError(
            f'invalid norm value {norm!r}; should be "backward", "ortho" or "forward"'
        )
    signals = moveaxis(
        cast(x, np.promote_types(as_inexact(operand(x).dtype), np.float32)), axis, -1
    )
    *batch, length = signals.shape
    (n,) = as_sizes((2 * (length - 1) if op is _to_real else length) if n is None else n)
    if type(n) is int and n < 1:
        raise ShapeError(f"invalid number of FFT data points ({n}) specified")
    if op is _of_real and signals.dtype.kind == "c":
        raise DTypeError("a real transform takes no complex input")
    rows = reshaped(signals, [math.prod(batch), length])
    found = run(lambda rows, n: op(rows, n, 1, norm or "backward"), rows, sizes=[n])
    return moveaxis(reshaped(found, [*batch, found.shape[1]]), -1, axis)


def fft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    return _transform(ops.fft, x, n, axis, norm)


def ifft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    return _transform(ops.ifft, x, n, axis, norm)


def rfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    return _transform(_of_real, x, n, axis, norm)


def irfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    return _transform(_to_real, x, n, axis, norm)


def hfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    return irfft(conj(x), n, axis, _OPPOSITE.get(norm, norm))


def ihfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> ndarray:
    return conj(rfft(x, n, axis, _OPPOSITE.get(norm, norm)))


def _lengths(x: ndarray, s: Sizes, axes: Sizes) -> list[tuple[Any, int]]:
    """The length, if it is given, and the axis of each transform."""
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    if s is not None and len(s) != len(axes):
        raise ShapeError("shape and axes have different lengths")
    found = [as_axis(axis, x.ndim) for axis in axes]
    pairs = zip([None] * len(found) if s is None else s, found, strict=True)
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in pairs]


def _in_turn(
    transform: Callable[..., ndarray], x: ndarray, lengths: Sequence[tuple[Any, int]], norm: Norm
) -> ndarray:
    for n, axis in reversed(lengths):
        x = transform(x, n, axis, norm)
    return x


def fftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> ndarray:
    return _in_turn(fft, x := operand(x), _lengths(x, s, axes), norm)


def ifftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> ndarray:
    return _in_turn(ifft, x := operand(x), _lengths(x, s, axes), norm)


def rfftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> ndarray:
    *others, last = _lengths(operand(x), s, axes)
    return _in_turn(fft, rfft(x, *last, norm), others, norm)


def irfftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> ndarray:
    *others, last = _lengths(x := operand(x), s, axes)
    return irfft(_in_turn(ifft, x, others, norm), *last, norm)


def fft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> ndarray:
    return fftn(x, s, axes, norm)


def ifft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> ndarray:
    return ifftn(x, s, axes, norm)


def rfft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> ndarray:
    return rfftn(x, s, axes, norm)


def irfft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> ndarray:
    return irfftn(x, s, axes, norm)


def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> ndarray:
    at = positions(n)
    return asarray(where(2 * at < n, at, at - n) / (n * cast(d, FLOAT)), dtype, device=device)


def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> ndarray:
    return asarray(positions(n // 2 + 1) / (n * cast(d, FLOAT)), dtype, device=device)


def _shifted(x: Any, axes: Axes, sign: int) -> ndarray:
    found = as_axes(axes, (x := operand(x)).ndim)
    return roll(x, [sign * (x.shape[axis] // 2) for axis in found], found)


def fftshift(x: Any, /, axes: Axes = None) -> ndarray:
    return _shifted(x, axes, 1)


def ifftshift(x: Any, /, axes: Axes = None) -> ndarray:
    return _shifted(x, axes, -1)
