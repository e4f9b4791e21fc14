"""Elementary functions of each element, all within 4 ulp."""

import math

from opweave.dialect.elementwise import elementwise
from opweave.dialect.scalar import Scalar, apply
from opweave.dialect.value import Value
from opweave.dtypes import FLOATS

__all__ = [
    "acos", "atanh", "cos", "erf", "erfc", "exp", "exp_weight", "expm1", "log", "log1p", "rsqrt",
    "sin", "sqrt", "tanh",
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
def log(x: Scalar) -> Scalar:
    """The natural logarithm of each element."""
    return apply("math.log", x)


log.derivative()(lambda d, x, out: d / x)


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
def acos(x: Scalar) -> Scalar:
    """The arccosine of each element. It is NaN outside [-1, 1]."""
    return apply("math.acos", x)


acos.derivative()(lambda d, x, out: -d * rsqrt((1 - x) * (1 + x)))


@elementwise(FLOATS)
def tanh(x: Scalar) -> Scalar:
    """The hyperbolic tangent of each element."""
    return apply("math.tanh", x)


@tanh.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    # Factored, because 1 - out * out loses digits as |out| nears 1.
    return d * ((1 - out) * (1 + out))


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
