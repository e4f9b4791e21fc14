"""Scaled dot-product attention, in the fused forms that PyTorch picks."""

import math
from typing import Any

from opweave.dsl import Value, ops
from opweave.frontends.pytorch.lowerings.registry import Call, aten, lowers
from opweave.frontends.pytorch.lowerings.shaping import fixed, pulled_back
from opweave.frontends.pytorch.reports import UnsupportedError
from opweave.frontends.shared.shapes import aligned, positions, respelled

_ON_CPU = "_scaled_dot_product_flash_attention_for_cpu"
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
    """PyTorch's causal diagonal starts at the first key. CUDA's flash op ends it at the last."""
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


def _read(call: Call, *args: Any, **options: Any) -> tuple[Any, list[Value]]:
    """The function that one of the forward or backward ops computes, and its operands."""
    names = (argument.name for argument in call.node.target._schema.arguments)
    given = dict(zip(names, args, strict=False)) | options
    if fixed(given.get("dropout_p", 0)):
        raise UnsupportedError("it has no lowering for dropout")
    name, is_causal = str(call.node.target), given.get("is_causal", False)
    from_last = "flash" in name and _ON_CPU not in name

    def attend(q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        return _attend(q, k, v, mask, is_causal, given.get("scale"), from_last)

    operands = map(given.get, ("query", "key", "value", "attn_bias", "attn_mask"))
    return attend, [x for x in operands if x is not None]


@lowers(getattr(aten, _ON_CPU))
def _attention_on_cpu(call: Call, *args: Any, **options: Any) -> list[Value | None]:
    attend, operands = _read(call, *args, **options)
    if call.needs(1):
        raise UnsupportedError("it has no lowering for the logarithm of each row's total")
    return [attend(*operands), None]


@lowers(*(getattr(aten, name) for name in _ON_CUDA))
def _attention_on_cuda(call: Call, *args: Any, **options: Any) -> list[Value | None]:
    attend, operands = _read(call, *args, **options)
    if any(map(call.needs, others := range(1, len(call.examples)))):
        raise UnsupportedError("it has no lowering for any result but the first")
    return [attend(*operands), *(None for _ in others)]


@lowers(*(getattr(aten, f"{name}_backward") for name in (_ON_CPU, *_ON_CUDA)))
def _attention_backward(call: Call, g: Value, *args: Any, **options: Any) -> list[Value | None]:
    attend, operands = _read(call, g, *args, **options)
    count = 4 if call.needs(3) else 3
    found = pulled_back(lambda *xs: attend(*xs, *operands[count:]), g, *operands[:count])
    return [*found, None][: len(call.examples)]
