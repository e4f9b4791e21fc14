"""The traced value: what a graph's function computes with."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from opweave.devices import DeviceRef
from opweave.dialect.types import BufferType, Shape, TensorType, Type
from opweave.dtypes import DType
from opweave.errors import ArgumentError, ShapeError, TraceError

if TYPE_CHECKING:
    from opweave.dialect.graph import Block, Op
    from opweave.dialect.twins import Twin


def _op(name: str) -> Callable[..., Value]:
    # Looked up late, because the ops are written in terms of this class.
    return getattr(sys.modules["opweave.dialect.ops"], name)  # type: ignore[no-any-return]


def _method(name: str, swap: bool = False) -> Callable[..., Value]:
    def method(*args: Any, **kwargs: Any) -> Value:
        return _op(name)(*(args[::-1] if swap else args), **kwargs)

    return method


def _bits(logical: str, bitwise: str) -> Callable[..., Value]:
    def method(self: Value, *other: Any) -> Value:
        return _op(logical if self.dtype is DType.bool else bitwise)(self, *other)

    return method


class Value:
    """A tensor or buffer inside a graph. It has a type, and no contents until the graph runs."""

    __array_ufunc__ = None  # Makes NumPy leave `array * value` to us.
    is_weak = False  # Whether it is a Python scalar, which takes the dtype of what it meets.
    twin: Twin | None = None  # The same in f64, if it is made from Python floats alone.

    def __init__(self, type: Type, block: Block, op: Op | None = None) -> None:
        self.type, self.block, self.op = type, block, op

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def device(self) -> DeviceRef:
        return self.type.device

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    ndim = rank

    @property
    def is_buffer(self) -> bool:
        return isinstance(self.type, BufferType)

    @property
    def tensor_type(self) -> TensorType:
        """The type of the contents."""
        return self.type.as_tensor() if isinstance(self.type, BufferType) else self.type

    @property
    def tensor(self) -> Value:
        if self.is_buffer:
            raise ArgumentError(f"expected a tensor, got a {self.type}", "Use ops.buffer_load.")
        return self

    @property
    def buffer(self) -> Value:
        if not self.is_buffer:
            raise ArgumentError(f"expected a buffer, got the tensor {self.type}")
        return self

    @property
    def T(self) -> Value:  # noqa: N802
        """The last two axes swapped, as in MAX."""
        return self.transpose(-1, -2) if self.rank > 1 else self

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def __bool__(self) -> NoReturn:
        raise TraceError(
            f"a traced {self.type} has no truth value while the graph is traced",
            "Branch with ops.cond, loop with ops.while_loop, or choose elements with ops.where."
            + " To demand a symbolic size, use ops.rebind." * self.is_weak,
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"a traced {self.type} has no contents while the graph is traced",
            "Compute with ops, and return the result from the graph.",
        )

    __int__ = __float__ = __array__

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError(f"{self.type} has no axis to iterate over")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Value:
        return _op("index")(_op("buffer_load")(self) if self.is_buffer else self, index)

    def __setitem__(self, index: Any, source: Any) -> None:
        if not self.is_buffer:
            raise TraceError(
                f"the tensor {self.type} cannot be assigned to",
                "Use a buffer, or make a new tensor with ops.where or ops.scatter.",
            )
        _op("buffer_store_slice")(self, source, index if isinstance(index, tuple) else [index])

    def __pos__(self) -> Value:
        return self

    __hash__ = object.__hash__
    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", True)
    __mod__, __rmod__ = _method("mod"), _method("mod", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", True)
    __lshift__, __rlshift__ = _method("bitwise_left_shift"), _method("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _method("bitwise_right_shift"), _method("bitwise_right_shift", True)
    __and__ = __rand__ = _bits("logical_and", "bitwise_and")
    __or__ = __ror__ = _bits("logical_or", "bitwise_or")
    __xor__ = __rxor__ = _bits("logical_xor", "bitwise_xor")
    __invert__ = _bits("logical_not", "bitwise_not")
    __neg__, __abs__ = _method("negate"), _method("abs")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __gt__, __lt__ = _method("greater"), _method("greater", True)
    __ge__, __le__ = _method("greater_equal"), _method("greater_equal", True)

    argmax, argmin = _method("argmax"), _method("argmin")
    broadcast_to, rebind = _method("broadcast_to"), _method("rebind")
    cast = astype = _method("cast")
    flatten, reshape = _method("flatten"), _method("reshape")
    max, min = _method("reduce_max"), _method("reduce_min")
    mean, sum = _method("mean"), _method("sum")
    permute, transpose = _method("permute"), _method("transpose")
    print, to = _method("print"), _method("transfer_to")
    stdev, var = _method("stdev_method"), _method("var_method")
