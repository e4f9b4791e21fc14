"""Softmax, and the normalisations of rows and of channels."""

from collections.abc import Sequence
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Axes, Axis, normalize_axis
from opweave.dialect.ops.math.arithmetic import convert, stop_gradient, widen
from opweave.dialect.ops.math.elementary import exp, exp_weight, log, rsqrt
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.reductions import reduce_max
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.views import along_axis, flatten, reshape
from opweave.dtypes import FLOATS
from opweave.errors import ArgumentError, ShapeError

__all__ = [
    "batch_norm", "batch_norm_op", "group_norm", "layer_norm", "logsoftmax", "per_channel",
    "rms_norm", "softmax",
]  # fmt: skip


def _shifted(x: Value, axis: tuple[int, ...]) -> Value:
    promotion.check_dtype(x, FLOATS)
    wide = widen(x)
    return wide - stop_gradient(reduce_max(wide, axis))  # The shift cancels out.


@composite()
def softmax(value: Value, axis: Axes = -1) -> Value:
    """Exponentials scaled to sum to 1 along `axis`. A row that is all `-inf` gives NaN."""
    weights = exp_weight(_shifted(value, axis))
    return convert(weights * (1 / reductions.sum(weights, axis)), value.dtype)


def pull_softmax(g: Value, y: Value, axis: Sequence[int]) -> Value:
    """The cotangent of `x` in `y = softmax(x)`."""
    return y * (g - reductions.sum(g * y, axis))


@softmax.jvp
def _softmax_slope(op: Op, d: Value) -> Value:
    return convert(pull_softmax(widen(d), widen(op.result), op.axis), d.dtype)


softmax.vjp(lambda op, g: [_softmax_slope(op, g)])  # The Jacobian is symmetric.


@composite()
def logsoftmax(value: Value, axis: Axes = -1) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _shifted(value, axis)
    return convert(shifted - log(reductions.sum(exp_weight(shifted), axis)), value.dtype)


@logsoftmax.vjp
def _(op: Op, g: Value) -> list[Value]:
    wide = widen(g)
    return [convert(wide - exp(widen(op.result)) * reductions.sum(wide, op.axis), g.dtype)]


def row_weight(x: Value, weight: Value, name: str) -> Value:
    """A scale or shift for the last axis, in the dtype that the row is computed in."""
    promotion.check_dtype(x, FLOATS)
    promotion.check_dtype(weight, FLOATS, name)
    if not x.rank or weight.shape != x.shape[-1:]:
        raise ShapeError(f"{name} is {weight.type}, but must match the last axis of {x.type}")
    return convert(weight, widen(x).dtype)


def _unit_scale(x: Value, epsilon: float) -> Value:
    return rsqrt(reductions.mean(x * x) + epsilon)


def _centered(x: Value) -> Value:
    wide = widen(x)
    return wide - reductions.mean(wide)


@composite()
def layer_norm(input: Value, gamma: Value, beta: Value, epsilon: float) -> Value:
    """The last axis brought to mean 0 and variance 1, then times `gamma` plus `beta`."""
    gamma, beta = row_weight(input, gamma, "gamma"), row_weight(input, beta, "beta")
    centered = _centered(input)
    return convert(centered * _unit_scale(centered, epsilon) * gamma + beta, input.dtype)


@composite()
def rms_norm(input: Value, weight: Value, epsilon: float = 1e-6) -> Value:
    """The last axis divided by its root mean square, then scaled by `weight`."""
    weight, wide = row_weight(input, weight, "weight"), widen(input)
    return convert(wide * _unit_scale(wide, epsilon) * weight, input.dtype)


def _summed_rows(x: Value, like: Value) -> Value:
    return convert(reshape(reductions.sum(x, range(x.rank - 1)), like.shape), like.dtype)


def pull_scale(g: Value, x: Value, weight: Value | None, epsilon: float) -> Value:
    """The cotangent of `x` in `x * unit_scale(x) * weight`."""
    scale = _unit_scale(x, epsilon)
    unit = x * scale
    # Emitted before the row's sum, this product would be a kernel of its own.
    g = g if weight is None else g * weight
    return (g - unit * reductions.mean(g * unit)) * scale


def _pull_weighted(x: Value, weight: Value, g: Value, epsilon: float) -> tuple[Value, Value]:
    """The cotangents of `x` and `weight` in `x * unit_scale(x) * weight`."""
    dx = pull_scale(g, x, convert(weight, g.dtype), epsilon)
    return dx, _summed_rows(g * (x * _unit_scale(x, epsilon)), weight)


@layer_norm.vjp
def _(op: Op, g: Value) -> list[Value]:
    (x, gamma, beta), wide = op.operands, widen(g)
    dx, dgamma = _pull_weighted(_centered(x), gamma, wide, op.epsilon)
    return [convert(_centered(dx), x.dtype), dgamma, _summed_rows(wide, beta)]


@rms_norm.vjp
def _(op: Op, g: Value) -> list[Value]:
    x, weight = op.operands
    dx, dweight = _pull_weighted(widen(x), weight, widen(g), op.epsilon)
    return [convert(dx, x.dtype), dweight]


def per_channel(values: Value, x: Value, axis: int, name: str) -> Value:
    """One float for each position of `axis`, shaped to broadcast against `x`."""
    promotion.check_dtype(values, FLOATS, name)
    if values.shape != [x.shape[axis]]:
        raise ShapeError(f"{name} is {values.type}, but must match axis {axis} of {x.type}")
    return along_axis(values, axis, x.rank)


def _channel_weights(x: Value, axis: int, **named: Value) -> list[Value]:
    promotion.check_dtype(x, FLOATS)
    dtype = widen(x).dtype
    return [convert(per_channel(v, x, axis, name), dtype) for name, v in named.items()]


def _affine_or_default(x: Value, axis: int, weight: Any, bias: Any) -> list[Any]:
    channels = [x.shape[normalize_axis(axis, x.rank)]]
    pairs = ((weight, 1), (bias, 0))
    return [full(channels, fill, x.dtype) if given is None else given for given, fill in pairs]


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centered = x - reductions.mean(x, axes)
    return centered * rsqrt(reductions.mean(centered * centered, axes) + epsilon)


@composite(name="batch_norm")
def batch_norm_op(
    x: Value, mean: Value, var: Value, weight: Value, bias: Value, epsilon: float, axis: Axis
) -> Value:
    """`(x - mean) / sqrt(var + epsilon) * weight + bias`, with vectors along `axis`."""
    mean, var, weight, bias = _channel_weights(
        x, axis, running_mean=mean, running_var=var, weight=weight, bias=bias
    )
    return convert((widen(x) - mean) * (rsqrt(var + epsilon) * weight) + bias, x.dtype)


@wrapper
def batch_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
    axis: int = -1,
) -> Value:
    """Each channel of `axis` less its mean, over its deviation, then times `weight` plus `bias`.

    Without running statistics it uses the batch's own mean and population variance, as training
    does. It updates nothing.
    """
    x = promotion.as_value(input)
    promotion.check_dtype(x, FLOATS)
    if (running_mean is None) != (running_var is None):
        raise ArgumentError("takes both running_mean and running_var, or neither")
    if running_mean is None:
        others = [i for i in range(x.rank) if i != normalize_axis(axis, x.rank)]
        running_mean, running_var = (
            flatten(reductions.mean(widen(x), others)),
            flatten(reductions.var(widen(x), others, correction=0)),
        )
    affine = _affine_or_default(x, axis, weight, bias)
    return batch_norm_op(x, running_mean, running_var, *affine, epsilon, axis)


@composite(name="group_norm")
def _group_norm(
    x: Value, weight: Value, bias: Value, num_groups: int, epsilon: float, axis: Axis
) -> Value:
    """`group_norm` with every operand."""
    weight, bias = _channel_weights(x, axis, weight=weight, bias=bias)
    channels = x.shape[axis]
    if axis == 0:
        raise ShapeError(f"axis 0 of {x.type} is the batch, so it cannot hold the channels")
    if num_groups < 1:
        raise ArgumentError(f"num_groups must be at least 1, not {num_groups}")
    require(-(channels % num_groups), f"{num_groups} groups do not divide {channels} channels")
    grouped = reshape(widen(x), x.shape.replace(axis, num_groups, channels // num_groups))
    unit = _standardized(grouped, [i for i in range(1, grouped.rank) if i != axis], epsilon)
    return convert(reshape(unit, x.shape) * weight + bias, x.dtype)


@wrapper
def group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
    axis: int = -1,
) -> Value:
    """Each sample's groups of channels at mean 0 and variance 1, then times `weight` plus `bias`.

    Samples lie along the first axis and channels along `axis`. One group for each channel is
    instance normalisation.
    """
    x = promotion.as_value(input)
    return _group_norm(x, *_affine_or_default(x, axis, weight, bias), num_groups, epsilon, axis)
