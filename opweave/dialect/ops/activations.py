"""Activation functions."""

import math
from typing import Literal

from opweave.dialect import ops
from opweave.dialect.elementwise import elementwise
from opweave.dialect.scalar import Scalar, apply, select
from opweave.dialect.value import Value
from opweave.dtypes import FLOATS, NUMBERS

__all__ = ["gelu", "relu", "sigmoid", "silu"]


@elementwise(NUMBERS)
def relu(x: Scalar) -> Scalar:
    """`max(x, 0)` of each element."""
    return select(x < 0, 0, x)


@relu.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    # Reading the result lets the forward kernel drop its operand.
    return ops.where(out <= 0, 0, d)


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


@elementwise(FLOATS)
def gelu(x: Scalar, approximate: Literal["none", "tanh", "quick"] = "none") -> Scalar:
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
    density = ops.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return d * (0.5 * (1 + ops.erf(x * math.sqrt(0.5))) + x * density)
