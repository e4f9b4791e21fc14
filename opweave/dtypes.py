"""Element types, and how two of them combine."""

from __future__ import annotations

import builtins
import enum
import functools
from typing import Any, cast

import numpy as np

from opweave.errors import DTypeError


class DType(enum.Enum):
    """An element type. The value is its spelling in type strings."""

    bool = "bool"
    int8 = "i8"
    int16 = "i16"
    int32 = "i32"
    int64 = "i64"
    uint8 = "u8"
    uint16 = "u16"
    uint32 = "u32"
    uint64 = "u64"
    float16 = "f16"
    bfloat16 = "bf16"
    float32 = "f32"
    float64 = "f64"
    complex64 = "c64"
    complex128 = "c128"

    def __init__(self, spelling: str) -> None:
        self._kind = "f" if spelling == "bf16" else spelling[0]
        self.bits = self.size_in_bits = 8 if spelling == "bool" else int(spelling.lstrip("biufc"))
        self.size_in_bytes = self.bits // 8
        self.align = self.size_in_bytes // (2 if self._kind == "c" else 1)

    __hash__ = object.__hash__  # Enum hashes its name in Python, and dtypes key every cache.

    def __str__(self) -> str:
        return self._value_

    def __repr__(self) -> str:
        return f"DType.{self.name}"

    def is_float(self) -> builtins.bool:
        return self._kind == "f"

    def is_complex(self) -> builtins.bool:
        return self._kind == "c"

    def is_inexact(self) -> builtins.bool:
        """Whether it is a float or complex, and so has derivatives."""
        return self._kind in "fc"

    def is_half(self) -> builtins.bool:
        return self._kind == "f" and self.bits == 16

    def is_float8(self) -> builtins.bool:
        return self._kind == "f" and self.bits == 8

    def is_integral(self) -> builtins.bool:
        return self._kind in "iu"

    def is_signed_integral(self) -> builtins.bool:
        return self._kind == "i"

    def is_unsigned_integral(self) -> builtins.bool:
        return self._kind == "u"

    def to_numpy(self) -> np.dtype[Any]:
        return _to_numpy(self)

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy looks for this, so that an array's or a buffer's dtype equals its `DType`."""
        return _to_numpy(self)

    def to_torch(self) -> Any:
        import torch

        return getattr(torch, self.name)

    @staticmethod
    def from_torch(dtype: Any) -> DType:
        return DType.from_numpy(DType.__members__.get(str(dtype).removeprefix("torch."), dtype))

    @staticmethod
    def from_numpy(dtype: Any) -> DType:
        try:
            return _from_numpy(np.dtype(dtype))
        except (KeyError, TypeError):
            supported = ", ".join(map(str, DType))
            raise DTypeError(f"unsupported dtype {dtype}", f"Use one of {supported}.") from None


@functools.cache
def _to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype is not DType.bfloat16:
        return np.dtype(dtype.name)
    import ml_dtypes  # Imported on first use, since it takes longer than all the rest together.

    return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))


@functools.cache
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    return DType[dtype.name]


BOOLS = frozenset({DType.bool})
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float())
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integral())
NUMBERS = FLOATS | INTEGERS
REALS = NUMBERS | BOOLS  # All that a kernel computes with.
COMPLEX = frozenset({DType.complex64, DType.complex128})


def as_dtype(dtype: Any) -> DType:
    """A `DType` from itself, its spelling (`"f32"`) or a NumPy dtype."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and dtype in DType._value2member_map_:
        return DType(dtype)
    if dtype is None:
        raise DTypeError("expected a dtype, got None")
    return DType.from_numpy(dtype)


def compute_dtype(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return DType.float32 if dtype.is_half() else dtype


def real_dtype(dtype: DType) -> DType:
    """That of the two parts of a complex dtype. Any other is its own."""
    return DType(f"f{dtype.bits // 2}") if dtype.is_complex() else dtype


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex dtype that holds a float or a complex one."""
    return DType.complex128 if real_dtype(dtype).bits == 64 else DType.complex64


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value."""
    if dtype.is_complex():
        raise DTypeError(f"the numbers of {dtype} have no order", "Take ops.real or ops.abs.")
    if dtype.is_float():
        return -np.inf, np.inf
    if dtype is DType.bool:
        return False, True
    info = np.iinfo(dtype.to_numpy())
    return info.min, info.max


@functools.cache
def integer_range(dtype: DType) -> tuple[int, int]:
    """The lowest and the highest integer that `dtype` holds, exactly or rounded."""
    if not (dtype := real_dtype(dtype)).is_float():
        low, high = extremes(dtype)
        return int(low), int(high)
    largest = 2**128 - 2**120 if dtype is DType.bfloat16 else int(np.finfo(dtype.to_numpy()).max)
    return -largest, largest


def promote(a: DType, b: DType) -> DType:
    """The one of the two that can hold the other's values."""
    for wide, narrow in ((a, b), (b, a)):
        if wide is narrow or narrow is DType.bool:
            return wide
        signs_fit = not (wide.is_unsigned_integral() and narrow.is_signed_integral())
        kinds_fit = (
            wide.is_inexact() >= narrow.is_inexact() and wide.is_complex() >= narrow.is_complex()
        )
        is_wider = real_dtype(wide).bits > real_dtype(narrow).bits or real_dtype(wide) is narrow
        if is_wider and signs_fit and kinds_fit:
            return wide
    raise DTypeError(f"neither {a} nor {b} can hold the other", "Convert one with ops.cast.")
