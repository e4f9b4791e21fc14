"""Elementary functions of each element, all within 4 ulp."""

import math

from opweave.dialect.core.elementwise import elementwise
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.scalar import Scalar, apply, fma, select
from opweave.dialect.ops.math.logic import where
from opweave.dtypes import FLOATS, DType

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf",
    "erfc", "exp", "exp2", "exp_weight", "expm1", "hypot", "log", "log1p", "log2", "log10", "rsqrt",
    "sin", "sinh", "sqrt", "tan", "tanh", "xlogy",
]  # fmt: skip


@elementwise(FLOATS)
def exp(x: Scalar) -> Scalar:
    """e to the power of each element."""
    return apply("math.exp", x)


exp.derivative()(lambda d, x, out: d * out)


@elementwise(FLOATS)
def exp_weight(x: Scalar) -> Scalar:
    """`exp` for softmax: `x` is at most 0, and a result too small to be normal may become 0."""
    return apply("math.exp nonpositive", x)


exp_weight.derivative()(lambda d, x, out: d * out)


@elementwise(FLOATS)
def expm1(x: Scalar) -> Scalar:
    """`exp(x) - 1`, accurate near 0."""
    return apply("math.expm1", x)


expm1.derivative()(lambda d, x, out: d * exp(x))


@elementwise(FLOATS)
def exp2(x: Scalar) -> Scalar:
    """2 to the power of each element."""
    return apply("math.exp2", x)


exp2.derivative()(lambda d, x, out: d * (out * math.log(2)))


@elementwise(FLOATS)
def log(x: Scalar) -> Scalar:
    """The natural logarithm of each element."""
    return apply("math.log", x)


log.derivative()(lambda d, x, out: d / x)


@elementwise(FLOATS)
def log2(x: Scalar) -> Scalar:
    """The logarithm to base 2 of each element."""
    return apply("math.log2", x)


log2.derivative()(lambda d, x, out: d / (x * math.log(2)))


@elementwise(FLOATS)
def log10(x: Scalar) -> Scalar:
    """The logarithm to base 10 of each element."""
    return apply("math.log10", x)


log10.derivative()(lambda d, x, out: d * math.log10(math.e) / x)


@elementwise(FLOATS)
def xlogy(x: Scalar, y: Scalar) -> Scalar:
    """`x * log(y)`, which is 0 where `x` is 0 and `y` is not NaN."""
    return select(x.eq(0) & y.eq(y), 0, x * apply("math.log", y))


xlogy.derivative(0)(lambda d, x, y, out: d * log(where((x == 0) & (y <= 0), 1, y)))
xlogy.derivative(1)(lambda d, x, y, out: d * x / y)


@elementwise(FLOATS)
def log1p(x: Scalar) -> Scalar:
    """`log(1 + x)`, accurate near 0."""
    return apply("math.log1p", x)


log1p.derivative()(lambda d, x, out: d / (1 + x))


@elementwise(FLOATS)
def sqrt(x: Scalar) -> Scalar:
    """The square root of each element."""
    return apply("math.sqrt", x)


sqrt.derivative()(lambda d, x, out: d / (2 * out))


@elementwise(FLOATS)
def rsqrt(x: Scalar) -> Scalar:
    """`1 / sqrt(x)` of each element."""
    return 1 / apply("math.sqrt", x)


rsqrt.derivative()(lambda d, x, out: d * (-0.5 * out * out * out))


@elementwise(FLOATS)
def cbrt(x: Scalar) -> Scalar:
    """The real cube root of each element, which has the element's sign."""
    a = abs(x)
    guess = apply("math.exp", apply("math.log", a) * (1 / 3))
    root = fma(a / (guess * guess) - guess, 1 / 3, guess)  # A Newton step doubles its digits.
    return select((a > 0) & (a < math.inf), apply("math.copysign", root, x), x)


cbrt.derivative()(lambda d, x, out: d / (3 * out * out))


@elementwise(FLOATS)
def hypot(x: Scalar, y: Scalar) -> Scalar:
    """`sqrt(x * x + y * y)`, without overflow or underflow. Infinity wins over NaN."""
    a, b = abs(x), abs(y)
    far, shift = (2.0**60, 2.0**90) if x.dtype is DType.float32 else (2.0**500, 2.0**600)
    large, small = (a > far) | (b > far), a + b < 1 / far
    into = select(large, 1 / shift, select(small, shift, x.like(1)))
    back = select(large, shift, select(small, 1 / shift, x.like(1)))
    length = apply("math.sqrt", fma(a * into, a * into, (b * into) * (b * into))) * back
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, length)


hypot.derivative(0)(lambda d, x, y, out: d * (x / out))
hypot.derivative(1)(lambda d, x, y, out: d * (y / out))


@elementwise(FLOATS)
def sin(x: Scalar) -> Scalar:
    """The sine of each element, in radians."""
    return apply("math.sin", x)


@elementwise(FLOATS)
def cos(x: Scalar) -> Scalar:
    """The cosine of each element, in radians."""
    return apply("math.cos", x)


sin.derivative()(lambda d, x, out: d * cos(x))
cos.derivative()(lambda d, x, out: -d * sin(x))


@elementwise(FLOATS)
def tan(x: Scalar) -> Scalar:
    """The tangent of each element, in radians."""
    return apply("math.tan", x)


tan.derivative()(lambda d, x, out: d * (1 + out * out))


@elementwise(FLOATS)
def asin(x: Scalar) -> Scalar:
    """The arcsine of each element. It is NaN outside [-1, 1]."""
    return apply("math.asin", x)


asin.derivative()(lambda d, x, out: d * rsqrt((1 - x) * (1 + x)))


@elementwise(FLOATS)
def acos(x: Scalar) -> Scalar:
    """The arccosine of each element. It is NaN outside [-1, 1]."""
    return apply("math.acos", x)


acos.derivative()(lambda d, x, out: -d * rsqrt((1 - x) * (1 + x)))


@elementwise(FLOATS)
def atan(x: Scalar) -> Scalar:
    """The arctangent of each element."""
    return apply("math.atan", x)


atan.derivative()(lambda d, x, out: d / (1 + x * x))


@elementwise(FLOATS)
def atan2(y: Scalar, x: Scalar) -> Scalar:
    """The angle of the point `(x, y)`, from -pi to pi. The signs of zeros count, as in C."""
    return apply("math.atan2", y, x)


def _over_squared_radius(side: Value, y: Value, x: Value) -> Value:
    """0 at the origin, as in PyTorch."""
    radius = hypot(y, where((x == 0) & (y == 0), 1, x))
    return side / radius / radius


atan2.derivative(0)(lambda d, y, x, out: d * _over_squared_radius(x, y, x))
atan2.derivative(1)(lambda d, y, x, out: d * _over_squared_radius(-y, y, x))


@elementwise(FLOATS)
def sinh(x: Scalar) -> Scalar:
    """The hyperbolic sine of each element."""
    return apply("math.sinh", x)


@elementwise(FLOATS)
def cosh(x: Scalar) -> Scalar:
    """The hyperbolic cosine of each element."""
    return apply("math.cosh", x)


sinh.derivative()(lambda d, x, out: d * cosh(x))
cosh.derivative()(lambda d, x, out: d * sinh(x))


@elementwise(FLOATS)
def tanh(x: Scalar) -> Scalar:
    """The hyperbolic tangent of each element."""
    return apply("math.tanh", x)


@tanh.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    # Factored, because 1 - out * out loses digits as |out| nears 1.
    return d * ((1 - out) * (1 + out))


@elementwise(FLOATS)
def asinh(x: Scalar) -> Scalar:
    """The inverse hyperbolic sine of each element."""
    return apply("math.asinh", x)


asinh.derivative()(lambda d, x, out: d / (sqrt(1 + x * x) if x.dtype.is_complex() else hypot(x, 1)))


@elementwise(FLOATS)
def acosh(x: Scalar) -> Scalar:
    """The inverse hyperbolic cosine of each element. It is NaN below 1."""
    return apply("math.acosh", x)


acosh.derivative()(lambda d, x, out: d / (sqrt(x - 1) * sqrt(x + 1)))


@elementwise(FLOATS)
def atanh(x: Scalar) -> Scalar:
    """The inverse hyperbolic tangent of each element."""
    return apply("math.atanh", x)


atanh.derivative()(lambda d, x, out: d / ((1 - x) * (1 + x)))


@elementwise(FLOATS)
def erf(x: Scalar) -> Scalar:
    """The error function of each element."""
    return apply("math.erf", x)


erf.derivative()(lambda d, x, out: d * (2 / math.sqrt(math.pi) * exp(-x * x)))


@elementwise(FLOATS)
def erfc(x: Scalar) -> Scalar:
    """`1 - erf(x)`, accurate for large `x`."""
    return apply("math.erfc", x)


erfc.derivative()(lambda d, x, out: d * (-2 / math.sqrt(math.pi) * exp(-x * x)))
