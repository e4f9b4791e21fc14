"""MAX's `Weight`, its shards, and the records that describe a weight's contents."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from opweave.devices import CPU, DeviceRef
from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Shape, TensorType
from opweave.dims import DimLike
from opweave.dsl import tracing
from opweave.dsl.max.sharding import ShardingStrategy
from opweave.dtypes import DType, as_dtype
from opweave.errors import ArgumentError, ShapeError
from opweave.runtime.memory.array import Buffer, to_numpy


class Weight:
    """A tensor that is known by name, and whose contents are supplied when a graph is compiled.

    It belongs to no graph, and acts as a traced tensor in whichever one uses it.
    """

    __array_ufunc__ = None  # Makes NumPy leave `array * weight` to us.
    is_buffer = False
    shard_idx: int | None = None

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Iterable[DimLike],
        device: DeviceRef | None = None,
        quantization_encoding: Any = None,
        align: int | None = None,
        sharding_strategy: ShardingStrategy | None = None,
        _placeholder: bool = False,
        _has_alias: bool = False,
    ) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"a weight's name is a string, not {name!r}")
        declared = TensorType(dtype, shape, device)
        self.name, self.dtype, self.device = name, declared.dtype, declared.device
        self._shape = declared.shape  # MAX's layers set it when they load a quantised weight.
        self._place = device
        self.quantization_encoding, self.align = quantization_encoding, align
        self.sharding_strategy = sharding_strategy
        self.original_dtype_and_shape = self.dtype, self.shape
        if not declared.is_static:
            raise ShapeError(f"the weight {name!r} needs a static shape, not {self.shape}")

    @property
    def shape(self) -> Shape:
        return Shape(self._shape)

    @property
    def rank(self) -> int:
        return len(self._shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self._shape, self._place)

    def shard(self, devices: Iterable[DeviceRef]) -> list[Weight]:
        """A part for each device, as `sharding_strategy` cuts them."""
        strategy = self.sharding_strategy
        if self.shard_idx is not None:
            raise ArgumentError(f"the weight {self.name!r} is a shard already")
        if strategy is None:
            raise ArgumentError(f"the weight {self.name!r} has no sharding_strategy")
        return [_Shard(self, strategy, i, device) for i, device in enumerate(devices)]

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
_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor divmod".split()
_OTHERS = "eq ne lt le gt ge neg pos abs invert round getitem setitem iter".split()
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Weight, f"__{_name}__", _forwarded(f"__{_name}__"))


class _Shard(Weight):
    """One device's part of a weight. Only the whole is in a registry."""

    def __init__(
        self, whole: Weight, strategy: ShardingStrategy, index: int, device: DeviceRef
    ) -> None:
        self._cut = functools.partial(strategy, whole, index)
        function, _ = tracing.trace("shard", self._cut, [], CPU, tracing.Recorder({}))
        (part,) = function.body.types
        name, encoding = f"{whole.name}[{index}]", whole.quantization_encoding
        super().__init__(name, part.dtype, part.shape, device, encoding, whole.align, strategy)
        self.shard_idx = index

    def _traced(self) -> Value:
        return promotion.moved(self._cut(), self.device)


@dataclass
class WeightData:
    """A weight's contents, with the name and the type that a checkpoint gives them."""

    data: Any
    name: str
    dtype: DType
    shape: Shape
    quantization_encoding: ops.QuantizationEncoding | None = None

    @classmethod
    def from_numpy(cls, arr: Any, name: str) -> WeightData:
        return cls(arr, name, DType.from_numpy(arr.dtype), Shape(arr.shape))

    def astype(self, dtype: DType) -> WeightData:
        if (dtype := as_dtype(dtype)) is self.dtype:
            return self
        return replace(self, data=Buffer(to_numpy(self.data).astype(dtype.to_numpy())), dtype=dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()


@dataclass(frozen=True)
class QuantizationConfig:
    """How a GPTQ checkpoint was quantised. MAX's layers import it; `qmatmul` refuses it."""

    quant_method: str
    bits: int
    group_size: int
    desc_act: bool = False
    sym: bool = False
