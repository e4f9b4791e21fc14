"""Results and mutable arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeGuard, TypeVar

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin

from opweave.devices import CPU, DeviceRef
from opweave.dtypes import DType, as_dtype
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.runtime.gpu import dlpack
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.resident import Resident

ALIGNMENT = 64


def _plain(tensor: Any) -> Any:
    """`tensor` such that its memory alone says what it holds. Raises if that cannot be."""
    kind = type(tensor)
    if isinstance(tensor, list | tuple):
        return [_plain(x) if type(x) not in (bool, int, float) else x for x in tensor]
    if isinstance(tensor, np.ndarray) and kind is not np.ndarray:
        if np.ma.is_masked(tensor):
            raise ArgumentError(
                "a masked array cannot be used, because its mask would be lost",
                "Pass array.filled(value), and np.ma.getmaskarray(array) if that is needed too.",
            )
        if kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
            raise _has_own_arithmetic(kind, "np.asarray(array)")
    elif hasattr(tensor, "resolve_neg"):  # One of PyTorch's.
        import torch

        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise _has_own_arithmetic(kind, "a plain tensor")
        return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg()
    return tensor


def _has_own_arithmetic(kind: type, instead: str) -> ArgumentError:
    return ArgumentError(
        f"a {kind.__name__} has arithmetic of its own, which a graph would not follow",
        f"To use only its elements, pass {instead}.",
    )


def to_numpy(tensor: Any) -> npt.NDArray[Any]:
    """A NumPy view of an array or a DLPack tensor, or a copy of one that is on a GPU."""
    tensor = _plain(tensor)
    if isinstance(tensor, np.ndarray | np.generic | _Tensor) or not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    if dlpack.is_on_cuda(tensor):
        return np.asarray(dlpack.borrow(tensor))
    if str(getattr(tensor, "dtype", "")) == "torch.bfloat16":  # NumPy's DLPack has no bf16.
        import torch  # Loaded already, since this is one of its tensors.

        return to_numpy(tensor.view(torch.int16)).view(DType.bfloat16.to_numpy())
    try:
        return np.from_dlpack(tensor.detach() if hasattr(tensor, "detach") else tensor)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"cannot read a {type(tensor).__name__} on the CPU: {error}") from None


def in_place(tensor: Any) -> npt.NDArray[Any] | Resident:
    """The elements of an array or a DLPack tensor, in whichever memory they are."""
    if isinstance(tensor, _Tensor):
        return tensor._data
    return dlpack.borrow(_plain(tensor)) if dlpack.is_on_cuda(tensor) else to_numpy(tensor)


def row_major(array: npt.NDArray[Any] | Resident) -> npt.NDArray[Any]:
    """`array` as native code takes it. It is copied only if it must be."""
    dtype = DType.from_numpy(array.dtype).to_numpy()
    return np.require(np.asarray(array), dtype, ("C", "E")).view(dtype)


def aligned_empty(count: int) -> npt.NDArray[np.uint8]:
    """Bytes that start on a cache line. Even if there are none, a first element can be read."""
    raw = np.empty(count + ALIGNMENT + 8, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:count]


def aligned_copy(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """A row-major copy that starts on a cache line."""
    dtype = DType.from_numpy(array.dtype).to_numpy()
    copy = aligned_empty(array.nbytes).view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Tensor:
    __slots__ = ("_data",)  # The native call path reads and writes this one slot.
    _data: npt.NDArray[Any] | Resident

    def __init__(self, array: Any, device: str | DeviceRef = "cpu") -> None:
        gpu = open_gpu(device) if DeviceRef.from_device(device).is_gpu() else None
        data = in_place(array)
        if not hasattr(array, "dtype") and data.dtype == np.float64:
            data = np.asarray(data, np.float32)
        if gpu is None:
            self._data = aligned_copy(np.asarray(data))
        elif isinstance(data, Resident) and data.gpu is gpu:
            with gpu:
                self._data = data.copy()
                gpu.synchronize()  # The owner of a borrowed tensor may change it at once.
        else:
            self._data = Resident.uploaded(gpu, row_major(data))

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
        return DeviceRef.GPU(self._data.gpu.number) if isinstance(self._data, Resident) else CPU

    @property
    def _device_name(self) -> str:
        return self._data.gpu.name if isinstance(self._data, Resident) else "cpu"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if isinstance(self._data, Resident):
            return self._data.__array__(dtype, copy)
        # A view, so that reshaping it in place cannot change this object.
        return np.array(self._data.view(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(self._data, Resident):
            return dlpack.export(self._data, **options)
        return dlpack.export_from_host(self._data, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if isinstance(self._data, Resident):
            return dlpack.device_of(self._data)
        return self._data.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_numpy(), self._device_name)

    @classmethod
    def from_numpy(cls, array: Any) -> Self:
        return cls(array)

    def to(self, device: Any) -> Self:
        """This if it is on `device`, and otherwise a copy there."""
        name = open_gpu(device).name if DeviceRef.from_device(device).is_gpu() else "cpu"
        return self if name == self._device_name else type(self)(self, name)

    def to_numpy(self) -> npt.NDArray[Any]:
        return np.asarray(self)

    def item(self) -> Any:
        return self.to_numpy().item()

    def tolist(self) -> Any:
        return self.to_numpy().tolist()

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __repr__(self) -> str:
        name = type(self).__name__
        elements = np.array2string(self.to_numpy(), separator=", ", prefix=f"{name}(")
        place = f", device={self._device_name!r}" * self.device.is_gpu()
        return f"{name}({elements}, dtype={self.dtype}{place})"


class Array(_Tensor, NDArrayOperatorsMixin):
    """A graph's result. `np.asarray` and DLPack read it without a copy.

    On a GPU it stays there, and `np.asarray` copies it to the host.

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
        return self.to_numpy()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_numpy())

    def __bool__(self) -> bool:
        return bool(self.to_numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return self.to_numpy().__index__()

    def __format__(self, spec: str) -> str:
        return format(self.to_numpy(), spec)


class Buffer(_Tensor):
    """A mutable argument, which starts as a copy of `array`. Graphs update it in place.

    `np.asarray` and DLPack give a live view of it, except that `np.asarray` copies from a GPU.

    It is also MAX's driver buffer: `Buffer(dtype, shape, device)` is filled with zeros.
    """

    __slots__ = ()

    is_contiguous = True

    def __init__(self, *args: Any, **options: Any) -> None:
        if "dtype" in options or (args and isinstance(args[0], DType)):
            self._allocate(*args, **options)
        else:
            super().__init__(*args, **options)

    def _allocate(self, dtype: DType, shape: Sequence[int], device: Any = None) -> None:
        super().__init__(np.zeros(shape, as_dtype(dtype).to_numpy()), device or "cpu")

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DType, device: Any = None) -> Self:
        return cls(dtype=dtype, shape=shape, device=device)

    @classmethod
    def scalar(cls, value: Any, dtype: DType, device: Any = None) -> Self:
        return cls(np.array(value, as_dtype(dtype).to_numpy()).reshape(()), device or "cpu")

    @classmethod
    def from_numpy(cls, array: Any) -> Self:
        return cls.from_dlpack(array)

    @classmethod
    def from_dlpack(cls, array: Any, *, copy: bool | None = None) -> Self:
        """It has the array's own memory if that is writable, row-major and on the CPU.

        `copy=True` always copies, and `copy=False` raises if it would have to.
        """
        data = in_place(array)
        is_own = isinstance(array, Buffer)
        can_share = is_own or (hasattr(array, "dtype") and _is_shareable(data))
        if can_share and not copy:
            return wrap(cls, data if is_own else Buffer.sharing(np.asarray(data))._data)
        if copy is False:
            raise ArgumentError("a buffer can share only a writable, row-major array on the CPU")
        return cls(array, data.gpu.name if isinstance(data, Resident) else "cpu")

    @staticmethod
    def sharing(array: npt.NDArray[Any]) -> Buffer:
        """A buffer on the CPU that is the memory of a writable, row-major array: no copy."""
        if not _is_shareable(array):
            raise ArgumentError(
                "a buffer can share only a writable, row-major NumPy array",
                "dsl.Buffer(array) makes a copy of any other.",
            )
        return wrap(Buffer, to_numpy(array).view(DType.from_numpy(array.dtype).to_numpy()))

    @property
    def rank(self) -> int:
        return self.ndim

    @property
    def num_elements(self) -> int:
        return self.size

    @property
    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def is_host(self) -> bool:
        return self.device.is_cpu()

    def copy(self, device: Any = None) -> Self:
        return type(self)(self, device or self._device_name)

    def contiguous(self) -> Self:
        return self.copy()

    def view(self, dtype: DType, shape: Sequence[int] | None = None) -> Self:
        """The same memory as another dtype. Without `shape`, the last axis changes to fit."""
        data, wanted = self._data, as_dtype(dtype).to_numpy()
        if shape is None:
            shape = [
                *self.shape[:-1],
                *(n * self.element_size // wanted.itemsize for n in self.shape[-1:]),
            ]
        sizes = tuple(map(int, shape))
        if min(sizes, default=0) < 0 or math.prod(sizes) * wanted.itemsize != data.nbytes:
            raise ShapeError(
                f"cannot view {as_dtype(self.dtype)}{[*self.shape]} as {as_dtype(dtype)}{[*sizes]}"
            )
        if isinstance(data, Resident):
            return wrap(type(self), Resident(data.gpu, data.owner, data.address, wanted, sizes))
        return wrap(type(self), data.reshape(-1).view(wanted).reshape(sizes))

    def inplace_copy_from(self, src: Any) -> None:
        """Overwrites the elements with those of a tensor that has as many, of the same dtype."""
        source = row_major(in_place(src))
        if source.dtype != self.dtype or source.size != self.size:
            raise (ShapeError if source.dtype == self.dtype else DTypeError)(
                f"cannot copy {source.size} elements of {source.dtype} "
                f"into {self.size} of {self.dtype}"
            )
        if isinstance(data := self._data, Resident):
            with data.gpu:
                data.gpu.upload(data.address, source)
        else:
            data[...] = source.reshape(self.shape)

    def __getitem__(self, index: Any) -> Any:
        """A buffer, which shares this one's memory if the part is in one piece on the CPU."""
        keys = index if isinstance(index, tuple) else (index,)
        # With an ellipsis, NumPy gives one element as a view too.
        part = self.to_numpy()[keys if any(key is ... for key in keys) else (*keys, ...)]
        return Buffer.from_dlpack(part).to(self._device_name)

    def __setitem__(self, index: Any, value: Any) -> None:
        (elements := self.to_numpy())[index] = value
        if not self.is_host:
            self.inplace_copy_from(elements)

    def _aligned(self, alignment: int | None = None) -> bool:
        """MAX's layers ask this of the weights that they load."""
        data = self._data
        address = data.address if isinstance(data, Resident) else data.ctypes.data
        return address % (alignment or as_dtype(self.dtype).align) == 0


def _is_shareable(array: Any) -> bool:
    is_plain = isinstance(array, np.ndarray) and array.dtype.isnative
    return bool(is_plain and array.flags.c_contiguous and array.flags.writeable)


def is_mutable(x: Any) -> TypeGuard[Buffer]:
    """Whether a graph takes `x` as a buffer. A MAX model's result counts as an array."""
    return isinstance(x, Buffer) and not isinstance(x, Array)


Holder = TypeVar("Holder", bound=_Tensor)


def wrap(kind: type[Holder], data: npt.NDArray[Any] | Resident) -> Holder:
    """An array or a buffer that shares `data`."""
    made = object.__new__(kind)
    made._data = data
    return made
