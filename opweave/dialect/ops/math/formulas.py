"""Small formulas of each element."""

import math
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.elementwise import elementwise
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Number
from opweave.dialect.core.scalar import Scalar, apply, select
from opweave.dialect.ops.math.arithmetic import cast, convert, div, mul, widen
from opweave.dialect.ops.math.logic import is_nan, isfinite, where
from opweave.dtypes import FLOATS, NUMBERS, DType
from opweave.errors import ArgumentError

__all__ = [
    "addcdiv", "addcmul", "clamp", "frac", "isclose", "ldexp", "lerp", "reciprocal", "square",
]  # fmt: skip


@wrapper
def square(x: Any) -> Value:
    """Each element times itself."""
    return mul(x, x)


@wrapper
def reciprocal(x: Any) -> Value:
    """`1 / x` of each element."""
    return div(1, x)


@elementwise(FLOATS)
def frac(x: Scalar) -> Scalar:
    """What `trunc` drops from each element, which has the element's sign."""
    return x - apply("math.trunc", x)


frac.derivative()(lambda d, x, out: d)


@wrapper
def clamp(x: Any, min: Any = None, max: Any = None) -> Value:
    """Each element raised to `min` and then lowered to `max`, either of which may be a tensor.

    NaN wins. An element that equals a bound keeps its derivative.
    """
    if min is None and max is None:
        raise ArgumentError("needs min, max or both")
    result, *bounds = promotion.promote(x, *(b for b in (min, max) if b is not None))
    promotion.check_dtype(result, NUMBERS)
    if min is not None:
        result = where((result >= bounds[0]) | is_nan(result), result, bounds[0])
    if max is not None:
        result = where((result <= bounds[-1]) | is_nan(result), result, bounds[-1])
    return result


@elementwise(FLOATS)
def lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    """`start + weight * (end - start)`, exact at weights 0 and 1."""
    early = abs(weight) < 0.5
    return select(early, start, end) + select(early, weight, weight - 1) * (end - start)


lerp.derivative(0)(lambda d, start, end, weight, out: d * (1 - weight))
lerp.derivative(1)(lambda d, start, end, weight, out: d * weight)
lerp.derivative(2)(lambda d, start, end, weight, out: d * (end - start))


@composite(prepare=promotion.promote)
def addcmul(input: Value, tensor1: Value, tensor2: Value, value: Number = 1) -> Value:
    """`input + value * tensor1 * tensor2`."""
    x, a, b = map(widen, (input, tensor1, tensor2))
    return convert(x + value * a * b, input.dtype)


@composite(prepare=promotion.promote)
def addcdiv(input: Value, tensor1: Value, tensor2: Value, value: Number = 1) -> Value:
    """`input + value * tensor1 / tensor2`, of floats."""
    promotion.check_dtype(input, FLOATS)
    x, a, b = map(widen, (input, tensor1, tensor2))
    return convert(x + value * a / b, input.dtype)


def _with_exponent(x: Any, exponent: Any) -> list[Value]:
    """An integer exponent is converted, since one that a float rounds is far out of range."""
    if not promotion.is_weak(exponent) and not (e := promotion.as_value(exponent)).dtype.is_float():
        exponent = cast(e, promotion.as_value(x).dtype)
    return promotion.broadcast(*promotion.promote(x, exponent))


@elementwise(FLOATS, prepare=_with_exponent)
def ldexp(x: Scalar, exponent: Scalar) -> Scalar:
    """`x * 2 ** exponent`, also where the power alone would overflow or underflow."""
    most = 120.0 if x.dtype is DType.float32 else 1000.0
    far = (abs(exponent) > 3 * most) & (abs(exponent) < math.inf)
    exponent = select(far, apply("math.copysign", x.like(3 * most), exponent), exponent)
    # Two whole powers take up what is beyond one's reach. They go first, so only the last rounds.
    excess = select(abs(exponent) <= 3 * most, abs(exponent) - most, 0.0)
    part = apply("math.copysign", apply("math.trunc", select(excess > 0, excess / 2, 0)), exponent)
    power = apply("math.exp2", part)
    return x * power * power * apply("math.exp2", exponent - 2 * part)


ldexp.derivative(0)(lambda d, x, exponent, out: ldexp(d, exponent))
ldexp.derivative(1)(lambda d, x, exponent, out: d * (out * math.log(2)))


@composite(prepare=promotion.promote)
def isclose(
    input: Value, other: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    """Whether `abs(input - other) <= atol + rtol * abs(other)`. Infinities must be equal."""
    if not (rtol >= 0 and atol >= 0):
        raise ArgumentError(f"rtol ({rtol}) and atol ({atol}) cannot be negative")
    a, b = (widen(x) if x.dtype.is_inexact() else x.cast(DType.float64) for x in (input, other))
    distance = abs(a - b)
    close = (a == b) | (isfinite(distance) & (distance <= atol + rtol * abs(b)))
    return close | (is_nan(a) & is_nan(b)) if equal_nan else close
