"""Moves tensors between PyTorch and opweave, without a copy wherever their memory allows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opweave import dsl
from opweave.devices import parse_device
from opweave.dsl import DType
from opweave.runtime.gpu import dlpack
from opweave.runtime.gpu.target import WIDEST
from opweave.runtime.memory.array import wrap

DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}
_CPU, _DLPACK_CUDA = torch.device("cpu"), torch.utils.dlpack.DLDeviceType.kDLCUDA


def element_type(tensor: Any) -> DType:
    return DTYPES[tensor.dtype]


def memory_order(example: Any) -> tuple[int, ...] | None:
    """The axes from the largest stride to the smallest, or None if that is their own order."""
    long = [axis for axis, size in enumerate(example.shape) if optimization_hint(size) != 1]
    strides = [optimization_hint(stride) for stride in example.stride()]
    by_stride = sorted(long, key=lambda axis: -strides[axis])
    if by_stride == long or 0 in (strides[axis] for axis in long):
        return None
    places = iter(by_stride)
    return tuple(next(places) if axis in long else axis for axis in range(example.ndim))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def _is_as_stored(tensor: Any) -> bool:
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return bool(tensor.is_contiguous() and not is_lazy)


def to_array(tensor: Any) -> Any:
    """A tensor's elements as a graph takes them."""
    if tensor.dtype is torch.bfloat16:  # PyTorch does not know NumPy's.
        return to_array(tensor.resolve_neg().view(torch.int16)).view(DType.bfloat16.to_numpy())
    return tensor.numpy(force=True)


def as_buffer(tensor: Any, device: str) -> dsl.Buffer | None:
    """The tensor's own memory, if a graph on `device` can write it."""
    if not tensor.is_cuda:
        is_ours = device == "cpu" and tensor.is_cpu and _is_as_stored(tensor)
        return dsl.Buffer.sharing(to_array(tensor)) if is_ours else None
    is_there = parse_device(device) == ("cuda", tensor.__dlpack_device__()[1])
    if not (is_there and _is_as_stored(tensor)) or tensor.is_complex():
        return None
    # `borrow` would copy any other.
    is_aligned = tensor.numel() and tensor.data_ptr() % WIDEST == 0
    return wrap(dsl.Buffer, dlpack.borrow(tensor)) if is_aligned else None


def to_tensor(result: dsl.Array | dsl.Buffer, dtype: Any, device: Any) -> Any:
    """A graph's result as a tensor."""
    is_cpu = device == _CPU
    if not is_cpu and device.type == "cuda" and result.__dlpack_device__()[0] == _DLPACK_CUDA:
        tensor = torch.from_dlpack(result)
    elif dtype is torch.bfloat16:
        tensor = torch.from_numpy(np.asarray(result).view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(np.asarray(result))
    return tensor if is_cpu else tensor.to(device)
