"""Layers that carry a state along a sequence: state-space models and linear attention.

Each takes the state before its first step and returns the one after its last, so a sequence can
be fed in pieces.
"""

import functools
from collections.abc import Callable, Sequence

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Shape
from opweave.dialect.ops.control.scan import scan
from opweave.dialect.ops.math.arithmetic import add, convert, widen
from opweave.dialect.ops.math.elementary import exp
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.sliding_windows import windows
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.joining import concat
from opweave.dialect.ops.shape.slicing import narrow
from opweave.dialect.ops.shape.views import broadcast_to, move_axis, reshape, squeeze, unsqueeze
from opweave.dims import Size
from opweave.dtypes import FLOATS
from opweave.errors import ShapeError

__all__ = ["causal_conv1d", "gated_linear_attention", "rwkv6", "rwkv7", "selective_scan"]

MOST_UNROLLED_TAPS = 8


def _check_sequence(x: Value, name: str, *axes: str) -> None:
    promotion.check_dtype(x, FLOATS, name)
    if x.rank < len(axes):
        raise ShapeError(f"{name} is {x.type}, but must be [..., {', '.join(axes)}]")


def _check_shapes(shape: Sequence[Size], meaning: str, **operands: Value) -> None:
    for name, x in operands.items():
        if x.shape != shape:
            raise ShapeError(f"{name} is {x.type}, but must be {Shape(shape)}", f"It is {meaning}.")


def _initial(state: Value | None, shape: Sequence[Size], meaning: str, like: Value) -> Value:
    if state is None:
        return full(shape, 0, like.dtype)
    _check_shapes(shape, meaning, state=state)
    return state


def _recur(
    step: Callable[..., tuple[Value, Value]], state: Value, *sequences: Value
) -> tuple[Value, Value]:
    """Loops `state, y = step(state, *rows)`, for a state of `[..., heads, rows, columns]`."""
    time, dtype = state.rank - 3, state.dtype

    def body(state: Value, rows: list[Value]) -> tuple[Value, Value]:
        state, y = step(state, *map(widen, rows))
        return state, convert(y, dtype)

    last, ys = scan(body, widen(state), [move_axis(x, time, 0) for x in sequences])
    return move_axis(ys, 0, time), convert(last, dtype)


def _row(x: Value) -> Value:
    return unsqueeze(x, -2)


def _column(x: Value) -> Value:
    return unsqueeze(x, -1)


def _summed(x: Value, axis: int) -> Value:
    # Unlike a contraction, a sum shares the kernel that updates the state.
    return squeeze(reductions.sum(x, axis), axis)


@composite(prepare=promotion.promote)
def causal_conv1d(x: Value, weight: Value, state: Value | None = None) -> tuple[Value, Value]:
    """Each channel of `x`, `[..., length, channels]`, filtered over its latest steps, as in Mamba.

    `weight` is `[channels, taps]`, and its last tap meets the current step. `state` holds the
    `taps - 1` steps before `x`, and defaults to zeros. Returns the result and the next state.
    """
    _check_sequence(x, "x", "length", "channels")
    promotion.check_rank(weight, 2, "weight")
    (*batch, length, channels), taps = x.shape, weight.shape[1]
    _check_shapes([channels, taps], "[channels, taps]", weight=weight)
    require(taps - 1, "weight needs at least one tap")
    before = _initial(state, [*batch, taps - 1, channels], "[..., taps - 1, channels]", x)
    steps = concat([before, x], -2)
    recent = windows(widen(steps), [-2], [taps], [1], [1])
    if isinstance(taps, int) and taps <= MOST_UNROLLED_TAPS:
        y = functools.reduce(add, (recent[..., i] * weight[:, i] for i in range(taps)))
    else:
        y = _summed(recent * weight, -1)
    return convert(y, x.dtype), narrow(steps, -2, length, taps - 1)


@composite(prepare=promotion.promote)
def selective_scan(
    x: Value, delta: Value, a: Value, b: Value, c: Value, state: Value | None = None
) -> tuple[Value, Value]:
    """The state-space scan of Mamba and Mamba-2. Returns the outputs and the last state.

    In each head, a step is `state = exp(delta * a) * state + outer(delta * x, b)`, and then
    `y = state @ c`. `x` is `[..., length, heads, width]` and `delta` is `[..., length, heads]`.
    `a` is `[heads, modes]` or `[heads, 1]`. `b` and `c` are `[..., length, groups, modes]`, where
    consecutive heads share a group. `state` is `[..., heads, width, modes]`, by default zeros.
    """
    _check_sequence(x, "x", "length", "heads", "width")
    _check_sequence(b, "b", "length", "groups", "modes")
    (*batch, length, heads, width), (groups, modes) = x.shape, b.shape[-2:]
    _check_shapes([*batch, length, heads], "[..., length, heads]", delta=delta)
    _check_shapes([*batch, length, groups, modes], "[..., length, groups, modes]", b=b, c=c)
    if a.shape != [heads, 1]:
        _check_shapes([heads, modes], "[heads, modes] or [heads, 1]", a=a)
    require(groups - 1, "b and c need at least one group")
    require(-(heads % groups), f"{groups} groups do not divide {heads} heads")

    def per_head(x: Value) -> Value:
        copies = broadcast_to(_row(x), [*batch, groups, heads // groups, modes])
        return reshape(copies, [*batch, heads, 1, modes])

    def step(state: Value, x: Value, delta: Value, b: Value, c: Value) -> tuple[Value, Value]:
        decay = _row(exp(_column(delta) * widen(a)))
        state = decay * state + _column(_column(delta) * x) * per_head(b)
        return state, _summed(state * per_head(c), -1)

    first = _initial(state, [*batch, heads, width, modes], "[..., heads, width, modes]", x)
    return _recur(step, first, x, delta, b, c)


def _memory(state: Value | None, v: Value, by_key: bool, k: Value, **like_k: Value) -> Value:
    """Checks the operands of a linear attention, and gives its first state."""
    _check_sequence(k, "k", "length", "heads", "width")
    _check_sequence(v, "v", "length", "heads", "value width")
    _check_shapes(k.shape, "[..., length, heads, width], as k is", **like_k)
    _check_shapes([*k.shape[:-1], v.shape[-1]], "[..., length, heads, value width]", v=v)
    order, (*batch, _, heads, width) = 1 if by_key else -1, k.shape
    meaning = f"[..., heads, {', '.join(['width', 'value width'][::order])}]"
    return _initial(state, [*batch, heads, *[width, v.shape[-1]][::order]], meaning, k)


@composite(prepare=promotion.promote)
def gated_linear_attention(
    q: Value, k: Value, v: Value, gate: Value, state: Value | None = None, scale: float = 1.0
) -> tuple[Value, Value]:
    """Linear attention whose memory decays by `gate`. Returns the outputs and the last state.

    In each head, a step is `state = gate[:, None] * state + outer(k, v)`, and then
    `y = scale * q @ state`. `q`, `k` and `gate` are `[..., length, heads, width]`, and `v` may have
    another width. `state` is `[..., heads, width, value width]`, by default zeros.
    """

    def step(state: Value, q: Value, k: Value, v: Value, gate: Value) -> tuple[Value, Value]:
        state = _column(gate) * state + _column(k) * _row(v)
        return state, _summed(_column(q) * state, -2) * scale

    return _recur(step, _memory(state, v, True, k, q=q, gate=gate), q, k, v, gate)


@composite(prepare=promotion.promote)
def rwkv6(
    r: Value, k: Value, v: Value, decay: Value, bonus: Value, state: Value | None = None
) -> tuple[Value, Value]:
    """The time mixing of RWKV-6. Returns the outputs and the last state.

    In each head, a step is `y = r @ (state + outer(bonus * k, v))`, and then
    `state = decay[:, None] * state + outer(k, v)`. `r`, `k` and `decay` are
    `[..., length, heads, width]`, `v` may have another width, and `bonus` is `[heads, width]`.
    `state` is `[..., heads, width, value width]`, by default zeros.
    """
    first = _memory(state, v, True, k, r=r, decay=decay)
    _check_shapes(k.shape[-2:], "[heads, width]", bonus=bonus)

    def step(state: Value, r: Value, k: Value, v: Value, decay: Value) -> tuple[Value, Value]:
        pair = _column(k) * _row(v)
        y = _summed(_column(r) * (state + _column(widen(bonus)) * pair), -2)
        return _column(decay) * state + pair, y

    return _recur(step, first, r, k, v, decay)


@composite(prepare=promotion.promote)
def rwkv7(
    r: Value, k: Value, v: Value, decay: Value, a: Value, b: Value, state: Value | None = None
) -> tuple[Value, Value]:
    """The time mixing of RWKV-7. Returns the outputs and the last state.

    In each head, a step is `state = state * decay + outer(state @ a, b) + outer(v, k)`, and then
    `y = state @ r`. `r`, `k`, `decay`, `a` and `b` are `[..., length, heads, width]`, and `v` may
    have another width. `state` is `[..., heads, value width, width]`, by default zeros.
    """

    def step(state: Value, v: Value, *per_key: Value) -> tuple[Value, Value]:
        r, k, decay, a, b = map(_row, per_key)
        state = state * decay + reductions.sum(state * a) * b + _column(v) * k
        return state, _summed(state * r, -1)

    first = _memory(state, v, False, k, r=r, decay=decay, a=a, b=b)
    return _recur(step, first, v, r, k, decay, a, b)
