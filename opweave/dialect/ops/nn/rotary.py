"""Rotary positions: `rope`, and the angles for longer contexts and for several axes."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, with_checked_options
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import normalize_axis
from opweave.dialect.ops.indexing.gathers import gather
from opweave.dialect.ops.indexing.patterns import repeat_interleave
from opweave.dialect.ops.math import elementary
from opweave.dialect.ops.math.arithmetic import cast, convert, widen
from opweave.dialect.ops.math.elementary import exp
from opweave.dialect.ops.math.formulas import clamp
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.creation import constant
from opweave.dialect.ops.shape.joining import concat, split
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.slicing import narrow, pad
from opweave.dialect.ops.shape.views import unsqueeze
from opweave.dtypes import FLOATS, NUMBERS, DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["rope", "rope_frequencies", "rotate_pairs", "sectioned_angles"]

Layout = Literal["consecutive", "interleaved", "restarting"]


def _partners(x: Value, interleaved: bool) -> Value:
    """Each pair `(a, b)` of the last axis as `(-b, a)`."""
    width = x.shape[-1]
    if not interleaved:
        first, second = split(x, [width // 2, width - width // 2], -1)
        return concat([-second, first], -1)
    # Two shifted views, which unlike a swap within pairs are read a vector at a time.
    before, after = (
        narrow(pad(x, [0, 0] * (x.rank - 1) + [1 - start, start]), -1, start, width)
        for start in (0, 1)
    )
    return where(iota(x.shape, -1) & 1 == 0, -after, before)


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
    require(input.shape[-1] - width, message)
    angles = widen(angles)
    both = repeat_interleave(angles, 2, -1) if interleaved else concat([angles] * 2, -1)
    x = widen(narrow(input, -1, 0, width))
    cos, sin = (convert(wave(both), x.dtype) for wave in (elementary.cos, elementary.sin))
    turned = convert(x * cos + _partners(x, interleaved) * sin, input.dtype)
    if width == input.shape[-1]:
        return turned
    return concat([turned, narrow(input, -1, width, input.shape[-1] - width)], -1)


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
        require(slack, message)
    if positions is None:
        if (axis := normalize_axis(axis, x.rank)) == x.rank - 1:
            raise ShapeError("the last axis holds the pairs, so it cannot hold the positions")
        positions = iota([x.shape[axis], *[1] * (x.rank - 2 - axis)], 0)
    for part in (positions := promotion.as_value(positions), promotion.as_value(offset)):
        promotion.check_dtype(part, NUMBERS, "a position")
    # In f32, the angle at position 100,000 would be off in its third decimal.
    columns = (unsqueeze(cast(part, DType.float64), -1) for part in (positions, offset))
    # Broadcast first, so that one kernel makes the whole table.
    places, shift, pairs = promotion.broadcast(*columns, cast(iota([width // 2], 0), DType.float64))
    frequencies = exp(pairs * (-2 * math.log(base)) / width)
    return rotate_pairs(x, (places + shift) * frequencies, interleaved)


@composite()
def rope_frequencies(
    rotary_dim: int,
    base: float = 10000.0,
    factor: float = 1.0,
    original_context: int | None = None,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    extrapolation: float = 1.0,
) -> Value:
    """The f64 angle by which each pair turns per position: `base ** (-2 i / rotary_dim) / factor`.

    With an `original_context` this is YaRN. Pairs that turn more than `beta_fast` times in that
    context are not divided by `factor`, and a ramp leads to those that turn fewer than `beta_slow`
    times. `extrapolation` scales the ramp. YaRN also multiplies the turned elements by
    `1 + 0.1 * log(factor)`, which is left to the caller.
    """
    if rotary_dim < 0 or rotary_dim % 2:
        raise ArgumentError(f"rotary_dim must be even and at least 0, not {rotary_dim}")
    context = 1 if original_context is None else original_context
    positive = dict(
        factor=factor, original_context=context, beta_fast=beta_fast, beta_slow=beta_slow
    )
    for name, number in positive.items():
        if not 0 < number < math.inf:
            raise ArgumentError(f"{name} must be positive and finite, not {number}")
    if not 1 < base < math.inf:
        raise ArgumentError(f"base must be finite and above 1, not {base}")
    pairs, decay = cast(iota([rotary_dim // 2], 0), DType.float64), 2 * math.log(base)
    plain: Value = exp(pairs * (-decay / max(rotary_dim, 1)))
    if original_context is None:
        return plain / factor
    fast, slow = (
        rotary_dim * math.log(context / (turns * math.tau)) / decay
        for turns in (beta_fast, beta_slow)
    )
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), rotary_dim - 1)
    kept = (1 - clamp((pairs - low) / max(high - low, 0.001), 0, 1)) * extrapolation
    return plain * ((1 - kept) / factor + kept)


def _sources(pair: int, sections: Sequence[int], layout: Layout) -> tuple[int, int]:
    """Which position and which frequency a pair takes."""
    slot = pair % sum(sections)
    if layout == "interleaved":
        turn, section = divmod(slot, 3)
        return section if turn < sections[section] else 3 % len(sections), pair
    section = 0
    while slot >= sections[section]:
        slot, section = slot - sections[section], section + 1
    return section, slot if layout == "restarting" else pair


@composite()
def sectioned_angles(
    positions: Value, frequencies: Value, sections: Sequence[int], layout: Layout = "consecutive"
) -> Value:
    """f64 angles for `rotate_pairs`, where each token has several positions, as in Qwen2-VL.

    The last axis of `positions` has one for each of `sections`, such as time, row and column.
    Position `s` drives `sections[s]` of the pairs, and the pattern repeats up to the last of
    `frequencies`. In the layout "restarting", each section starts again from the first frequency.
    In "interleaved", the first three positions take turns until each has had its share, and the
    other pairs take the fourth position, or the first if there are only three.
    """
    promotion.check_dtype(positions, NUMBERS, "the positions")
    promotion.check_dtype(frequencies, FLOATS, "the frequencies")
    if frequencies.rank != 1 or not frequencies.type.is_static:
        raise ShapeError(f"the frequencies must be a vector of fixed size, not {frequencies.type}")
    if not any(sections) or min(sections) < 0:
        raise ArgumentError(f"the sections {sections} must be at least 0, and not all 0")
    if layout == "interleaved" and len(sections) not in (3, 4):
        raise ArgumentError(f"the interleaved layout needs 3 or 4 sections, not {len(sections)}")
    if positions.shape[-1:] != (len(sections),):
        raise ShapeError(f"the last axis of {positions.type} must match the sections {sections}")
    sources = [_sources(pair, sections, layout) for pair in range(len(frequencies))]
    place, rate = (
        gather(convert(x, DType.float64), constant(picks, DType.int64), -1)
        for x, picks in [
            (positions, [s for s, _ in sources]),
            (frequencies, [f for _, f in sources]),
        ]
    )
    return place * rate
