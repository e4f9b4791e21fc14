"""Ways to tell a model where, or when, an element is."""

import math

import numpy as np

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.ops.indexing.gathers import gather
from opweave.dialect.ops.math.arithmetic import cast, convert, widen
from opweave.dialect.ops.math.elementary import cos, exp, sin
from opweave.dialect.ops.shape.checks import require_equal
from opweave.dialect.ops.shape.creation import constant
from opweave.dialect.ops.shape.joining import concat
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dialect.ops.shape.slicing import pad
from opweave.dialect.ops.shape.views import reshape, unsqueeze
from opweave.dtypes import FLOATS, NUMBERS, DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["add_relative_positions", "alibi_slopes", "relative_positions", "timestep_embedding"]


@composite()
def timestep_embedding(timesteps: Value, width: int, max_period: float = 10000.0) -> Value:
    """Cosines and then sines of each timestep along a new last axis, as diffusion models use.

    Frequency `i` is `max_period ** (-i / (width // 2))`, and an odd `width` ends in a zero.
    Integer timesteps give f32.
    """
    promotion.check_dtype(timesteps, NUMBERS, "the timesteps")
    if width < 0:
        raise ArgumentError(f"width cannot be negative, but is {width}")
    if not max_period > 0:
        raise ArgumentError(f"max_period must be positive, not {max_period}")
    dtype, half = timesteps.dtype if timesteps.dtype.is_float() else DType.float32, width // 2
    # In f32, the angle of timestep 1000 would be off in its fifth decimal.
    rates = cast(iota([half], 0), DType.float64) * (-math.log(max_period) / max(half, 1))
    angles = unsqueeze(convert(timesteps, DType.float64), -1) * exp(rates)
    waves = concat([convert(wave(angles), dtype) for wave in (cos, sin)], -1)
    return pad(waves, [0] * (2 * waves.rank - 1) + [width % 2])


@composite()
def relative_positions(table: Value, queries: DimParameter, keys: DimParameter) -> Value:
    """A row of `table` for each query and key: `out[q, k] = table[q - k + keys - 1]`.

    `table` has a row for each of the `queries + keys - 1` distances.
    """
    count = dims.maximum(queries + keys - 1, 0)
    message = f"{table.type} must have a row for each of {count} distances"
    if not table.rank:
        raise ShapeError(message)
    require_equal(table.shape[0], count, message)
    distances = iota([queries, keys], 0) - iota([queries, keys], 1)
    return gather(table, distances + size(keys - 1), 0)


@composite(prepare=promotion.promote)
def add_relative_positions(scores: Value, rows: Value, columns: Value) -> Value:
    """Attention scores over a grid of keys, plus a bias for each key's row and one for its column.

    `scores` is `[..., height * width]`, `rows` is `[..., height]` and `columns` is `[..., width]`,
    as in Segment Anything. The first axes of the biases broadcast to those of the scores.
    """
    promotion.check_dtype(scores, FLOATS, "the scores")
    message = f"the rows {rows.type} and columns {columns.type} do not fit the scores {scores.type}"
    if not (scores.rank and rows.rank and columns.rank):
        raise ShapeError(message)
    require_equal(rows.shape[-1] * columns.shape[-1], scores.shape[-1], message)
    grid = reshape(widen(scores), [*scores.shape[:-1], rows.shape[-1], columns.shape[-1]])
    biased = grid + unsqueeze(widen(rows), -1) + unsqueeze(widen(columns), -2)
    if biased.shape != grid.shape:
        raise ShapeError(message)
    return convert(reshape(biased, scores.shape), scores.dtype)


@wrapper
def alibi_slopes(heads: int, max_bias: float = 8.0) -> Value:
    """ALiBi's slope for each head, as f32. Multiply them by `key - query` to get a mask.

    With a power of two of heads, head `h` has `2 ** (-max_bias * (h + 1) / heads)`. Any further
    heads take the slopes halfway between those.
    """
    if not isinstance(heads, int | np.integer) or heads < 1:
        raise ArgumentError(f"heads must be a fixed number, at least 1, not {heads!r}")
    whole = 1 << int(heads).bit_length() - 1
    steps = [h + 1 if h < whole else h - whole + 0.5 for h in range(heads)]
    return constant([2 ** (-max_bias * step / whole) for step in steps], DType.float32)
