"""Softmax and the normalisations of a row."""

from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite
from opweave.dialect.graph import Op
from opweave.dialect.parameters import Axes
from opweave.dialect.value import Value
from opweave.dtypes import FLOATS
from opweave.errors import ShapeError

__all__ = ["layer_norm", "logsoftmax", "rms_norm", "softmax"]


def _shifted(x: Value, axis: tuple[int, ...]) -> Value:
    promotion.check_dtype(x, FLOATS)
    wide = ops.widen(x)
    return wide - ops.stop_gradient(ops.reduce_max(wide, axis))  # The shift cancels out.


@composite()
def softmax(value: Value, axis: Axes = -1) -> Value:
    """Exponentials scaled to sum to 1 along `axis`. A row that is all `-inf` gives NaN."""
    weights = ops.exp_weight(_shifted(value, axis))
    return ops.convert(weights * (1 / ops.sum(weights, axis)), value.dtype)


@softmax.jvp
def _softmax_slope(op: Op, d: Value) -> Value:
    y, wide = ops.widen(op.result), ops.widen(d)
    return ops.convert(y * (wide - ops.sum(wide * y, op.axis)), d.dtype)


softmax.vjp(lambda op, g: [_softmax_slope(op, g)])  # The Jacobian is symmetric.


@composite()
def logsoftmax(value: Value, axis: Axes = -1) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _shifted(value, axis)
    return ops.convert(shifted - ops.log(ops.sum(ops.exp_weight(shifted), axis)), value.dtype)


@logsoftmax.vjp
def _(op: Op, g: Value) -> list[Value]:
    wide = ops.widen(g)
    return [ops.convert(wide - ops.exp(ops.widen(op.result)) * ops.sum(wide, op.axis), g.dtype)]


def _row_weight(x: Value, weight: Value, name: str) -> Value:
    """A scale or shift for the last axis, in the dtype that the row is computed in."""
    promotion.check_dtype(x, FLOATS)
    promotion.check_dtype(weight, FLOATS, name)
    if not x.rank or weight.shape != x.shape[-1:]:
        raise ShapeError(f"{name} is {weight.type}, but must match the last axis of {x.type}")
    return ops.convert(weight, ops.widen(x).dtype)


def _unit_scale(x: Value, epsilon: float) -> Value:
    return ops.rsqrt(ops.mean(x * x) + epsilon)


def _centered(x: Value) -> Value:
    wide = ops.widen(x)
    return wide - ops.mean(wide)


@composite()
def layer_norm(input: Value, gamma: Value, beta: Value, epsilon: float) -> Value:
    """The last axis brought to mean 0 and variance 1, then times `gamma` plus `beta`."""
    gamma, beta = _row_weight(input, gamma, "gamma"), _row_weight(input, beta, "beta")
    centered = _centered(input)
    return ops.convert(centered * _unit_scale(centered, epsilon) * gamma + beta, input.dtype)


@composite()
def rms_norm(input: Value, weight: Value, epsilon: float = 1e-6) -> Value:
    """The last axis divided by its root mean square, then scaled by `weight`."""
    weight, wide = _row_weight(input, weight, "weight"), ops.widen(input)
    return ops.convert(wide * _unit_scale(wide, epsilon) * weight, input.dtype)


def _summed_rows(x: Value, like: Value) -> Value:
    return ops.convert(ops.reshape(ops.sum(x, range(x.rank - 1)), like.shape), like.dtype)


def _pull_scale(x: Value, weight: Value, g: Value, epsilon: float) -> tuple[Value, Value]:
    """The cotangents of `x` and `weight` in `x * unit_scale(x) * weight`."""
    scale = _unit_scale(x, epsilon)
    unit, scaled = x * scale, g * ops.convert(weight, g.dtype)
    return (scaled - unit * ops.mean(scaled * unit)) * scale, _summed_rows(g * unit, weight)


@layer_norm.vjp
def _(op: Op, g: Value) -> list[Value]:
    (x, gamma, beta), wide = op.operands, ops.widen(g)
    dx, dgamma = _pull_scale(_centered(x), gamma, wide, op.epsilon)
    return [ops.convert(_centered(dx), x.dtype), dgamma, _summed_rows(wide, beta)]


@rms_norm.vjp
def _(op: Op, g: Value) -> list[Value]:
    x, weight = op.operands
    dx, dweight = _pull_scale(ops.widen(x), weight, ops.widen(g), op.epsilon)
    return [ops.convert(dx, x.dtype), dweight]
