"""Keeps PyTorch's upsampling ops whole while a graph is traced.

PyTorch would replace them by Python versions, before any table of decompositions is asked. Those
pick other pixels than eager mode does, and round integers differently.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten

_NAMES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""".split()
_lock = threading.RLock()


def _with_sizes(op: Any, x: Any, output_size: Any, *rest: Any) -> Any:
    """The overload that takes a list of factors, in terms of the one that takes the sizes."""
    *flags, factors = rest
    sizes = upsample_compute_output_size(x.shape, output_size, factors)
    return op(x, sizes, *flags, *(factors or [None] * len(sizes)))


def _gradient_like(g: Any, output_size: Any, input_size: Any, *rest: Any) -> Any:
    """PyTorch's own rule for the shape takes no symbolic sizes."""
    layout = suggest_memory_format(g)
    return torch.empty(input_size, dtype=g.dtype, device=g.device, memory_format=layout)


def vector_overloads() -> dict[Any, Callable[..., Any]]:
    packets = (getattr(aten, name) for name in _NAMES)
    return {packet.vec: functools.partial(_with_sizes, packet.default) for packet in packets}


def _declined(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


@contextlib.contextmanager
def with_kernels(op: Any, changes: dict[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Replaces some of an op's Python kernels for a while. None removes one."""

    def install(kernels: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update({key: kernel for key, kernel in kernels.items() if kernel})
        op._dispatch_cache.clear()

    before = dict(op.py_kernels)
    install(before | changes)
    try:
        yield
    finally:
        install(before)


@contextlib.contextmanager
def whole_upsampling() -> Iterator[None]:
    autograd, composite = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    with _lock, contextlib.ExitStack() as stack:
        for op, with_sizes in vector_overloads().items():
            whole = op.overloadpacket.default
            backward = getattr(aten, f"{op.overloadpacket.__name__}_backward").default
            declined = _declined if composite in whole.py_kernels else None
            stack.enter_context(with_kernels(op, {autograd: with_sizes, composite: with_sizes}))
            stack.enter_context(with_kernels(whole, {autograd: None, composite: declined}))
            stack.enter_context(with_kernels(backward, {DispatchKey.Meta: _gradient_like}))
        yield
