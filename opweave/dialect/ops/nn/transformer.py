"""What surrounds attention in a transformer: heads, the masked softmax and PyTorch's signature."""

import math
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, with_checked_options
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.nn.attention import attention
from opweave.dialect.ops.nn.normalization import softmax
from opweave.dialect.ops.shape import joining
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import flatten, reshape, transpose
from opweave.dims import Size
from opweave.dtypes import BOOLS, FLOATS, DType, extremes
from opweave.errors import ArgumentError, ShapeError

__all__ = ["concatenate_heads", "masked_softmax", "scaled_dot_product_attention", "split_qkv_heads"]


@composite()
def split_qkv_heads(
    input: Value, num_heads: int, num_kv_heads: int | None = None
) -> tuple[Value, Value, Value]:
    """Queries, keys and values, each `[..., heads, length, width]`, from one projection.

    `input` is `[..., length, (num_heads + 2 * num_kv_heads) * width]`, with all the queries first.
    `num_kv_heads` defaults to `num_heads`.
    """
    counts = [num_heads, *[num_heads if num_kv_heads is None else num_kv_heads] * 2]
    if min(counts) < 1:
        raise ArgumentError(f"there must be at least 1 head, not {min(counts)}")
    if input.rank < 2:
        raise ShapeError(f"the input must be [..., length, features], not {input.type}")
    features, heads = input.shape[-1], sum(counts)
    require(-(features % heads), f"{heads} heads do not divide the last axis of {input.type}")
    split = reshape(input, [*input.shape[:-1], heads, features // heads])
    q, k, v = joining.split(transpose(split, -2, -3), counts, -3)
    return q, k, v


@composite()
def concatenate_heads(input: Value) -> Value:
    """`[..., heads, length, width]` as `[..., length, heads * width]`."""
    if input.rank < 3:
        raise ShapeError(f"the input must be [..., heads, length, width], not {input.type}")
    return flatten(transpose(input, -2, -3), -2)


@with_checked_options
def masked_softmax(
    scores: Any, mask: Any = None, scale: float = 1.0, is_causal: bool = False
) -> Value:
    """The `softmax` of `scores * scale` along the last axis, under `attention`'s masks.

    A row that is wholly masked gives NaN.
    """
    scores = promotion.as_value(scores)
    promotion.check_dtype(scores, FLOATS, "the scores")
    logits = widen(scores) * scale
    if mask is not None:
        promotion.check_dtype(mask := promotion.as_value(mask), FLOATS | BOOLS, "the mask")
        if mask.dtype is DType.bool:
            logits = where(mask, logits, -math.inf)
        else:
            logits = logits + convert(mask, logits.dtype)
    if is_causal:
        if logits.rank < 2:
            raise ShapeError(f"causal scores must be [..., queries, keys], not {scores.type}")
        query, key = iota(logits.shape, -2), iota(logits.shape, -1)
        logits = where(query + (logits.shape[-1] - logits.shape[-2]) >= key, logits, -math.inf)
    return convert(softmax(logits), scores.dtype)


def _without_future(mask: Value | None, queries: Size, keys: Size) -> Value:
    seen = iota([queries, keys], 0) >= iota([queries, keys], 1)
    return seen if mask is None else where(seen, mask, extremes(mask.dtype)[0])


def _in_groups(x: Value, groups: Size, heads: Size) -> Value:
    """The axis of heads as two, so that what a group shares can broadcast."""
    if x.rank < 3:
        return x
    count = x.shape[-3]
    return reshape(
        x,
        x.shape.replace(x.rank - 3, *([groups, heads // groups] if count == heads else [count, 1])),
    )


@with_checked_options
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """`attention` as PyTorch defines it: with `is_causal`, query `i` sees keys 0 to `i`.

    With `enable_gqa`, each head of the keys and values (axis -3) serves consecutive query heads.
    """
    q, k, v = promotion.promote(query, key, value)
    mask = None if attn_mask is None else promotion.as_value(attn_mask)
    if is_causal and min(q.rank, k.rank) >= 2 and q.shape[-2] != k.shape[-2]:
        mask, is_causal = _without_future(mask, q.shape[-2], k.shape[-2]), False
    if not enable_gqa:
        return attention(q, k, v, mask, is_causal, scale)
    if min(q.rank, k.rank, v.rank) < 3 or k.shape[-3] != v.shape[-3] or k.shape[-3] == 0:
        raise ShapeError(f"the key {k.type} and value {v.type} need the same heads, on axis -3")
    heads, groups = q.shape[-3], k.shape[-3]
    require(-(heads % groups), f"{groups} key heads do not divide {heads} query heads")
    q, k, v = (_in_groups(x, groups, heads) for x in (q, k, v))
    mask = None if mask is None else _in_groups(mask, groups, heads)
    grouped = attention(q, k, v, mask, is_causal, scale)
    return reshape(grouped, [*grouped.shape[:-4], heads, *grouped.shape[-2:]])
