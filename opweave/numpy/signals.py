"""Functions of samples along an axis: differences, integrals, interpolation and convolution."""

import math
from typing import Any, Literal

from opweave.dsl import Value, ops
from opweave.errors import ArgumentError, ShapeError
from opweave.numpy.arguments import (
    BOOL,
    FLOAT,
    INT,
    Axes,
    along,
    as_axes,
    as_axis,
    as_inexact,
    common_dtype,
    operand,
)
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import ones, positions, zeros
from opweave.numpy.data_types import cast
from opweave.numpy.eager import run
from opweave.numpy.elementwise import abs, clip, conj, cos, minimum, where
from opweave.numpy.joining import concat
from opweave.numpy.reductions import cumsum, sum
from opweave.numpy.sorting import argsort, searchsorted
from opweave.numpy.views import atleast_1d, broadcast_to, moveaxis

__all__ = [
    "blackman", "convolve", "correlate", "diff", "gradient", "hamming", "hanning", "interp",
    "polyval", "trapezoid", "unwrap", "vander",
]  # fmt: skip

Mode = Literal["full", "same", "valid"]


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> ndarray:
    if n < 0:
        raise ArgumentError(f"order must be non-negative but got {n}")
    axis = as_axis(axis, (x := operand(x)).ndim)
    if n and (prepend is not None or append is not None):
        parts = [operand(part) for part in (prepend, x, append) if part is not None]
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return operand(x)


def _slopes(y: ndarray, spacing: Any, edge_order: int) -> ndarray:
    """Along the last axis, from the parabola through each three samples."""
    if y.shape[-1] <= edge_order:
        raise ShapeError(f"at least {edge_order + 1} elements are required to calculate a gradient")
    given = cast(spacing, as_inexact(operand(spacing).dtype))
    steps = diff(given) if given.ndim else broadcast_to(given, y.shape[-1] - 1)
    chords = diff(y) / steps
    bends = diff(chords) / (steps[1:] + steps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return cast(concat([first, chords[..., :-1] + bends * steps[:-1], last], -1), y.dtype)


def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    y = cast(f, as_inexact(operand(f).dtype))
    axes = as_axes(axis, y.ndim)
    if len(varargs) not in (0, 1, len(axes)) or edge_order not in (1, 2):
        raise ArgumentError(
            "gradient takes a spacing for all axes or for each, and an edge_order of 1 or 2"
        )
    pairs = zip(axes, varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes), strict=True)
    found = tuple(
        moveaxis(_slopes(moveaxis(y, i, -1), spacing, edge_order), -1, i) for i, spacing in pairs
    )
    return found[0] if len(found) == 1 else found


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> ndarray:
    y = moveaxis(y, axis, -1)
    if x is not None:
        dx = diff(x if operand(x).ndim == 1 else moveaxis(x, axis, -1))
    return sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> ndarray:
    steps = diff(x := moveaxis(p, axis, -1))
    least = (steps + period / 2) % period - period / 2
    least = where((least == -period / 2) & (steps > 0), period / 2, least)
    shifts = cumsum(
        where(abs(steps) < (period / 2 if discont is None else discont), 0, least - steps), -1
    )
    return moveaxis(concat([x[..., :1], x[..., 1:] + shifts], -1), -1, axis)


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> ndarray:
    at, knots, values = operand(x), operand(xp), operand(fp)
    if knots.ndim != 1 or knots.shape != values.shape or knots.size == 0:
        raise ShapeError("xp and fp must be vectors of one length, and not empty")
    at, knots, values = (
        cast(at, FLOAT),
        cast(knots, FLOAT),
        cast(values, common_dtype([values, operand(0.0)])),
    )
    if period is not None:
        period = abs(period)
        order = argsort(knots % period)
        at, knots, values = at % period, (knots % period)[order], values[order]
        knots = concat([knots[-1:] - period, knots, knots[:1] + period])
        values, left, right = concat([values[-1:], values, values[:1]]), None, None
    low = clip(searchsorted(knots, at, "right") - 1, 0, knots.size - 1)
    high = minimum(low + 1, knots.size - 1)
    width = knots[high] - knots[low]
    inside = clip(at, knots[0], knots[-1]) - knots[low]
    found = values[low] + (values[high] - values[low]) / where(width == 0, 1, width) * inside
    found = found if left is None else where(at < knots[0], left, found)
    return found if right is None else where(at > knots[-1], right, found)


def _sliding_sums(signal: Value, weights: Value, before: Any, count: Any) -> Value:
    (length,) = weights.shape
    padded = ops.pad(signal, [before, length])
    windows = ops.gather(padded, ops.unsqueeze(ops.arange(length), 1) + ops.arange(count), 0)
    return ops.squeeze(ops.sum(windows * ops.unsqueeze(weights, 1), 0), 0)


def convolve(a: Any, v: Any, mode: Mode = "full") -> ndarray:
    x, y = atleast_1d(a, v)
    if x.ndim != 1 or y.ndim != 1 or 0 in (x.size, y.size):
        raise ShapeError(
            f"needs two vectors that are not empty, not shapes {x.shape} and {y.shape}"
        )
    x, y = (y, x) if type(x.size) is type(y.size) is int and y.size > x.size else (x, y)
    ends = {
        "full": (y.size - 1, x.size + y.size - 1),
        "same": (y.size // 2, x.size),
        "valid": (0, x.size - y.size + 1),
    }
    if mode not in ends:
        raise ArgumentError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
    dtype = common_dtype((x, y))
    wide = INT if dtype == BOOL else dtype
    return cast(run(_sliding_sums, cast(x, wide), cast(y[::-1], wide), sizes=ends[mode]), dtype)


def correlate(a: Any, v: Any, mode: Mode = "valid") -> ndarray:
    x, y = atleast_1d(a, v)
    if y.size > x.size:
        return convolve(conj(y), x[::-1], mode)[::-1]
    return convolve(x, conj(y)[::-1], mode)


def polyval(p: Any, x: Any) -> ndarray:
    """The highest power's coefficient comes first."""
    x = operand(x)
    total = zeros(x.shape, x.dtype)
    for coefficient in operand(p):
        total = total * x + coefficient
    return total


def vander(x: Any, N: int | None = None, increasing: bool = False) -> ndarray:  # noqa: N803
    if (x := operand(x)).ndim != 1:
        raise ShapeError("x must be a one-dimensional array or sequence")
    powers = positions(x.size if N is None else N)
    return operand(x)[:, None] ** (powers if increasing else powers[::-1])


def _window(length: int, *weights: float) -> ndarray:
    if length <= 1:
        return ones(max(length, 0))
    angle = (2 * positions(length) + 1 - length) * math.pi / (length - 1)
    return cos(angle[:, None] * positions(len(weights))) @ operand(weights)


def hanning(M: int) -> ndarray:  # noqa: N803
    return _window(M, 0.5, 0.5)


def hamming(M: int) -> ndarray:  # noqa: N803
    return _window(M, 0.54, 0.46)


def blackman(M: int) -> ndarray:  # noqa: N803
    return _window(M, 0.42, 0.5, 0.08)
