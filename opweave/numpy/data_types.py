"""Dtypes, which are NumPy's own objects, and what the array API asks about them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opweave.dsl import DType
from opweave.errors import ArgumentError, DTypeError
from opweave.numpy.arguments import (
    COMPLEX,
    FLOAT,
    INT,
    NUMBERS,
    NumpyDType,
    as_dtype,
    common_dtype,
    converted,
    is_inexact,
    operand,
)  # fmt: skip
from opweave.numpy.arrays import check_device, ndarray, wrap
from opweave.numpy.eager import run

__all__ = [
    "astype", "can_cast", "finfo", "iinfo", "iscomplexobj", "isdtype", "isrealobj", "isscalar",
    "result_type",
]  # fmt: skip


def _dtype_of(x: Any) -> NumpyDType:
    return as_dtype(x.dtype if hasattr(x, "dtype") and not isinstance(x, type) else x)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> ndarray:
    """`x` converted. A float truncates, and saturates at an integer dtype's limits."""
    check_device(device)
    given, wanted = operand(x), as_dtype(dtype)
    if given.dtype == wanted and not (copy or given._is_weak):
        return given
    return run(lambda x: converted(x, wanted), given)


def cast(x: Any, dtype: NumpyDType) -> ndarray:
    """`x` in `dtype`. It is not copied if it has that already."""
    given = operand(x, dtype)
    return given if given.dtype == dtype else astype(given, dtype)


def result_type(*arrays_and_dtypes: Any) -> NumpyDType:
    """The dtype of an operation on these arrays, dtypes and Python numbers."""
    if not arrays_and_dtypes:
        raise ArgumentError("at least one array or dtype is required")
    return common_dtype(
        x if type(x) is ndarray or type(x) in NUMBERS else wrap(np.empty(0, _dtype_of(x)))
        for x in arrays_and_dtypes
    )


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    return bool(np.can_cast(_dtype_of(from_), as_dtype(to), casting))


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and as_dtype(dtype).kind == "V":
        dtype = np.float16  # NumPy does not know what bfloat16 is.
    return np.isdtype(as_dtype(dtype), kind) if isinstance(kind, str) else as_dtype(dtype) == kind


def iscomplexobj(x: Any) -> bool:
    return operand(x).dtype.kind == "c"


def isrealobj(x: Any) -> bool:
    return not iscomplexobj(x)


def isscalar(x: Any) -> bool:
    return x.ndim == 0 if type(x) is ndarray else np.isscalar(x)


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    resolution: float
    dtype: NumpyDType


def finfo(type: Any, /) -> FloatLimits:
    """The limits of a float dtype, or of the parts of a complex one."""
    if not is_inexact(dtype := _dtype_of(type)):
        raise DTypeError(f"data type {dtype} is not inexact")
    x = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    numbers = map(float, (x.eps, x.max, x.min, x.tiny, x.tiny, x.resolution))
    return FloatLimits(x.bits, *numbers, x.dtype)  # type: ignore[arg-type, call-arg]


def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype."""
    return np.iinfo(_dtype_of(type))


class NamespaceInfo:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> str:
        return ndarray.device

    def devices(self) -> list[str]:
        return [ndarray.device]

    def default_dtypes(self, *, device: Any = None) -> dict[str, NumpyDType]:
        check_device(device)
        return {
            "real floating": FLOAT,
            "complex floating": COMPLEX,
            "integral": INT,
            "indexing": INT,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, NumpyDType]:
        check_device(device)
        standard = {dtype.name: dtype.to_numpy() for dtype in DType if not dtype.is_half()}
        return {name: x for name, x in standard.items() if kind is None or isdtype(x, kind)}
