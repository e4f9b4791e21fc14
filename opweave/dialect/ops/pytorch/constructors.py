"""PyTorch's ways to make a tensor that holds one number, a range or random numbers."""

from collections.abc import Sequence
from typing import Any

from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.shape import ranges
from opweave.dialect.ops.shape.creation import full
from opweave.dims import DimLike
from opweave.dtypes import DType, as_dtype

# Inside the dialect, `ops.empty` is the primitive, so `dsl.ops` imports this one itself.
__all__ = ["arange", "empty_like", "full_like", "ones", "ones_like", "zeros"]


@wrapper
def zeros(shape: Sequence[DimLike], dtype: DType = DType.float32) -> Value:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


@wrapper
def ones(shape: Sequence[DimLike], dtype: DType = DType.float32) -> Value:
    """A tensor of ones."""
    return full(shape, 1, dtype)


@wrapper
def empty(shape: Sequence[DimLike], dtype: DType = DType.float32) -> Value:
    """`zeros`: no result shows memory that was never written."""
    return zeros(shape, dtype)


@wrapper
def full_like(x: Any, value: Any, dtype: DType | None = None) -> Value:
    """`value` in every element, with the shape, the device and by default the dtype of `x`."""
    x = promotion.as_value(x)
    with graph.changed(device=x.device):
        return full(x.shape, value, x.dtype if dtype is None else as_dtype(dtype))


@wrapper
def ones_like(x: Any, dtype: DType | None = None) -> Value:
    """`full_like` with ones."""
    return full_like(x, 1, dtype)


@wrapper
def empty_like(x: Any, dtype: DType | None = None) -> Value:
    """`zeros_like`: no result shows memory that was never written."""
    return full_like(x, 0, dtype)


@wrapper
def arange(
    start: Any,
    end: Any = None,
    step: Any = 1,
    out_dim: DimLike | None = None,
    *,
    dtype: DType | None = None,
) -> Value:
    """`range`, from 0 if only one bound is given. It is f32 if a bound is a float, and else i64."""
    bounds: tuple[Any, Any, Any] = (0, start, step) if end is None else (start, end, step)
    given = [promotion.as_value(x) for x in bounds if dtype is None and not isinstance(x, str)]
    if any(x.dtype.is_float() for x in given):
        return python_floats.narrowed(ranges.range(*bounds, out_dim, dtype=DType.float64))
    return ranges.range(*bounds, out_dim, dtype=DType.int64 if dtype is None else dtype)
