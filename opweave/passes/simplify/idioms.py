"""Raises idioms that are written from primitives to their op, for its derivative and schedule.

Each may change rounding, in the ways that `docs/numerics.md` lists. None applies to f16 or
bf16, which round after every op that the user wrote.
"""

import math
from collections.abc import Iterator
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core import promotion, scalar
from opweave.dialect.core.definition import Definition
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.scalar import Loop, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.passes.analysis.elements import Elements
from opweave.passes.analysis.traits import is_free
from opweave.passes.simplify.matching import match, unbroadcast
from opweave.passes.simplify.rewriting import Rules

idioms = Rules()


def _is_wide_float(x: Value) -> bool:
    return x.dtype in (DType.float32, DType.float64)


def _either_order(x: Value, definition: Definition[Any]) -> Iterator[tuple[Value, ...]]:
    if op := producer(x, definition):
        yield op.operands
        yield op.operands[::-1]


def _softmax(x: Any, axis: Any) -> Any:
    weights = ops.exp(x - ops.reduce_max(x, axis))
    return weights / ops.sum(weights, axis)


@idioms.rule(ops.div)
def raise_softmax(op: Op) -> Value | None:
    """e / sum(e), where e = exp(x - max(x)) -> softmax(x)."""
    found = _is_wide_float(op.result) and match(op.result, _softmax)
    return ops.softmax(*found) if found and found[0].type == op.result.type else None


_RMS_NORMS = (
    lambda x, weight, epsilon: x * ops.rsqrt(ops.mean(x * x) + epsilon) * weight,
    lambda x, weight, epsilon: x * ops.rsqrt(ops.mean(x**2) + epsilon) * weight,
)


@idioms.rule(ops.mul)
def raise_rms_norm(op: Op) -> Value | None:
    """x * rsqrt(mean(x * x) + epsilon) * weight -> rms_norm(x, weight, epsilon)."""
    matches = (match(op.result, form) for form in _RMS_NORMS if _is_wide_float(op.result))
    for x, weight, epsilon in filter(None, matches):
        weight, epsilon = unbroadcast(weight), ops.splat_value(epsilon)
        if weight.shape == x.shape[-1:] and epsilon is not None:
            return ops.rms_norm(x, weight, epsilon)
    return None


def _diagonal(mask: Value, visible: bool = True) -> Size | None:
    """`d`, if the mask is made by ops and lets query `i` see exactly the keys up to `i + d`."""
    if not is_free(mask):
        return None
    at = [Loop.new(axis, size).dim for axis, size in enumerate(mask.shape)]
    seen: Scalar = Elements(lambda value: True)(mask, at)
    if seen.op == "arith.select" and {x.value for x in seen.args[1:]} == {0, -math.inf}:
        seen = seen.args[0] if seen.args[1].value == 0 else ~seen.args[0]
    elif seen.op == "nonnegative" and not visible:
        seen = ~seen
    if seen.op != "nonnegative":
        return None
    offset = seen.indices[0] - at[-2] + at[-1]
    return None if scalar.loops_in(offset) else offset


def _peel_mask(logits: Value) -> tuple[Value, Value, bool] | None:
    """The scores, the mask, and for a boolean mask the value that shows a key."""
    if op := producer(logits, ops.where):
        mask, *sides = op.operands
        for hidden in (1, 0):
            if ops.splat_value(sides[hidden]) == -math.inf:
                return sides[1 - hidden], mask, bool(hidden)
    for scores, mask in _either_order(logits, ops.add):
        if _peel_scale(scores):
            return scores, mask, True
    return None


def _peel_scale(scores: Value) -> tuple[Op, float] | None:
    """The product of queries and keys, and the constant that it is multiplied by."""
    candidates: list[tuple[Value, Any]] = [(scores, 1.0)]
    candidates += [(x, ops.splat_value(factor)) for x, factor in _either_order(scores, ops.mul)]
    if (op := producer(scores, ops.div)) and (divisor := ops.splat_value(op.operands[1])):
        candidates.append((op.operands[0], 1 / divisor))
    for x, factor in candidates:
        product = producer(x, ops.matmul)
        if product and factor is not None and min(v.rank for v in product.operands) >= 2:
            return product, factor
    return None


@idioms.rule(ops.matmul)
def raise_attention(op: Op) -> Value | None:
    """softmax(masked(q @ k.T * scale)) @ v -> attention(q, k, v), with NaN for empty rows."""
    weights, v = op.operands
    softmax = producer(weights, ops.softmax)
    if not (softmax and softmax.axis == (weights.rank - 1,) and v.rank >= 2 and _is_wide_float(v)):
        return None
    scores, diagonal, general = softmax.operands[0], None, None
    while masked := _peel_mask(scores):
        scores, mask, visible = masked
        if diagonal is None and (diagonal := _diagonal(mask, visible)) is not None:
            continue
        if general:
            return None
        general = mask, visible
    if not (scaled := _peel_scale(scores)):
        return None
    (q, transposed), batch = scaled[0].operands, op.result.shape[:-2]
    operands = [q, transposed.T, v] + (
        [general[0] if general[1] else ~general[0]] if general else []
    )
    fitted = [promotion.conform(x, [*batch, *x.shape[-2:]]) for x in operands]
    return ops.attention_op(*fitted, scale=scaled[1], diagonal=diagonal, zero_empty=False)
