"""MAX's names for traced values."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Shape
from opweave.dims import Dim
from opweave.dsl.max.driver import DLPackArray
from opweave.dsl.max.weights import Weight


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


TensorValueLike: TypeAlias = TensorValue | Shape | Dim | int | float | np.number | DLPackArray
BufferValueLike: TypeAlias = BufferValue
