"""Shares CUDA memory with other libraries through DLPack.

NumPy makes and owns the capsules, for arrays whose elements it never reads. Only the device and
the element type are written here, so no deleter has to call back into Python.
"""

import ctypes
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from opweave.dtypes import DType
from opweave.errors import ArgumentError
from opweave.runtime.cpython import capsule_pointer
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.gpu.target import WIDEST

CPU, CUDA = 1, 2
_DEVICE_TYPES = {"cuda": CUDA, "opencl": 4, "vulkan": 7}
_UNSIGNED, _BFLOAT = 1, 4
_DEFAULT_STREAM = 1


class _Head(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _head(capsule: Any) -> _Head:
    return _Head.from_address(capsule_pointer(capsule, b"dltensor"))


def device_of(tensor: Resident) -> tuple[int, int]:
    return _DEVICE_TYPES[tensor.gpu.target.api], tensor.gpu.number


class _Loan:
    """What a consumer holds."""

    def __init__(self, tensor: Resident, dtype: np.dtype[Any]) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor.shape,
            "typestr": dtype.str,
            "data": (tensor.address, False),
        }


def export_from_host(array: np.ndarray[Any, Any], **options: Any) -> Any:
    """A capsule of an array. NumPy knows no bf16, so that goes as u16 and is relabelled."""
    if DType.from_numpy(array.dtype) is not DType.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options | {"max_version": None})
    _head(capsule).code = _BFLOAT
    return capsule


def export(tensor: Resident, stream: int | None = None, **options: Any) -> Any:
    """A capsule whose contents are ready for work on `stream`."""
    gpu: Any = tensor.gpu
    if (wanted := options.get("dl_device")) and wanted[0] == CPU:
        return export_from_host(np.asarray(tensor, copy=options.get("copy")))
    if device_of(tensor)[0] != CUDA or (wanted and tuple(wanted) != device_of(tensor)):
        raise BufferError(f"memory on {gpu.name} cannot be shared there; np.asarray copies it")
    tensor = tensor.copy() if options.get("copy") else tensor
    is_bfloat = DType.from_numpy(tensor.dtype) is DType.bfloat16
    loan = _Loan(tensor, np.dtype(np.uint16) if is_bfloat else tensor.dtype)
    if stream not in (None, _DEFAULT_STREAM):
        # That stream may still be using the memory when the consumer lets go of it.
        weakref.finalize(
            loan, gpu.chores.append, lambda kept=tensor: gpu.synchronize_every_stream()
        )
        if stream != -1:
            with gpu:
                gpu.precede(stream)
    capsule = np.asarray(loan).__dlpack__()
    head = _head(capsule)
    head.device_type, head.device_id = device_of(tensor)
    head.code = _BFLOAT if is_bfloat else head.code
    return capsule


def is_on_cuda(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] == CUDA


def _capsule(tensor: Any) -> Any:
    tensor = tensor.detach().contiguous() if hasattr(tensor, "detach") else tensor
    if not (torch := sys.modules.get("torch")) or not isinstance(tensor, torch.Tensor):
        return tensor.__dlpack__(stream=_DEFAULT_STREAM)
    with torch.cuda.device(tensor.__dlpack_device__()[1]):  # It exports only from the current one.
        return tensor.__dlpack__(stream=_DEFAULT_STREAM)


def borrow(tensor: Any) -> Resident:
    """Another library's CUDA tensor. It is copied only if it is strided or misaligned."""
    capsule = _capsule(tensor)
    head = _head(capsule)
    gpu, is_bfloat = open_gpu(f"cuda:{head.device_id}"), head.code == _BFLOAT
    original = head.device_type, head.code
    head.device_type, head.code = CPU, _UNSIGNED if is_bfloat else head.code
    view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    head.device_type, head.code = original
    if not view.flags.c_contiguous:
        raise ArgumentError("a CUDA tensor must be row-major", "Make a contiguous copy of it.")
    dtype = DType.bfloat16 if is_bfloat else DType.from_numpy(view.dtype)
    made = Resident(gpu, view, view.ctypes.data, dtype.to_numpy(), view.shape)
    if made.address % WIDEST or not made.size:
        made = made.copy()
        with gpu:
            gpu.synchronize()
    return made
