"""Where a tensor's elements lie, and whether two tensors have any in common."""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

MOST_WORK: Any = 10**4  # Finding an overlap is NP-complete. If it takes longer, one is assumed.


def dense_parts(value: Any) -> Iterator[Any]:
    """The plain strided tensors that hold an argument's elements."""
    if not isinstance(value, torch.Tensor):
        return
    if type(value) is not torch.Tensor and is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from dense_parts(getattr(value, name))
    elif value.layout is torch.strided:
        yield value


def storages(value: Any) -> set[int]:
    return {part.untyped_storage()._cdata for part in dense_parts(value)}


def fills_storage(tensor: Any) -> bool:
    """Whether a tensor is its whole storage, in any order of its axes."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not may_overlap_itself(tensor)


def extent(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many places there are from the first element to the last, if there are any."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_overlap_itself(tensor: Any) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _addresses(tensor: Any) -> Any:
    """An array with the addresses of a tensor on any device. Its elements must not be read."""
    width = tensor.element_size()
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
        "typestr": f"|V{width}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_elements(a: Any, b: Any) -> bool:
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _span(tensor: Any, is_whole: bool) -> tuple[int, int]:
    if is_whole:
        start, count = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    elif tensor.is_contiguous():
        start, count = tensor.data_ptr(), tensor.nbytes
    else:
        start = tensor.data_ptr()
        count = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    return start, start + count


def overlapping(
    args: Sequence[Any], written: Collection[int], whole: Collection[int]
) -> tuple[int, int] | None:
    """The position of a written argument, and of another that shares memory with it.

    Addresses decide, since two storages can lie over one array. Those at the positions `whole`
    count with all of their storage.
    """
    parts = [(at, part) for at, x in enumerate(args) for part in dense_parts(x)]
    spans = sorted((*_span(part, at in whole), i) for i, (at, part) in enumerate(parts))
    earlier: list[tuple[int, int]] = []
    for start, end, i in spans:
        if not start or start == end:  # It has no memory.
            continue
        earlier = [entry for entry in earlier if entry[0] > start]
        for _, j in earlier:
            (first, a), (second, b) = parts[i], parts[j]
            if first == second or (first not in written and second not in written):
                continue
            if first in whole or second in whole or _share_elements(a, b):
                return (first, second) if first in written else (second, first)
        earlier.append((end, i))
    return None
