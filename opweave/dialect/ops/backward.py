"""The cotangents of common layers as ops of their own, for backward passes written by hand.

Each shares its formula with the rule that `dsl.grad` uses, and is one kernel.
"""

from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite
from opweave.dialect.ops import normalization
from opweave.dialect.ops.activations import Approximation
from opweave.dialect.parameters import Axes
from opweave.dialect.value import Value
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
    return ops.widen(grad), ops.widen(x)


@composite(prepare=promotion.promote)
def silu_backward(grad_output: Value, input: Value) -> Value:
    """The gradient of `silu`'s input, from that of its result."""
    g, x = _widened(grad_output, input)
    return ops.convert(ops.silu.partials[0](g, x, ops.silu(x)), input.dtype)


@composite(prepare=promotion.promote)
def gelu_backward(grad_output: Value, input: Value, approximate: Approximation = "none") -> Value:
    """The gradient of `gelu`'s input, from that of its result."""
    g, x = _widened(grad_output, input)
    return ops.convert(
        ops.gelu.partials[0](g, x, ops.gelu(x, approximate), approximate), input.dtype
    )


@composite(prepare=promotion.promote)
def softmax_backward(grad_output: Value, output: Value, axis: Axes = -1) -> Value:
    """The gradient of `softmax`'s input, from its result and the gradient of that."""
    return ops.convert(
        normalization.pull_softmax(*_widened(grad_output, output), axis), output.dtype
    )


def _row_weight(x: Value, weight: Value | None) -> Value | None:
    return None if weight is None else normalization.row_weight(x, weight, "weight")


@composite(prepare=promotion.promote)
def rms_norm_backward(
    grad_output: Value, input: Value, weight: Value | None = None, epsilon: float = 1e-6
) -> Value:
    """The gradient of `rms_norm`'s input, from that of its result. `weight` defaults to ones."""
    g, x = _widened(grad_output, input)
    return ops.convert(normalization.pull_scale(g, x, _row_weight(x, weight), epsilon), input.dtype)


@composite(prepare=promotion.promote)
def layer_norm_backward(
    grad_output: Value, input: Value, gamma: Value | None = None, epsilon: float = 1e-5
) -> Value:
    """The gradient of `layer_norm`'s input, from that of its result. `gamma` defaults to ones."""
    g, x = _widened(grad_output, input)
    gamma = _row_weight(x, gamma)
    dx = normalization.pull_scale(g, x - ops.mean(x), gamma, epsilon)
    return ops.convert(dx - ops.mean(dx), input.dtype)
