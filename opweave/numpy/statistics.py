"""Averages, quantiles, counts by bin or segment, and the reductions that skip NaN."""

import math
from collections.abc import Callable
from typing import Any, Literal

from opweave.dsl import ops
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.numpy import elementwise, reductions
from opweave.numpy.arguments import (
    FLOAT,
    INT,
    Axes,
    as_axes,
    as_inexact,
    common_dtype,
    is_inexact,
    is_weak,
    operand,
)
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import full, linspace, ones
from opweave.numpy.data_types import cast, iinfo
from opweave.numpy.eager import concretely, has_contents, new_dim, run
from opweave.numpy.elementwise import ceil, clip, floor, isnan, rint, where
from opweave.numpy.indexing import diagonal, take_along_axis
from opweave.numpy.joining import concat
from opweave.numpy.reductions import any, mean, sum
from opweave.numpy.sorting import searchsorted, sort
from opweave.numpy.subscripts import scattered
from opweave.numpy.views import atleast_2d, broadcast_to, moveaxis, ravel, reshaped

__all__ = [
    "average", "bincount", "corrcoef", "cov", "histogram", "median", "nanargmax", "nanargmin",
    "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile", "nanprod",
    "nanquantile", "nanstd", "nansum", "nanvar", "percentile", "quantile", "segment_max",
    "segment_min", "segment_prod", "segment_sum",
]  # fmt: skip

Method = Literal["linear", "lower", "higher", "nearest", "midpoint"]


def _require(holds: ndarray, message: str) -> None:
    """Raises at once, or in a graph when it runs."""
    if not has_contents(holds):
        ops.check(holds, message)
    elif not holds._data.all():
        raise ArgumentError(message)


def average(
    a: Any,
    axis: Axes = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x = operand(a)
    w = ones(x.shape, as_inexact(x.dtype)) if weights is None else operand(weights)
    if w.shape != x.shape:
        axes = as_axes(axis, x.ndim)
        if axis is None or w.shape != tuple(x.shape[i] for i in axes):
            raise ShapeError(
                "shape of weights must be consistent with shape of a along specified axis"
            )
        w = broadcast_to(
            moveaxis(reshaped(w, w.shape + (1,) * (x.ndim - w.ndim)), range(w.ndim), axes), x.shape
        )
    w = cast(w, as_inexact(common_dtype([x, w])))
    total = sum(w, axis, keepdims=keepdims)
    found = sum(x * w, axis, keepdims=keepdims) / total
    return (found, total) if returned else found


def _quantile(
    a: Any, q: Any, axis: Axes, method: Method, keepdims: bool, skips_nan: bool
) -> ndarray:
    x, fractions = operand(a), cast(q, FLOAT)
    _require((fractions >= 0) & (fractions <= 1), "quantiles must be in the range [0, 1]")
    axes = as_axes(axis, x.ndim)
    kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    length = math.prod(x.shape[i] for i in axes)
    if length == 0:
        return full([*fractions.shape, *kept], math.nan, as_inexact(x.dtype))
    rows = sort(reshaped(moveaxis(x, axes, range(-len(axes), 0)), [math.prod(kept), length]))
    count = sum(~isnan(rows), 1, keepdims=True) if skips_nan else length
    at = ravel(fractions)[None] * elementwise.maximum(count - 1, 0)
    rounding = {"lower": (floor, floor), "higher": (ceil, ceil), "nearest": (rint, rint)}
    if method not in (*rounding, "linear", "midpoint"):
        raise ArgumentError(
            f"{method!r} is not among the methods: linear, midpoint, {', '.join(rounding)}"
        )
    low, high = (
        take_along_axis(rows, cast(f(at), INT)) for f in rounding.get(method, (floor, ceil))
    )
    if method not in rounding:
        dtype = as_inexact(x.dtype) if is_weak(q) else as_inexact(common_dtype([x, operand(q)]))
        low, high = cast(low, dtype), cast(high, dtype)
        part = cast(at - floor(at) if method == "linear" else (ceil(at) - floor(at)) / 2, dtype)
        gap = where(low == high, 0, high) - where(low == high, 0, low)
        low = where(part < 0.5, low + gap * part, high - gap * (1 - part))
    found = low if skips_nan else where(isnan(rows[:, -1:]), rows[:, -1:], low)
    return reshaped(found.T, [*fractions.shape, *kept])


def quantile(
    a: Any, q: Any, axis: Axes = None, *, method: Method = "linear", keepdims: bool = False
) -> ndarray:
    return _quantile(a, q, axis, method, keepdims, skips_nan=False)


def nanquantile(
    a: Any, q: Any, axis: Axes = None, *, method: Method = "linear", keepdims: bool = False
) -> ndarray:
    return _quantile(a, q, axis, method, keepdims, skips_nan=True)


def percentile(a: Any, q: Any, axis: Axes = None, **options: Any) -> ndarray:
    return quantile(a, (q if is_weak(q) else operand(q)) / 100, axis, **options)


def nanpercentile(a: Any, q: Any, axis: Axes = None, **options: Any) -> ndarray:
    return nanquantile(a, (q if is_weak(q) else operand(q)) / 100, axis, **options)


def median(a: Any, axis: Axes = None, *, keepdims: bool = False) -> ndarray:
    return quantile(a, 0.5, axis, keepdims=keepdims)


def nanmedian(a: Any, axis: Axes = None, *, keepdims: bool = False) -> ndarray:
    return nanquantile(a, 0.5, axis, keepdims=keepdims)


def _skipping(reduce: Callable[..., ndarray]) -> Callable[..., ndarray]:
    def skipping(a: Any, axis: Axes = None, dtype: Any = None, **options: Any) -> ndarray:
        return reduce(a, axis, dtype, where=~isnan(a) & options.pop("where", True), **options)

    return skipping


nansum, nanprod, nanmean = map(_skipping, (sum, reductions.prod, mean))
nanvar, nanstd = map(_skipping, (reductions.var, reductions.std))


def _without_nan(a: Any, instead: float) -> ndarray:
    x = operand(a)
    return where(isnan(x), instead, x) if is_inexact(x.dtype) else x


def _extreme(
    reduce: Callable[..., ndarray], instead: float, a: Any, axis: Axes, keepdims: bool
) -> ndarray:
    found = reduce(_without_nan(a, instead), axis, keepdims=keepdims)
    has_numbers = any(~isnan(a), axis, keepdims=keepdims)
    return where(has_numbers, found, math.nan) if is_inexact(found.dtype) else found


def nanmax(a: Any, axis: Axes = None, *, keepdims: bool = False) -> ndarray:
    return _extreme(reductions.max, -math.inf, a, axis, keepdims)


def nanmin(a: Any, axis: Axes = None, *, keepdims: bool = False) -> ndarray:
    return _extreme(reductions.min, math.inf, a, axis, keepdims)


def nanargmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> ndarray:
    _require(any(~isnan(a), axis), "all-NaN slice encountered")
    return reductions.argmax(_without_nan(a, -math.inf), axis, keepdims=keepdims)


def nanargmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> ndarray:
    _require(any(~isnan(a), axis), "all-NaN slice encountered")
    return reductions.argmin(_without_nan(a, math.inf), axis, keepdims=keepdims)


def nancumsum(a: Any, axis: int | None = None, dtype: Any = None) -> ndarray:
    return reductions.cumsum(_without_nan(a, 0), axis, dtype)


def cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> ndarray:
    def variables(data: Any) -> ndarray:
        if (x := operand(data)).ndim > 2:
            raise ShapeError("the data have more than 2 dimensions")
        return atleast_2d(x) if rowvar or x.ndim < 2 else x.T

    x = concat([variables(data) for data in (m, y) if data is not None])
    x = cast(x, common_dtype([x, operand(0.0)]))
    centered = x - mean(x, 1, keepdims=True)
    freedom = x.shape[1] - (not bias if ddof is None else ddof)
    return (centered @ centered.T.conj() / elementwise.maximum(freedom, 0)).squeeze()


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> ndarray:
    covariance = atleast_2d(cov(x, y, rowvar))
    spread = elementwise.sqrt(diagonal(covariance).real)
    found = (covariance / spread / spread[:, None]).squeeze()
    return found if found.dtype.kind == "c" else clip(found, -1, 1)


def _segments(data: Any, segment_ids: Any, count: int | None, how: str) -> ndarray:
    """As in JAX, an id that is out of range is dropped. It goes to one segment more."""
    x, ids = operand(data), operand(segment_ids)
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"segment ids must be integers, not {ids.dtype}")
    if ids.shape != x.shape[: ids.ndim]:
        raise ShapeError(f"ids of shape {ids.shape} do not match data of shape {x.shape}")
    if count is None:
        count = int(concretely(lambda: reductions.max(cast(ids, INT), initial=-1))) + 1
    first: Any = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}[how]
    if math.isinf(first) and not is_inexact(x.dtype):
        first = first > 0 if x.dtype.kind == "b" else iinfo(x).max if first > 0 else iinfo(x).min
    rest, ids = x.shape[ids.ndim :], cast(ravel(ids), INT)
    places = where((ids >= 0) & (ids < count), ids, count)
    blank = full((count + 1, *rest), first, x.dtype)
    return scattered(blank, 0, places, reshaped(x, (ids.size, *rest)), how)[:count].copy()


def segment_sum(
    data: Any, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False
) -> ndarray:
    """The sum of the rows with each id. For traced ids, `num_segments` must be given."""
    return _segments(data, segment_ids, num_segments, "sum")


def segment_prod(
    data: Any, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False
) -> ndarray:
    return _segments(data, segment_ids, num_segments, "prod")


def segment_max(
    data: Any, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False
) -> ndarray:
    return _segments(data, segment_ids, num_segments, "amax")


def segment_min(
    data: Any, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False
) -> ndarray:
    return _segments(data, segment_ids, num_segments, "amin")


def bincount(
    x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None
) -> ndarray:
    """How often each number occurs. As in JAX, `length` fixes the size and drops larger numbers."""
    if (x := operand(x)).ndim != 1 or (x.dtype.kind not in "biu" and x.size != 0):
        raise DTypeError(f"bincount takes a vector of integers, not {x.dtype} of shape {x.shape}")
    _require((x := cast(x, INT)) >= 0, "the input must have no negative elements")
    if length is None:
        count = reductions.max(x, initial=minlength - 1) + 1
        length = run(lambda n: ops.arange(0, n, out_dim=new_dim()), count).size
    terms = ones(x.shape, INT) if weights is None else cast(operand(weights), FLOAT)
    return segment_sum(terms, x, length)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[ndarray, ndarray]:
    """`bins` is a count or the edges. The last bin includes its right edge."""
    x = ravel(a)
    if isinstance(bins, str):
        raise ArgumentError(f"bins is a count or the edges, not {bins!r}")
    if (edges := operand(bins)).ndim == 0:
        low, high = range if range is not None else (x.min(), x.max()) if x.size else (0, 1)
        low, high = (cast(end, as_inexact(x.dtype)) for end in (low, high))
        _require(
            elementwise.isfinite(high - low) & (low <= high),
            "the range must be finite, and must rise",
        )
        edges = linspace(
            where(low == high, low - 0.5, low), where(low == high, high + 0.5, high), bins + 1
        )
    _require(edges[1:] >= edges[:-1], "bins must increase monotonically")
    which = searchsorted(edges, x, "right") - 1 - (x == edges[-1])
    counts = segment_sum(
        ones(x.shape, INT) if weights is None else ravel(weights), which, edges.size - 1
    )
    return counts / (edges[1:] - edges[:-1]) / sum(counts) if density else counts, edges
