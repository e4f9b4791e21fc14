"""The numbers that ops take beside tensors.

Arithmetic and comparisons wrap one into a narrow dtype, as `as_dtype` does. An op that stores one,
or that has it as a bound or a factor, refuses it instead if it does not fit.
"""

import math
from typing import Any

from opweave.dsl import Dim, DType, Value, ops
from opweave.dtypes import integer_range, real_dtype
from opweave.frontends.pytorch.lowerings.shaping import as_dtype


def is_one(factor: Any) -> bool:
    """Whether an argument such as `alpha` is known to be 1, as it usually is."""
    return isinstance(factor, int | float) and factor == 1


def limits(dtype: DType, of_floats: bool = True) -> tuple[float, float]:
    low, high = integer_range(dtype)
    if dtype.is_float():
        return float(low), float(high)
    # A negative integer may stand for its complement, as -1 does for a mask of all ones.
    return low if low or of_floats else -high, high


def fitting(x: Any, dtype: DType) -> Value:
    """`x` in `dtype`. The graph raises if it overflows."""
    name = "a number" if isinstance(x, Value) else f"the number {x}"
    message = f"{name} cannot be converted to {dtype} without overflow"
    if isinstance(x, complex) and dtype.is_complex():
        return ops.complex(*(fitting(part, real_dtype(dtype)) for part in (x.real, x.imag)))
    is_complex = isinstance(x, complex) or (isinstance(x, Value) and x.dtype.is_complex())
    if dtype is DType.bool or is_complex:
        return as_dtype(x, dtype)
    if dtype.is_complex():
        return as_dtype(fitting(x, real_dtype(dtype)), dtype)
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
