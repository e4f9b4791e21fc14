"""The cotangents of common layers as ops of their own, for backward passes written by hand.

Each shares its formula with the rule that `dsl.grad` uses, and is one kernel.
"""

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axes
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dialect.ops.nn import normalization
from opweave.dialect.ops.nn.activations import Approximation, gelu, silu
from opweave.dialect.ops.reduce.reductions import mean
from opweave.dtypes import FLOATS
from opweave.errors import ShapeError

__all__ = [
    "gelu_backward", "layer_norm_backward", "rms_norm_backward", "silu_backward",
    "softmax_backward",
]  # fmt: skip


def _widened(grad: Value, x: Value) -> tuple[Value, Value]:
    promotion.check_dtype(x, FLOATS)
    if grad.shape != x.shape:
        raise ShapeError(f"the gradient {grad.type} must have the shape of {x.type}")
    return widen(grad), widen(x)


@composite(prepare=promotion.promote)
def silu_backward(grad_output: Value, input: Value) -> Value:
    """The gradient of `silu`'s input, from that of its result."""
    g, x = _widened(grad_output, input)
    return convert(silu.partials[0](g, x, silu(x)), input.dtype)


@composite(prepare=promotion.promote)
def gelu_backward(grad_output: Value, input: Value, approximate: Approximation = "none") -> Value:
    """The gradient of `gelu`'s input, from that of its result."""
    g, x = _widened(grad_output, input)
    return convert(gelu.partials[0](g, x, gelu(x, approximate), approximate), input.dtype)


@composite(prepare=promotion.promote)
def softmax_backward(grad_output: Value, output: Value, axis: Axes = -1) -> Value:
    """The gradient of `softmax`'s input, from its result and the gradient of that."""
    return convert(normalization.pull_softmax(*_widened(grad_output, output), axis), output.dtype)


def _row_weight(x: Value, weight: Value | None) -> Value | None:
    return None if weight is None else normalization.row_weight(x, weight, "weight")


@composite(prepare=promotion.promote)
def rms_norm_backward(
    grad_output: Value, input: Value, weight: Value | None = None, epsilon: float = 1e-6
) -> Value:
    """The gradient of `rms_norm`'s input, from that of its result. `weight` defaults to ones."""
    g, x = _widened(grad_output, input)
    return convert(normalization.pull_scale(g, x, _row_weight(x, weight), epsilon), input.dtype)


@composite(prepare=promotion.promote)
def layer_norm_backward(
    grad_output: Value, input: Value, gamma: Value | None = None, epsilon: float = 1e-5
) -> Value:
    """The gradient of `layer_norm`'s input, from that of its result. `gamma` defaults to ones."""
    g, x = _widened(grad_output, input)
    gamma = _row_weight(x, gamma)
    dx = normalization.pull_scale(g, x - mean(x), gamma, epsilon)
    return convert(dx - mean(dx), input.dtype)
