"""The elementary functions of complex numbers, with the branch cuts and special values of C.

The inverse functions follow Kahan, "Branch cuts for complex elementary functions".
"""

import math

from opweave.dialect.core.nodes import Value
from opweave.dialect.core.patterns import splat_value
from opweave.dialect.core.promotion import dense
from opweave.dialect.ops.math.arithmetic import copysign, maximum, minimum, pow
from opweave.dialect.ops.math.complex_numbers import complex_op
from opweave.dialect.ops.math.elementary import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    exp,
    exp2,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    rsqrt,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)  # fmt: skip
from opweave.dialect.ops.math.logic import is_inf, is_nan, isfinite, where

__all__: list[str] = []

MOST_MULTIPLIED = 100  # A whole power up to this is made of products, and so may be exact.


def _times(size: Value, factor: Value) -> Value:
    """A factor of 0 stays one, however large `size` is."""
    return where(factor == 0, factor, size * factor)


def _in_any_direction(x: Value, size: Value, factor: Value) -> Value:
    """The product. For an infinite `x`, the size stays as it is if its direction is unknown."""
    return where(is_inf(x) & is_nan(factor), size, size * factor)


def _quarter_turn(z: Value) -> Value:
    return complex_op(-z.imag, z.real)


def _quarter_back(z: Value) -> Value:
    return complex_op(z.imag, -z.real)


@exp.on_complex
def _(z: Value) -> Value:
    # A large power is taken in two steps, since its product with a cosine may yet be finite.
    first = where(z.real > 80, z.real / 2, z.real)
    size, rest = exp(first), where(z.real > 80, exp(first), 1)
    turn = where(z.real == -math.inf, 0, z.imag)
    real = rest * _in_any_direction(z.real, size, cos(turn))
    return complex_op(real, _times(rest, _times(size, sin(turn))))


@expm1.on_complex
def _(z: Value) -> Value:
    half = sin(z.imag / 2)
    real = expm1(z.real) * cos(z.imag) - 2 * half * half + 0.0
    plain = exp(z)
    return complex_op(where(abs(z.real) < 1, real, plain.real - 1), plain.imag)


@log.on_complex
def _(z: Value) -> Value:
    large, small = (pick(abs(z.real), abs(z.imag)) for pick in (maximum, minimum))
    near = log1p((large - 1) * (large + 1) + small * small) / 2
    scale = where(large > 2, 0.5, dense(None, large) + 1)  # The magnitude itself may overflow.
    far = log(hypot(z.real * scale, z.imag * scale)) + where(
        large > 2, math.log(2), dense(None, large)
    )
    return complex_op(where((large > 0.5) & (large < 2), near, far), atan2(z.imag, z.real))


@log1p.on_complex
def _(z: Value) -> Value:
    x, y = z.real, z.imag
    plain = log(complex_op(1 + x, y))
    near = log1p(x * (2 + x) + y * y) / 2
    return complex_op(where(abs(x) + abs(y) < 0.5, near, plain.real), plain.imag)


exp2.on_complex(lambda z: exp(z * math.log(2)))
log2.on_complex(lambda z: log(z) / math.log(2))
log10.on_complex(lambda z: log(z) / math.log(10))


@sqrt.on_complex
def _(z: Value) -> Value:
    is_large = abs(z.real) + abs(z.imag) > 1
    x, y = (where(is_large, part / 16, part * 16) for part in (z.real, z.imag))
    root = sqrt((abs(x) + hypot(x, y)) / 2)
    major = where(is_inf(y), math.inf, where(is_large, root * 4, root / 4))
    minor = where(is_inf(y), math.inf, where(major == 0, 0, abs(z.imag) / major / 2))
    return complex_op(where(x >= 0, major, minor), copysign(where(x >= 0, minor, major), y))


rsqrt.on_complex(lambda z: 1 / sqrt(z))


def _whole_power(z: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / _whole_power(z, -exponent)
    if exponent == 1:
        return z
    half = _whole_power(z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


@pow.on_complex
def _(z: Value, w: Value) -> Value:
    known = splat_value(w.real) if splat_value(w.imag) == 0 else None
    if known and abs(known) <= MOST_MULTIPLIED and known == int(known):
        return _whole_power(z, int(known))
    return where(w == 0, 1, where((z == 0) & (w.real > 0), 0, exp(w * log(z))))


@sinh.on_complex
def _(z: Value) -> Value:
    real = _in_any_direction(z.real, sinh(z.real), cos(z.imag))
    real = where((z.real == 0) & is_nan(real), z.real, real)
    return complex_op(real, _times(cosh(z.real), sin(z.imag)))


@cosh.on_complex
def _(z: Value) -> Value:
    imag = where((z.real == 0) & ~isfinite(z.imag), 0, _times(sinh(z.real), sin(z.imag)))
    return complex_op(_in_any_direction(z.real, cosh(z.real), cos(z.imag)), imag)


@tanh.on_complex
def _(z: Value) -> Value:
    is_far, slope = abs(z.real) > 20, tan(z.imag)
    secant, s = 1 + slope * slope, sinh(where(is_far, 0, z.real))
    below = 1 + secant * s * s
    real = where(is_far, tanh(z.real) + 0 * slope, secant * sqrt(1 + s * s) * s / below)
    imag = _times(where(is_far, 4 * exp(-2 * abs(z.real)) / secant, 1 / below), slope)
    is_settled = is_inf(z.real)
    real = where(is_settled | (z.real == 0), tanh(z.real), real)
    return complex_op(real, where(is_settled, copysign(0, z.imag), imag))


def _roots_beside_one(z: Value) -> tuple[Value, Value]:
    """Those of `1 - z` and `1 + z`, whose imaginary parts keep the sign of a zero."""
    return sqrt(complex_op(1 - z.real, -z.imag)), sqrt(complex_op(1 + z.real, z.imag))


def _unless_far(z: Value, angle: Value, sign: Value, real: Value, imag: Value) -> Value:
    """Far from 0, where their products may overflow, both inverses grow as `log(2 |z|)`."""
    half = hypot(z.real / 2, z.imag / 2)
    growth = copysign(log(half) + math.log(4), sign)
    return complex_op(where(half > 1e9, angle, real), where(half > 1e9, growth, imag))


@asin.on_complex
def _(z: Value) -> Value:
    a, b = _roots_beside_one(z)
    real = atan2(z.real, a.real * b.real - a.imag * b.imag)
    imag, angle = asinh(a.real * b.imag - a.imag * b.real), atan2(z.real, abs(z.imag))
    return _unless_far(z, angle, z.imag, where(z.real == 0, z.real, real), imag)


@acos.on_complex
def _(z: Value) -> Value:
    a, b = _roots_beside_one(z)
    real = where(z.real == 0, math.pi / 2, 2 * atan2(a.real, b.real))
    imag = asinh(b.real * a.imag - b.imag * a.real)
    return _unless_far(z, atan2(abs(z.imag), z.real), -z.imag, real, imag)


@acosh.on_complex
def _(z: Value) -> Value:
    turned = acos(z)
    return complex_op(abs(turned.imag), copysign(turned.real, z.imag))


@atanh.on_complex
def _(z: Value) -> Value:
    x, y = abs(z.real), z.imag
    distance = hypot(1 - x, y)
    is_at_pole = distance < 1e-9  # There the square of the distance may underflow.
    ratio = where(is_at_pole, 2 * (math.log(2) - log(distance)), log1p(x / distance / distance * 4))
    turn = atan2(y, ((1 - x) * (1 + x) - y * y) / 2)
    real = where(is_inf(z), copysign(0, z.real), where(x == 0, z.real, copysign(ratio / 4, z.real)))
    limit = where(is_nan(y), y, copysign(math.pi / 2, y))
    return complex_op(real, where(is_inf(z), limit, turn / 2))


cos.on_complex(lambda z: cosh(_quarter_turn(z)))
sin.on_complex(lambda z: _quarter_back(sinh(_quarter_turn(z))))
tan.on_complex(lambda z: _quarter_back(tanh(_quarter_turn(z))))
atan.on_complex(lambda z: _quarter_back(atanh(_quarter_turn(z))))
asinh.on_complex(lambda z: _quarter_back(asin(_quarter_turn(z))))
