"""Moves tensors between PyTorch and opweave, without a copy wherever their memory allows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opweave import dsl
from opweave.dsl import DType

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


def is_shareable(tensor: Any) -> bool:
    """Whether `to_array` gives the tensor's own memory, in row-major order."""
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return bool(tensor.is_cpu and tensor.is_contiguous() and not is_lazy)


def to_array(tensor: Any) -> Any:
    """A tensor's elements as a graph takes them."""
    if tensor.dtype is torch.bfloat16:  # PyTorch does not know NumPy's.
        return to_array(tensor.resolve_neg().view(torch.int16)).view(DType.bfloat16.to_numpy())
    return tensor.numpy(force=True)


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
