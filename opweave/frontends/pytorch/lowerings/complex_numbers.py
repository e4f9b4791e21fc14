"""Fourier transforms, and the complex arithmetic that spectrograms and rotary embeddings use.

A complex tensor is a real one with a last axis of (real, imaginary).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opweave.dsl import Value, ops
from opweave.frontends.pytorch.lowerings import pointwise, views
from opweave.frontends.pytorch.lowerings.registry import LOWERINGS, Call, aten, lowers
from opweave.frontends.pytorch.lowerings.shaping import broadcast, narrow, positions
from opweave.frontends.pytorch.sizes import Size

_EXTENDED = pointwise, views  # Their lowerings come first.
Pair = tuple[Value, Value]


def _is_complex(example: Any) -> bool:
    return (
        example.is_complex() if isinstance(example, torch.Tensor) else isinstance(example, complex)
    )


def _parts(x: Value) -> Pair:
    return x[..., 0], x[..., 1]


def _joined(call: Call, parts: Pair) -> Value:
    return ops.stack([broadcast(call.computed(part), call.shape[:-1]) for part in parts], -1)


def _operand(call: Call, position: int, x: Any) -> Pair:
    if isinstance(x, Value) and _is_complex(call.argument(position)):
        return _parts(call.computed(x))
    real, imaginary = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    return call.computed(real), call.computed(imaginary)


def _also_complex(op: Any, lowering: Callable[..., Value]) -> None:
    """Adds `lowering` for when an operand or the result is complex."""
    of_reals = LOWERINGS[op]

    @lowers(op, takes_complex=True)
    def either(call: Call, *args: Any, **options: Any) -> Any:
        examples = (*call.examples, *map(call.argument, range(len(args))))
        return (lowering if any(map(_is_complex, examples)) else of_reals)(call, *args, **options)


def _product(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _multiply(call: Call, a: Any, b: Any) -> Value:
    return _joined(call, _product(_operand(call, 0, a), _operand(call, 1, b)))


def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    left, right = _operand(call, 0, a), _operand(call, 1, b)
    right = (
        right
        if isinstance(alpha, int) and alpha == 1
        else _product(right, _operand(call, 1, alpha))
    )
    return _joined(call, (left[0] + right[0], left[1] + right[1]))


def _converted(call: Call, x: Value) -> Value:
    real, imaginary = _parts(x) if _is_complex(call.argument(0)) else (x, call.computed(0))
    if call.examples[0].is_complex():
        return _joined(call, (real, imaginary))
    return (real != 0) | (imaginary != 0) if call.examples[0].dtype is torch.bool else real


lowers(aten.view_as_real, aten.view_as_complex, takes_complex=True)(lambda call, x: x)
lowers(aten.complex.default, takes_complex=True)(lambda call, *parts: _joined(call, parts))
lowers(aten.polar, takes_complex=True)(
    lambda call, r, t: _joined(call, (r * ops.cos(t), r * ops.sin(t)))
)
_also_complex(aten.mul.Tensor, _multiply)
_also_complex(aten.add.Tensor, _add)
_also_complex(aten.abs.default, lambda call, x: ops.hypot(*_parts(x)))
lowers(aten.angle)(
    lambda call, x: ops.where(x != x, call.computed(x), call.computed(x < 0) * math.pi)
)
_also_complex(aten.angle.default, lambda call, x: ops.atan2(*_parts(x)[::-1]))
_also_complex(aten._to_copy.default, _converted)


def _conjugate(x: Value) -> Value:
    return ops.where(positions(2) == 1, -x, x)


def _whole_spectrum(x: Value, axis: int) -> Value:
    """Of a real signal, whose later coefficients mirror the earlier ones."""
    length, half = x.shape[axis], ops.rfft(x, axis=axis)
    mirrored = ops.flip(narrow(half, axis, 1, length - half.shape[axis]), axis)
    return ops.concat([half, _conjugate(mirrored)], axis)


def _transformed(x: Value, axes: Sequence[int], forward: bool) -> Value:
    """An unscaled transform of a complex signal, from those of its two real parts."""
    x = x if forward else _conjugate(x)
    for axis in axes:
        real, imaginary = (_parts(_whole_spectrum(part, axis)) for part in _parts(x))
        x = ops.stack([real[0] - imaginary[1], real[1] + imaginary[0]], -1)
    return x if forward else _conjugate(x)


def _normalized(call: Call, x: Value, lengths: Sequence[Size], normalization: int) -> Value:
    """`normalization` is 1 to divide by the root of the signal's size, and 2 by the size."""
    size = call.computed(math.prod(lengths))
    return x / (size if normalization == 2 else ops.sqrt(size)) if normalization else x


@lowers(aten._fft_r2c, takes_complex=True)
def _real_to_complex(
    call: Call, x: Value, dim: Sequence[int], normalization: int, onesided: bool
) -> Value:
    spectrum = ops.rfft(x, axis=dim[-1]) if onesided else _whole_spectrum(x, dim[-1])
    lengths = [x.shape[axis] for axis in dim]
    return _normalized(call, _transformed(spectrum, dim[:-1], True), lengths, normalization)


@lowers(aten._fft_c2c, takes_complex=True)
def _complex_to_complex(
    call: Call, x: Value, dim: Sequence[int], normalization: int, forward: bool
) -> Value:
    lengths = [x.shape[axis] for axis in dim]
    return _normalized(call, _transformed(x, dim, forward), lengths, normalization)


@lowers(aten._fft_c2r, takes_complex=True)
def _complex_to_real(
    call: Call, x: Value, dim: Sequence[int], normalization: int, last_dim_size: Any
) -> Value:
    lengths = [call.shape[axis] for axis in dim]
    x = _transformed(x, dim[:-1], False)
    signal = ops.irfft(x, lengths[-1], dim[-1], "forward", input_is_complex=True)
    return _normalized(call, signal, lengths, normalization)
