"""What surrounds attention in a transformer: heads, rotary positions and the masked softmax."""

import math
from typing import Any

from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite, with_checked_options
from opweave.dialect.parameters import normalize_axis
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import BOOLS, FLOATS, NUMBERS, DType, extremes
from opweave.errors import ArgumentError, ShapeError

__all__ = [
    "concatenate_heads", "masked_softmax", "rope", "rotate_pairs", "scaled_dot_product_attention",
    "split_qkv_heads",
]  # fmt: skip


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
    ops.require(-(features % heads), f"{heads} heads do not divide the last axis of {input.type}")
    split = ops.reshape(input, [*input.shape[:-1], heads, features // heads])
    q, k, v = ops.split(ops.transpose(split, -2, -3), counts, -3)
    return q, k, v


@composite()
def concatenate_heads(input: Value) -> Value:
    """`[..., heads, length, width]` as `[..., length, heads * width]`."""
    if input.rank < 3:
        raise ShapeError(f"the input must be [..., heads, length, width], not {input.type}")
    return ops.flatten(ops.transpose(input, -2, -3), -2)


def _partners(x: Value, interleaved: bool) -> Value:
    """Each pair `(a, b)` of the last axis as `(-b, a)`."""
    width = x.shape[-1]
    if not interleaved:
        first, second = ops.split(x, [width // 2, width - width // 2], -1)
        return ops.concat([-second, first], -1)  # type: ignore[no-any-return]
    # Two shifted views, which unlike a swap within pairs are read a vector at a time.
    before, after = (
        ops.narrow(ops.pad(x, [0, 0] * (x.rank - 1) + [1 - start, start]), -1, start, width)
        for start in (0, 1)
    )
    return ops.where(ops.iota(x.shape, -1) & 1 == 0, -after, before)


@composite()
def rotate_pairs(input: Value, angles: Value, interleaved: bool = False) -> Value:
    """Turns a pair of the last axis by each of `angles`, whose other axes broadcast to `input`.

    With `n` angles, pair `i` is elements `i` and `i + n`, or if `interleaved`, `2 i` and `2 i + 1`.
    Elements from `2 n` on stay as they are.
    """
    promotion.check_dtype(input, FLOATS, "the input")
    promotion.check_dtype(angles, FLOATS, "the angles")
    message = f"the angles {angles.type} do not fit the pairs of {input.type}"
    outer = input.shape[:-1]
    if (
        not (input.rank and angles.rank)
        or promotion.broadcast_shapes(outer, angles.shape[:-1]) != outer
    ):
        raise ShapeError(message)
    width = 2 * angles.shape[-1]
    ops.require(input.shape[-1] - width, message)
    angles = ops.widen(angles)
    both = ops.repeat_interleave(angles, 2, -1) if interleaved else ops.concat([angles] * 2, -1)
    x = ops.widen(ops.narrow(input, -1, 0, width))
    cos, sin = (ops.convert(wave(both), x.dtype) for wave in (ops.cos, ops.sin))
    turned = ops.convert(x * cos + _partners(x, interleaved) * sin, input.dtype)
    if width == input.shape[-1]:
        return turned
    return ops.concat([turned, ops.narrow(input, -1, width, input.shape[-1] - width)], -1)  # type: ignore[no-any-return]


@with_checked_options
def rope(
    input: Any,
    offset: Any = 0,
    base: float = 10000.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    axis: int = -2,
    positions: Any = None,
) -> Value:
    """Rotary position embedding of the first `rotary_dim` elements of the last axis (default: all).

    At position `p`, pair `i` of `rotate_pairs` turns by `p * base ** (-2 * i / rotary_dim)`.
    Positions count along `axis`, unless `positions` gives them in a tensor that broadcasts to all
    axes but the last. `offset`, which may be traced, is added to them.
    """
    x = promotion.as_value(input)
    if not x.rank or not 0 < base < math.inf:
        raise ArgumentError(
            f"needs an input with an axis and a positive base, not {x.type} and {base}"
        )
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    message = f"the rotary dim {width} must be even, and fit the last axis of {x.type}"
    for slack in (width, -(width % 2), x.shape[-1] - width):
        ops.require(slack, message)
    if positions is None:
        if (axis := normalize_axis(axis, x.rank)) == x.rank - 1:
            raise ShapeError("the last axis holds the pairs, so it cannot hold the positions")
        positions = ops.iota([x.shape[axis], *[1] * (x.rank - 2 - axis)], 0)
    for part in (positions := promotion.as_value(positions), promotion.as_value(offset)):
        promotion.check_dtype(part, NUMBERS, "a position")
    # In f32, the angle at position 100,000 would be off in its third decimal.
    columns = (ops.unsqueeze(ops.cast(part, DType.float64), -1) for part in (positions, offset))
    # Broadcast first, so that one kernel makes the whole table.
    places, shift, pairs = promotion.broadcast(
        *columns, ops.cast(ops.iota([width // 2], 0), DType.float64)
    )
    frequencies = ops.exp(pairs * (-2 * math.log(base)) / width)
    return rotate_pairs(x, (places + shift) * frequencies, interleaved)


@with_checked_options
def masked_softmax(
    scores: Any, mask: Any = None, scale: float = 1.0, is_causal: bool = False
) -> Value:
    """The `softmax` of `scores * scale` along the last axis, under `attention`'s masks.

    A row that is wholly masked gives NaN.
    """
    scores = promotion.as_value(scores)
    promotion.check_dtype(scores, FLOATS, "the scores")
    logits = ops.widen(scores) * scale
    if mask is not None:
        promotion.check_dtype(mask := promotion.as_value(mask), FLOATS | BOOLS, "the mask")
        if mask.dtype is DType.bool:
            logits = ops.where(mask, logits, -math.inf)
        else:
            logits = logits + ops.convert(mask, logits.dtype)
    if is_causal:
        if logits.rank < 2:
            raise ShapeError(f"causal scores must be [..., queries, keys], not {scores.type}")
        query, key = ops.iota(logits.shape, -2), ops.iota(logits.shape, -1)
        logits = ops.where(query + (logits.shape[-1] - logits.shape[-2]) >= key, logits, -math.inf)
    return ops.convert(ops.softmax(logits), scores.dtype)


def _without_future(mask: Value | None, queries: Size, keys: Size) -> Value:
    seen = ops.iota([queries, keys], 0) >= ops.iota([queries, keys], 1)
    return seen if mask is None else ops.where(seen, mask, extremes(mask.dtype)[0])


def _in_groups(x: Value, groups: Size, heads: Size) -> Value:
    """The axis of heads as two, so that what a group shares can broadcast."""
    if x.rank < 3:
        return x
    count = x.shape[-3]
    return ops.reshape(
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
        return ops.attention(q, k, v, mask, is_causal, scale)
    if min(q.rank, k.rank, v.rank) < 3 or k.shape[-3] != v.shape[-3] or k.shape[-3] == 0:
        raise ShapeError(f"the key {k.type} and value {v.type} need the same heads, on axis -3")
    heads, groups = q.shape[-3], k.shape[-3]
    ops.require(-(heads % groups), f"{groups} key heads do not divide {heads} query heads")
    q, k, v = (_in_groups(x, groups, heads) for x in (q, k, v))
    mask = None if mask is None else _in_groups(mask, groups, heads)
    grouped = ops.attention(q, k, v, mask, is_causal, scale)
    return ops.reshape(grouped, [*grouped.shape[:-4], heads, *grouped.shape[-2:]])
