"""MAX's names for traced values, and its `Weight`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from opweave.devices import DeviceRef
from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Shape, TensorType
from opweave.dims import DimLike
from opweave.errors import ArgumentError, ShapeError


class _Kind(type):
    """Tensors and buffers share one class, so `isinstance` has to look at a value's type."""

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Value | Weight) and x.is_buffer == (cls is BufferValue)

    def __call__(cls, x: Any) -> Value:
        value = ops.shape_to_tensor(x) if isinstance(x, Shape) else promotion.as_value(x)
        return value.buffer if cls is BufferValue else value.tensor


class TensorValue(Value, metaclass=_Kind):
    """Any traced tensor. `TensorValue(x)` converts a weight, array, number, dim or shape."""


class BufferValue(Value, metaclass=_Kind):
    """Any traced buffer. `BufferValue(x)` checks that `x` is one."""


class Weight:
    """A tensor that is known by name, and whose contents are supplied when a graph is compiled.

    It belongs to no graph, and acts as a traced tensor in whichever one uses it.
    """

    __array_ufunc__ = None  # Makes NumPy leave `array * weight` to us.
    is_buffer = False

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Iterable[DimLike],
        device: DeviceRef | None = None,
        quantization_encoding: Any = None,
        align: int | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"a weight's name is a string, not {name!r}")
        self.name, self.type = name, TensorType(dtype, shape, device)
        self.quantization_encoding, self.align = quantization_encoding, align
        self.dtype, self.shape, self.device = self.type.dtype, self.type.shape, self.type.device
        self.rank = self.type.rank
        if not self.type.is_static:
            raise ShapeError(f"the weight {name!r} needs a static shape, not {self.shape}")

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, {self.type})"

    def _traced(self) -> Value:
        return ops.constant_external(self.name, self.type)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Value, name):
            raise AttributeError(f"a Weight has no attribute {name!r}")
        return getattr(self._traced(), name)

    def __len__(self) -> int:
        return len(self._traced())

    def __bool__(self) -> bool:
        """True, so that `if self.bias:` tells a weight from None."""
        return True


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda weight, *others: getattr(weight._traced(), name)(*others)


# Python looks operators up on the class, without `__getattr__`.
_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem setitem iter".split()
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Weight, f"__{_name}__", _forwarded(f"__{_name}__"))
