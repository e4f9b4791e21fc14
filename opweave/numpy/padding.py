"""`pad`, with NumPy's modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.dsl import ops
from opweave.errors import ArgumentError, ShapeError
from opweave.numpy import reductions, statistics
from opweave.numpy.arguments import along, as_shape, is_inexact, operand
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import linspace, positions
from opweave.numpy.data_types import cast
from opweave.numpy.eager import run
from opweave.numpy.elementwise import minimum, rint
from opweave.numpy.indexing import take
from opweave.numpy.joining import concat
from opweave.numpy.views import broadcast_to, flip

__all__ = ["pad"]

_STATISTICS: dict[str, Callable[..., ndarray]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": statistics.median,
}
_COPYING = {"edge": ops.replication_pad, "reflect": ops.reflection_pad, "wrap": ops.circular_pad}
_OPTIONS = {"constant": "constant_values", "linear_ramp": "end_values", "empty": None}
_OPTIONS |= dict.fromkeys(_STATISTICS, "stat_length") | dict.fromkeys([*_COPYING, "symmetric"])


def _pairs(given: Any, rank: int, name: str) -> list[list[Any]]:
    """For each axis, what applies before it and after it."""

    def spread(x: Any, count: int) -> list[Any]:
        items = list(x) if isinstance(x, list | tuple) or getattr(x, "shape", None) else [x]
        if len(items) not in (1, count):
            raise ShapeError(f"{name} does not broadcast to the shape ({rank}, 2)")
        return items * (count // len(items))

    is_nested = isinstance(given, list | tuple) and isinstance(given[0], list | tuple | np.ndarray)
    rows = spread(given, rank) if is_nested or getattr(given, "ndim", 0) == 2 else [given] * rank
    return [spread(row, 2) for row in rows]


def _copied(x: ndarray, axis: int, before: int, after: int, mode: str) -> ndarray:
    size = x.shape[axis]
    if mode in _COPYING and (type(size) is not int or max(before, after) < size):
        op = _COPYING[mode]
        return run(
            lambda x, *ends: op(x, [*[0] * 2 * axis, *ends, *[0] * 2 * (x.rank - 1 - axis)]),
            x,
            sizes=(before, after),
        )
    at = positions(before + size + after) - before
    if mode in ("edge", "wrap"):
        return take(x, at, axis, "clip" if mode == "edge" else "wrap")
    period = max(2 * size - 2, 1) if mode == "reflect" else 2 * size
    return take(x, minimum(at % period, period - (mode == "symmetric") - at % period), axis)


def _border(x: ndarray, axis: int, width: int, mode: str, option: Any, is_end: bool) -> ndarray:
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode == "linear_ramp":
        edge = x[along(axis, -1 if is_end else 0)]
        ramp = linspace(option, edge, width, endpoint=False, dtype=x.dtype, axis=axis)
        return flip(ramp, axis) if is_end else ramp
    if mode in _STATISTICS:
        near = slice(None) if option is None else slice(-option, None) if is_end else slice(option)
        option = _STATISTICS[mode](x[along(axis, near)], axis, keepdims=True)
        option = option if is_inexact(x.dtype) else rint(option)
    return broadcast_to(cast(option, x.dtype), shape)


def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> ndarray:
    """The modes are constant, edge, reflect, symmetric, wrap, linear_ramp, maximum, minimum, mean,
    median and empty.
    """
    if mode not in _OPTIONS:
        raise ArgumentError(f"mode {mode!r} is not supported")
    option = kwargs.pop(_OPTIONS[mode] or "", None if mode in _STATISTICS else 0)
    if kwargs and kwargs != {"reflect_type": "even"}:
        raise ArgumentError(f"unsupported keyword arguments for mode {mode!r}: {kwargs}")
    x = operand(array).copy()
    widths = [as_shape(pair) for pair in _pairs(pad_width, x.ndim, "pad_width")]
    if mode == "constant" and type(option) in (int, float) and option == 0:
        return run(lambda x, *ends: ops.pad(x, ends), x, sizes=[n for pair in widths for n in pair])
    for axis, (ends, options) in enumerate(
        zip(widths, _pairs(option, x.ndim, "the option"), strict=True)
    ):
        if ends == (0, 0):
            continue
        if x.shape[axis] == 0 and mode not in ("constant", "empty"):
            raise ShapeError(
                f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'"
            )
        if mode in (*_COPYING, "symmetric"):
            x = _copied(x, axis, ends[0], ends[1], mode)
        else:
            first, last = (_border(x, axis, ends[i], mode, options[i], bool(i)) for i in (0, 1))
            x = concat([first, x, last], axis)
    return x
