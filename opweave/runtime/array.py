"""Results and mutable arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin

from opweave.devices import CPU, DeviceRef, usable
from opweave.dtypes import DType
from opweave.errors import ArgumentError

ALIGNMENT = 64


def to_numpy(tensor: Any) -> npt.NDArray[Any]:
    """A NumPy view of an array or a DLPack tensor."""
    if isinstance(tensor, np.ndarray | np.generic | _Tensor) or not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    if str(getattr(tensor, "dtype", "")) == "torch.bfloat16":  # NumPy's DLPack has no bf16.
        import torch  # Loaded already, since this is one of its tensors.

        return to_numpy(tensor.view(torch.int16)).view(DType.bfloat16.to_numpy())
    try:
        return np.from_dlpack(tensor.detach() if hasattr(tensor, "detach") else tensor)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"cannot read a {type(tensor).__name__} on the CPU: {error}") from None


def row_major(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`array` as native code takes it. It is copied only if it must be."""
    dtype = DType.from_numpy(array.dtype).to_numpy()
    return np.require(array, dtype, ("C", "A", "E")).view(dtype)


def aligned_copy(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """A row-major copy that starts on a cache line."""
    dtype = DType.from_numpy(array.dtype).to_numpy()
    raw = np.empty(array.nbytes + ALIGNMENT + 8, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    copy = raw[start : start + array.nbytes].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Tensor:
    __slots__ = ("_data",)  # The native call path reads and writes this one slot.
    _data: npt.NDArray[Any]

    def __init__(self, array: Any, device: str | DeviceRef = "cpu") -> None:
        usable(device)
        data = to_numpy(array)
        from_python = not hasattr(array, "dtype") and data.dtype == np.float64
        self._data = aligned_copy(data.astype(np.float32) if from_python else data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def device(self) -> DeviceRef:
        return CPU

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        # A view, so that reshaping it in place cannot change this object.
        return np.array(self._data.view(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data,)

    @classmethod
    def from_numpy(cls, array: Any) -> Self:
        return cls(array)

    def to(self, device: Any) -> Self:
        usable(device)
        return self

    def to_numpy(self) -> npt.NDArray[Any]:
        return np.asarray(self)

    def item(self) -> Any:
        return self._data.item()

    def tolist(self) -> Any:
        return self._data.tolist()

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        name = type(self).__name__
        elements = np.array2string(self._data, separator=", ", prefix=f"{name}(")
        return f"{name}({elements}, dtype={self.dtype})"


class Array(_Tensor, NDArrayOperatorsMixin):
    """A graph's result. `np.asarray` and DLPack read it without a copy.

    Python's operators and indexing work as on a NumPy array, and give one.
    """

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        if any(getattr(x, "__array_ufunc__", True) is None for x in inputs):
            return NotImplemented
        if any(isinstance(x, Array) for x in outputs):  # `x += y` makes a new array.
            del options["out"]
        return getattr(ufunc, method)(
            *(np.asarray(x) if isinstance(x, Array) else x for x in inputs), **options
        )

    def __getitem__(self, index: Any) -> Any:
        return self._data[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._data)

    def __bool__(self) -> bool:
        return bool(self._data)

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return self._data.__index__()

    def __format__(self, spec: str) -> str:
        return format(self._data, spec)


class Buffer(_Tensor):
    """A mutable argument, which starts as a copy of `array`. Graphs update it in place.

    `np.asarray` and DLPack give a live view of it.
    """

    __slots__ = ()
