"""Scaled dot-product attention, and its derivative, in memory linear in the sequence length."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.ops.control.regions import tiled
from opweave.dialect.ops.linalg.contractions import contract, letters_of
from opweave.dialect.ops.math.arithmetic import convert, stop_gradient, widen
from opweave.dialect.ops.math.elementary import exp_weight, tanh
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.reductions import reduce_max
from opweave.dialect.ops.shape.creation import constant
from opweave.dialect.ops.shape.literals import iota
from opweave.dims import Size
from opweave.dtypes import BOOLS, FLOATS, DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["attention", "attention_op"]

FEWEST_TILED_ROWS = 8  # With fewer, a tile's lanes would be mostly empty.


def _operand(x: Value) -> Value:
    """A GPU's tiles multiply halves as they are stored. A CPU's read them widened."""
    return x if x.device.is_gpu() else widen(x)


@dataclass
class _Scores:
    """The matrix of scores, with queries as its rows or, if `by_key`, as its columns."""

    q: Value
    k: Value
    width: Size  # Of the values.
    mask: Value | None
    scale: float
    diagonal: Size | None
    softcap: float | None
    by_key: bool = False

    def __post_init__(self) -> None:
        self.batch = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: self.q.rank - 2]
        self.rows, self.columns = "kq" if self.by_key else "qk"

    def product(self, a: Value, b: Value, subscripts: str) -> Value:
        parts = [self.batch + part for part in letters_of(subscripts)]
        a, b = widen(a), widen(b)
        return contract(a, b, f"{parts[0]},{parts[1]}->{parts[2]}")

    def pairs(self, per_query: Value, per_key: Value, letter: str) -> Value:
        return self.product(per_query, per_key, f"q{letter},k{letter}->{self.rows}{self.columns}")

    def mix(self, weights: Value, values: Value, letter: str) -> Value:
        rows, columns = self.rows, self.columns
        return self.product(weights, values, f"{rows}{columns},{columns}{letter}->{rows}{letter}")

    def hide(self, x: Value, fill: float) -> Value:
        """`x` with `fill` wherever a query does not see a key."""
        if self.mask is not None and self.mask.dtype is DType.bool:
            x = where(self.mask.T if self.by_key else self.mask, x, fill)
        if self.diagonal is not None:
            query, key = iota(x.shape, -2), iota(x.shape, -1)
            query, key = (key, query) if self.by_key else (query, key)
            x = where(query + self.diagonal >= key, x, fill)
        return x

    @functools.cached_property
    def squashed(self) -> Value:
        """The scores as shares of their cap."""
        assert self.softcap
        return tanh(self.pairs(self.q, self.k, "d") * (self.scale / self.softcap))

    def before_cap(self, slopes: Value) -> Value:
        """The cotangent of the scores, from that of the capped ones."""
        return slopes * ((1 - self.squashed) * (1 + self.squashed)) if self.softcap else slopes

    def logits(self) -> Value:
        if self.softcap:
            scores = self.squashed * self.softcap
        else:
            scores = self.pairs(self.q, self.k, "d") * self.scale
        if self.mask is not None and self.mask.dtype is not DType.bool:
            scores = scores + convert(self.mask.T if self.by_key else self.mask, scores.dtype)
        return self.hide(scores, -math.inf)

    def softmax(self, zero_empty: bool) -> tuple[Value, Value, Value]:
        """Unnormalised weights, the shift in their exponent, and their normalising factor."""
        logits = self.logits()
        top = stop_gradient(reduce_max(logits))
        top = where(top == -math.inf, 0, top)
        weights = exp_weight(logits - top)
        total = reductions.sum(weights)
        empty: Value | float = 0.0
        if not zero_empty:  # Without keys there is no weight to be NaN, and the result is 0.
            no_keys = promotion.as_value(self.k.shape[-2]) == 0
            empty = where(no_keys, 0, constant(math.nan, total.dtype))
        return weights, top, where(total == 0, empty, 1 / where(total == 0, 1, total))

    def tile(self, body: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        rows = (self.k if self.by_key else self.q).shape[-2]
        if isinstance(rows, int) and rows < FEWEST_TILED_ROWS:
            return body()
        sizes = {*self.q.shape[-2:], *self.k.shape[-2:], self.width}
        if 0 in sizes or (1 in sizes and self.q.device.is_gpu()):
            return body()  # Such an axis has no loop, and a GPU's tiles need all of them.
        band: dict[str, Any] = {}
        if self.diagonal is not None:
            band = {"low": -self.diagonal} if self.by_key else {"high": self.diagonal}
            band["band"] = self.columns
        return tiled(graph.build([], body), self.batch + self.rows, **band)


@composite(name="attention")
def attention_op(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    scale: float = 1.0,
    diagonal: DimParameter | None = None,
    zero_empty: bool = True,
    softcap: float | None = None,
) -> Value:
    """`softmax(q @ k.T * scale + mask) @ v`, on operands with equal first axes.

    With a `diagonal`, query `i` sees the keys up to `i + diagonal`. A query that sees none gives
    zeros if `zero_empty` or if there are no keys, and otherwise NaN.
    """
    promotion.check_dtype(q, FLOATS)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ArgumentError(f"softcap must be positive and finite, or None, not {softcap}")
    if mask is not None:
        promotion.check_dtype(mask, FLOATS | BOOLS, "the mask")
    scores = _Scores(_operand(q), _operand(k), v.shape[-1], mask, scale, diagonal, softcap)
    values = _operand(v)

    def body() -> list[Value]:
        weights, _, factor = scores.softmax(zero_empty)
        return [scores.mix(weights, values, "e") * factor]

    return convert(scores.tile(body)[0], q.dtype)


attention_op.batch(lambda op, *operands: op.again(*operands))


@composite()
def attention_backward(
    g: Value,
    out: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    scale: float = 1.0,
    diagonal: DimParameter | None = None,
    zero_empty: bool = True,
    softcap: float | None = None,
) -> list[Value]:
    """The cotangents of attention's operands. Tiles of queries, then of keys, redo their scores."""
    dtype = q.dtype
    g, q, k, v = map(_operand, (g, q, k, v))
    by_query = _Scores(q, k, v.shape[-1], mask, scale, diagonal, softcap)
    by_key = _Scores(q, k, v.shape[-1], mask, scale, diagonal, softcap, by_key=True)
    along = reductions.sum(widen(g) * widen(out))

    def slopes(scores: _Scores, weights: Value, along: Value) -> Value:
        return scores.hide(scores.before_cap(weights) * (scores.pairs(g, v, "e") - along), 0)

    def queries() -> list[Value]:
        weights, top, factor = by_query.softmax(zero_empty)
        return [
            by_query.mix(slopes(by_query, weights, along), k, "d") * (factor * scale),
            top,
            factor,
        ]

    dq, top, factor = by_query.tile(queries)

    def keys() -> list[Value]:
        weights = exp_weight(by_key.logits() - top.T) * factor.T
        return [
            by_key.mix(slopes(by_key, weights, along.T), q, "d") * scale,
            by_key.mix(weights, g, "e"),
        ]

    results = [convert(x, dtype) for x in (dq, *by_key.tile(keys))]
    if mask is not None and mask.dtype.is_float():  # A whole matrix, but only if it is asked for.
        whole = replace(by_query)  # What the tiles computed is not visible here.
        weights = exp_weight(whole.logits() - top) * factor
        masked = whole.hide(weights * (whole.pairs(g, v, "e") - along), 0)
        results.append(convert(masked, mask.dtype))
    return results


attention_backward.batch(lambda op, *operands: op.again_for_all(*operands))


@attention_op.vjp
def _(op: Op, g: Value) -> list[Value | None]:
    found: list[Value | None] = [*attention_backward(g, op.result, *op.operands, **op.attrs)]
    return found + [None] * (len(op.operands) - len(found))


@wrapper
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Value:
    """Scaled dot-product attention over `[..., length, width]` operands. First axes broadcast.

    A boolean `attn_mask` is true where a query may see a key, and a float one is added to the
    scores. With `is_causal`, the last query sees every key and each earlier one a key fewer, which
    is what a KV cache needs. A query that sees no key gives zeros. `scale` defaults to
    `width ** -0.5`. With a `softcap`, each scaled score `s` becomes `softcap * tanh(s / softcap)`
    before the mask applies.
    """
    q, k, v = promotion.promote(query, key, value)
    if min(q.rank, k.rank, v.rank) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            f"the query {q.type}, key {k.type} and value {v.type} do not fit",
            "They must be [..., queries, width], [..., keys, width] and [..., keys, value width].",
        )
    masks = [] if attn_mask is None else [promotion.as_value(attn_mask)]
    batch = promotion.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, *masks)))
    queries, keys, width = q.shape[-2], k.shape[-2], q.shape[-1]
    if scale is None and not isinstance(width, int):
        q, scale = q * width**-0.5, 1.0
    return attention_op(
        *(promotion.conform(x, [*batch, *x.shape[-2:]]) for x in (q, k, v)),
        *(promotion.conform(mask, [*batch, queries, keys]) for mask in masks),
        scale=max(int(width), 1) ** -0.5 if scale is None else scale,
        diagonal=keys - queries if is_causal else None,
        softcap=softcap,
    )
