"""Scaled dot-product attention, in the fused forms that PyTorch picks."""

import math
from collections.abc import Sequence
from typing import Any

from opweave.dsl import Value, ops
from opweave.frontends.pytorch.lowerings.registry import Call, aten, lowers
from opweave.frontends.pytorch.lowerings.shaping import fixed, pulled_back
from opweave.frontends.pytorch.reports import UnsupportedError
from opweave.frontends.shared.shapes import aligned, positions, respelled

_ON_CUDA = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]


def _shared_heads(q: Value, x: Value) -> Value:
    """Keys or values with a head for each head of the queries."""
    repeats = q.shape[1] // x.shape[1] if x.shape[1] != q.shape[1] else 1
    x = x if repeats == 1 else ops.repeat_interleave(x, repeats, 1)
    return aligned(x, [*q.shape[:2], *x.shape[2:]])


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    is_causal: bool,
    scale: Any,
    from_last: bool = False,
) -> Value:
    """PyTorch's causal diagonal starts at the first key. In flash attention it ends at the last."""
    k, v = _shared_heads(q, k), _shared_heads(q, v)
    queries, keys = q.shape[2], k.shape[2]
    k, v = respelled(k, [*k.shape[:3], q.shape[3]]), respelled(v, [*v.shape[:2], keys, v.shape[3]])
    mask = None if mask is None else aligned(mask, [*q.shape[:3], keys])
    if is_causal and queries != keys and not from_last:
        seen = positions(queries, 0, 2) >= positions(keys, 1, 2)
        mask, is_causal = seen if mask is None else ops.where(seen, mask, -math.inf), False
    if isinstance(scale, Value):
        q, scale = q * ops.cast(scale, q.dtype), 1.0
    return ops.attention(q, k, v, mask, is_causal, scale)


def _refuse_dropout(dropout_p: Any) -> None:
    if fixed(dropout_p):
        raise UnsupportedError("it has no lowering for dropout")


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def _attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> list[Value | None]:
    _refuse_dropout(dropout_p)
    if call.needs(1):
        raise UnsupportedError("it has no lowering for the logarithm of each row's total")
    return [_attend(q, k, v, attn_mask, is_causal, scale), None]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _attention_backward(
    call: Call,
    g: Value,
    q: Value,
    k: Value,
    v: Value,
    out: Value,
    logsumexp: Value | None,
    dropout_p: Any,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> Sequence[Value]:
    _refuse_dropout(dropout_p)
    return pulled_back(lambda q, k, v: _attend(q, k, v, attn_mask, is_causal, scale), g, q, k, v)


def _on_cuda(call: Call, *args: Any, **options: Any) -> tuple[Any, list[Value]]:
    """The function that one of CUDA's ops computes, and its operands."""
    names = (argument.name for argument in call.node.target._schema.arguments)
    given = dict(zip(names, args, strict=False)) | options
    _refuse_dropout(given.get("dropout_p", 0))
    is_causal, from_last = given.get("is_causal", False), "flash" in str(call.node.target)

    def attend(q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        return _attend(q, k, v, mask, is_causal, given.get("scale"), from_last)

    operands = map(given.get, ("query", "key", "value", "attn_bias"))
    return attend, [x for x in operands if x is not None]


@lowers(*(getattr(aten, name) for name in _ON_CUDA))
def _attention_on_cuda(call: Call, *args: Any, **options: Any) -> list[Value | None]:
    attend, operands = _on_cuda(call, *args, **options)
    if any(map(call.needs, others := range(1, len(call.examples)))):
        raise UnsupportedError("it has no lowering for any result but the first")
    return [attend(*operands), *(None for _ in others)]


@lowers(*(getattr(aten, f"{name}_backward") for name in _ON_CUDA))
def _attention_backward_on_cuda(
    call: Call, g: Value, *args: Any, **options: Any
) -> list[Value | None]:
    attend, operands = _on_cuda(call, g, *args, **options)
    count = 4 if call.needs(3) else 3
    found = pulled_back(lambda *xs: attend(*xs, *operands[count:]), g, *operands[:count])
    return [*found, None][: len(call.examples)]
