"""Conversions of dtype and shape that many lowerings need. Each is nothing if it can be."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave import dsl
from opweave.dsl import Dim, DType, Value, ops
from opweave.frontends.pytorch.reports import UnsupportedError
from opweave.frontends.pytorch.sizes import Size


def wide(dtype: DType) -> DType:
    """PyTorch computes on f16 and bf16 in f32."""
    return DType.float32 if dtype.is_half() else dtype


def _steps(is_float: bool, dtype: DType) -> list[DType]:
    """PyTorch rounds to a half by way of f32, and wraps a float into a short integer."""
    is_short = dtype.is_integral() and dtype.bits < 32 and dtype is not DType.bool
    return [*dict.fromkeys([DType.int32 if is_float and is_short else wide(dtype), dtype])]


def converted(number: complex, dtype: DType) -> Any:
    """A Python number as a NumPy scalar."""
    array = np.array(number)
    with np.errstate(all="ignore"):
        for step in _steps(isinstance(number, float), dtype):
            array = array.astype(step.to_numpy())
    return array[()]


def as_dtype(x: Any, dtype: DType) -> Value:
    """A tensor, a dim or a number, converted as C would."""
    if isinstance(x, Value) and x.dtype is dtype and not x.is_weak:
        return x
    if isinstance(x, Value | Dim):
        is_float = isinstance(x, Value) and x.dtype.is_float()
        return functools.reduce(ops.cast, _steps(is_float, dtype), x)  # type: ignore[return-value]
    if isinstance(x, complex) and not dtype.is_complex():
        raise UnsupportedError("it has no lowering for a complex number")
    return ops.constant(converted(x, dtype))


def copied_as(x: Value, dtype: DType) -> Value:
    """As `as_dtype`, but an imaginary part that `dtype` has no place for is dropped."""
    return as_dtype(x if dtype.is_complex() or dtype is DType.bool else ops.real(x), dtype)


def widened(x: Value) -> Value:
    return as_dtype(x, wide(x.dtype))


def fixed(*numbers: Any) -> Any:
    """Refuses an argument that the generated code has to know."""
    if any(isinstance(number, Value | Dim) for number in numbers):
        raise UnsupportedError("it has no lowering for an argument that changes between calls")
    return numbers[0] if len(numbers) == 1 else numbers


def respelled(x: Value, shape: Sequence[Size]) -> Value:
    """`x` with `shape`, which has as many elements. PyTorch may spell a symbolic size otherwise."""
    if x.shape == shape:
        return x
    pairs = zip(x.shape, shape, strict=False)
    if x.rank == len(shape) and all(a == b or Dim in (type(a), type(b)) for a, b in pairs):
        return ops.rebind(x, shape)
    return ops.reshape(x, shape)


def aligned(x: Value, shape: Sequence[Size]) -> Value:
    """`x`, which broadcasts to `shape`, with its sizes spelled as they are there."""
    last = shape[len(shape) - x.rank :]
    return respelled(
        x, [1 if have == 1 else want for have, want in zip(x.shape, last, strict=True)]
    )


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    x = aligned(x, shape)
    return x if x.shape == shape else ops.broadcast_to(x, shape)


def with_size(shape: Sequence[Size], axis: int, size: Size) -> list[Size]:
    return [size if i == axis % len(shape) else other for i, other in enumerate(shape)]


def at_least_1d(x: Value) -> Value:
    """PyTorch lets axis 0 and axis -1 name the one element of a scalar."""
    return x if x.rank else ops.reshape(x, [1])


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector as a tensor of `rank` whose other axes have size 1."""
    return respelled(vector, with_size([1] * rank, axis, math.prod(vector.shape)))


def positions(size: Size, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2, ... along one axis."""
    return along(ops.range(0, size, out_dim=size if isinstance(size, int) else None), axis, rank)


def narrow(x: Value, axis: int, start: Any, count: Size, step: int = 1) -> Value:
    """`count` positions of one axis, from a `start` that is not negative."""
    if count == 0:
        return ops.full(with_size(x.shape, axis, 0), 0, x.dtype)
    bounds = slice(start, start + (count - 1) * step + 1, step)
    return ops.slice_tensor(x, [*[slice(None)] * (axis % x.rank), (bounds, count)])


def channels_last(x: Value) -> Value:
    return ops.permute(x, [0, *range(2, x.rank), 1])


def channels_first(x: Value) -> Value:
    return ops.permute(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def per_axis(values: Sequence[Any], count: int) -> list[Any]:
    """One number stands for every spatial axis."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * count if len(listed) == 1 else listed


def pulled_back(function: Callable[..., Value], cotangent: Value, *primals: Value) -> list[Value]:
    """A backward op, as opweave's own derivative of the forward one."""
    result, pull = dsl.vjp(function, *primals)
    return list(pull(respelled(as_dtype(cotangent, result.dtype), result.shape)))
