"""Activation functions."""

import math
from typing import Any, Literal

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, with_checked_options, wrapper
from opweave.dialect.core.elementwise import elementwise
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axis, Number, normalize_axis
from opweave.dialect.core.scalar import Scalar, apply, select
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dialect.ops.math.elementary import erf, exp, tanh
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.nn.normalization import per_channel
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.joining import chunk
from opweave.dialect.ops.shape.views import reshape
from opweave.dtypes import FLOATS, NUMBERS, extremes
from opweave.errors import ArgumentError, DTypeError

__all__ = [
    "celu", "elu", "geglu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softplus",
    "softsign",
]  # fmt: skip


@elementwise(NUMBERS)
def relu(x: Scalar) -> Scalar:
    """`max(x, 0)` of each element."""
    return select(x < 0, 0, x)


@relu.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    # Reading the result lets the forward kernel drop its operand.
    return where(out <= 0, 0, d)


@elementwise(FLOATS)
def sigmoid(x: Scalar) -> Scalar:
    """`1 / (1 + exp(-x))` of each element."""
    small = apply("math.exp", -abs(x))  # Cannot overflow, so tiny results keep their digits.
    return select(x < 0, small, 1) / (1 + small)


sigmoid.derivative()(lambda d, x, out: d * (out * (1 - out)))


def _gated(x: Scalar, gate: Scalar) -> Scalar:
    """`x * sigmoid(gate)`."""
    return x / (1 + apply("math.exp", -gate))


def _gated_slope(x: Value, gate: Value, gate_slope: Value | float) -> Value:
    open_ = sigmoid(gate)
    return open_ + x * (open_ * (1 - open_)) * gate_slope


@elementwise(FLOATS)
def silu(x: Scalar) -> Scalar:
    """`x * sigmoid(x)` of each element."""
    return _gated(x, x)


silu.derivative()(lambda d, x, out: d * _gated_slope(x, x, 1))

# (1 + tanh(u)) / 2 is sigmoid(2 u), which takes one exponential and does not cancel.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_QUICK = 1.702

Approximation = Literal["none", "tanh", "quick"]


@elementwise(FLOATS)
def gelu(x: Scalar, approximate: Approximation = "none") -> Scalar:
    """The Gaussian error linear unit. `"quick"` is `x * sigmoid(1.702 x)`."""
    if approximate == "none":
        return x * 0.5 * (1 + apply("math.erf", x * math.sqrt(0.5)))
    return _gated(x, x * (_QUICK if approximate == "quick" else x * x * _CUBIC + _LINEAR))


@gelu.derivative()
def _(d: Value, x: Value, out: Value, approximate: str) -> Value:
    if approximate == "quick":
        return d * _gated_slope(x, x * _QUICK, _QUICK)
    if approximate == "tanh":
        return d * _gated_slope(x, x * (x * x * _CUBIC + _LINEAR), x * x * (3 * _CUBIC) + _LINEAR)
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return d * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)


def _between(x: Scalar, low: float, high: float) -> Scalar:
    return select(x < low, low, select(x > high, high, x))


@elementwise(NUMBERS)
def hardtanh(x: Scalar, min_val: Number = -1, max_val: Number = 1) -> Scalar:
    """Each element kept from `min_val` to `max_val`. The slope at either bound is 0."""
    if min_val > max_val:
        raise ArgumentError(f"min_val ({min_val}) cannot exceed max_val ({max_val})")
    if x.dtype.is_integral() and not all(float(v).is_integer() for v in (min_val, max_val)):
        raise DTypeError(f"the bounds {min_val} and {max_val} do not fit {x.dtype}")
    low, high = extremes(x.dtype)
    return _between(x, *(min(max(bound, low), high) for bound in (min_val, max_val)))


@hardtanh.derivative()
def _(d: Value, x: Value, out: Value, min_val: float, max_val: float) -> Value:
    return where((x <= min_val) | (x >= max_val), 0, d)


@wrapper
def relu6(x: Any) -> Value:
    """Each element kept from 0 to 6."""
    return hardtanh(x, 0, 6)


@elementwise(FLOATS)
def leaky_relu(x: Scalar, negative_slope: float = 0.01) -> Scalar:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return select(x > 0, x, x * negative_slope)


@leaky_relu.derivative()
def _(d: Value, x: Value, out: Value, negative_slope: float) -> Value:
    return where(x > 0, d, d * negative_slope)


@composite(prepare=promotion.promote)
def prelu(input: Value, weight: Value, axis: int = -1) -> Value:
    """`leaky_relu` with a tensor of slopes: one for all, or one for each position of `axis`."""
    promotion.check_dtype(input, FLOATS)
    if weight.type.size == 1:
        return where(input > 0, input, input * reshape(weight, []))
    axis = normalize_axis(axis, input.rank)
    return where(input > 0, input, input * per_channel(weight, input, axis, "weight"))


@elementwise(FLOATS)
def elu(x: Scalar, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Scalar:
    """`scale` times `x` where it is positive, and times `alpha * expm1(input_scale * x)` if not."""
    return select(x > 0, x * scale, apply("math.expm1", x * input_scale) * (alpha * scale))


@elu.derivative()
def _(d: Value, x: Value, out: Value, alpha: float, scale: float, input_scale: float) -> Value:
    # The side not taken must not overflow, or the next derivative would be 0 * inf.
    curve = exp(where(x > 0, 0, x) * input_scale) * (alpha * scale * input_scale)
    return d * where(x > 0, scale, curve)


@wrapper
def selu(x: Any) -> Value:
    """`elu` with the constants that keep a standard normal input at mean 0 and variance 1."""
    return elu(x, alpha=1.6732632423543772, scale=1.0507009873554805)


@with_checked_options
def celu(x: Any, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * expm1(x / alpha)` elsewhere."""
    if alpha == 0:
        raise ArgumentError("alpha cannot be 0")
    return elu(x, alpha, input_scale=1 / alpha)


def _softplus(x: Scalar) -> Scalar:
    return select(x > 0, x, 0) + apply("math.log1p", apply("math.exp", -abs(x)))


@elementwise(FLOATS)
def softplus(x: Scalar, beta: float = 1.0, threshold: float = 20.0) -> Scalar:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` exceeds `threshold`."""
    return select(x * beta > threshold, x, _softplus(x * beta) / beta)


@softplus.derivative()
def _(d: Value, x: Value, out: Value, beta: float, threshold: float) -> Value:
    return where(x * beta > threshold, d, d * sigmoid(x * beta))


@elementwise(FLOATS)
def logsigmoid(x: Scalar) -> Scalar:
    """The logarithm of `sigmoid`, without its underflow."""
    return -_softplus(-x)


logsigmoid.derivative()(lambda d, x, out: d * sigmoid(-x))


@elementwise(FLOATS)
def mish(x: Scalar) -> Scalar:
    """`x * tanh(softplus(x))` of each element."""
    # tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2), which takes one exponential.
    e = apply("math.exp", select(x > 20, 20, x))
    n = e * (e + 2)
    return x * (n / (n + 2))


@mish.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    gate = tanh(softplus(x))
    return d * (gate + x * sigmoid(x) * ((1 - gate) * (1 + gate)))


@elementwise(FLOATS)
def softsign(x: Scalar) -> Scalar:
    """`x / (1 + abs(x))` of each element."""
    return x / (1 + abs(x))


softsign.derivative()(lambda d, x, out: d / (1 + abs(x)) ** 2)


@elementwise(FLOATS)
def hardsigmoid(x: Scalar) -> Scalar:
    """`x / 6 + 1 / 2`, kept from 0 to 1."""
    return _between(x + 3, 0, 6) / 6


hardsigmoid.derivative()(lambda d, x, out: where(abs(x) < 3, d / 6, 0))


@elementwise(FLOATS)
def hardswish(x: Scalar) -> Scalar:
    """`x * hardsigmoid(x)` of each element."""
    return x * (_between(x + 3, 0, 6) / 6)


@hardswish.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    return where(x <= -3, 0, where(x < 3, d * (x / 3 + 0.5), d))


def _halves(x: Value, axis: int) -> list[Value]:
    promotion.check_dtype(x, FLOATS)
    require(-(x.shape[axis] % 2), f"axis {axis} of {x.type} must have an even size")
    return chunk(widen(x), 2, axis)


@composite()
def glu(input: Value, axis: Axis = -1) -> Value:
    """The first half of `axis` times the `sigmoid` of the second half."""
    value, gate = _halves(input, axis)
    return convert(value * sigmoid(gate), input.dtype)


@composite()
def geglu(input: Value, axis: Axis = -1, approximate: Approximation = "none") -> Value:
    """The first half of `axis` times the `gelu` of the second half."""
    value, gate = _halves(input, axis)
    return convert(value * gelu(gate, approximate), input.dtype)
