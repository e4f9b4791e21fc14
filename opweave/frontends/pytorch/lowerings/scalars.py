"""The numbers that ops take beside tensors.

Arithmetic and comparisons wrap one into a narrow dtype, as `as_dtype` does. An op that stores one,
or that has it as a bound or a factor, refuses it instead if it does not fit.
"""

import math
from typing import Any

import torch

from opweave.dsl import Dim, DType, Value, ops
from opweave.frontends.pytorch.lowerings.shaping import as_dtype


def limits(dtype: DType, of_floats: bool = True) -> tuple[float, float]:
    if dtype.is_float():
        highest = torch.finfo(getattr(torch, dtype.name)).max
        return -highest, highest
    info = torch.iinfo(getattr(torch, dtype.name))
    # A negative integer may stand for its complement, as -1 does for a mask of all ones.
    return info.min if info.min or of_floats else -info.max, info.max


def fitting(x: Any, dtype: DType) -> Value:
    """`x` in `dtype`. The graph raises if it overflows."""
    name = "a number" if isinstance(x, Value) else f"the number {x}"
    message = f"{name} cannot be converted to {dtype} without overflow"
    if dtype is DType.bool or isinstance(x, complex):
        return as_dtype(x, dtype)
    if not isinstance(x, Value | Dim):
        low, high = limits(dtype, isinstance(x, float))
        if not (low <= x <= high or (dtype.is_float() and not math.isfinite(x))):
            ops.check(False, message)
        return as_dtype(x, dtype)
    if isinstance(x, Value) and x.dtype is dtype and not x.is_weak:
        return x
    is_float = isinstance(x, Value) and x.dtype.is_float()
    low, high = limits(dtype, is_float)
    if is_float and dtype is not DType.float64:
        wide = as_dtype(x, DType.float64)
        inside = (wide >= float(low)) & (wide <= float(high))
        ops.check(inside | ~ops.isfinite(wide) if dtype.is_float() else inside, message)
    elif not is_float and high < 2**62:
        wide = as_dtype(x, DType.int64)
        ops.check((wide >= int(low)) & (wide <= int(high)), message)
    return as_dtype(x, dtype)
