"""Raises idioms that are written from primitives to their op, for its derivative and schedule.

Each may change rounding, in the ways that `docs/numerics.md` lists. None applies to f16 or
bf16, which round after every op that the user wrote.
"""

import math
from collections.abc import Iterator
from typing import Any

from opweave.dialect import ops, promotion, scalar
from opweave.dialect.definition import Definition
from opweave.dialect.graph import Op, producer
from opweave.dialect.scalar import Loop, Scalar
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.passes.elements import Elements
from opweave.passes.rewriting import Rules
from opweave.passes.roots import is_free

idioms = Rules()


def _is_wide_float(x: Value) -> bool:
    return x.dtype in (DType.float32, DType.float64)


def _unbroadcast(x: Value) -> Value:
    op = producer(x, ops.broadcast_op)
    return op.operands[0] if op else x


def _either_order(x: Value, definition: Definition[Any]) -> Iterator[tuple[Value, ...]]:
    if op := producer(x, definition):
        yield op.operands
        yield op.operands[::-1]


@idioms.rule(ops.div)
def raise_softmax(op: Op) -> Value | None:
    """e / sum(e), where e = exp(x - max(x)) -> softmax(x)."""
    weights, total = op.operands[0], producer(_unbroadcast(op.operands[1]), ops.sum)
    exp = producer(weights, ops.exp)
    shift = exp and producer(exp.operands[0], ops.sub)
    if not (total and shift and total.operands[0] is weights and _is_wide_float(weights)):
        return None
    x, top = shift.operands[0], producer(_unbroadcast(shift.operands[1]), ops.reduce_max)
    if not (top and top.operands[0] is x and top.axis == total.axis):
        return None
    return ops.softmax(x, total.axis)


def _rms_epsilon(x: Value, scale: Value) -> float | None:
    """`epsilon`, if `scale` is `rsqrt(mean(x * x) + epsilon)` along the last axis."""
    root = producer(_unbroadcast(scale), ops.rsqrt)
    for average, epsilon in _either_order(root.operands[0], ops.add) if root else ():
        mean = producer(average, ops.mean)
        square = (
            mean and mean.axis == (x.rank - 1,) and producer(mean.operands[0], ops.mul, ops.pow)
        )
        if square and square.operands[0] is x:
            other = square.operands[1]
            if other is x if square.definition is ops.mul else ops.splat_value(other) == 2:
                return ops.splat_value(epsilon)  # type: ignore[no-any-return]
    return None


@idioms.rule(ops.mul)
def raise_rms_norm(op: Op) -> Value | None:
    """x * rsqrt(mean(x * x) + epsilon) * weight -> rms_norm(x, weight, epsilon)."""
    for unit, weight in _either_order(op.result, ops.mul):
        for x, scale in _either_order(unit, ops.mul):
            if _is_wide_float(x) and _unbroadcast(weight).shape == x.shape[-1:]:
                if (epsilon := _rms_epsilon(x, scale)) is not None:
                    return ops.rms_norm(x, _unbroadcast(weight), epsilon)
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
