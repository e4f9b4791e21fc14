"""Tensor and buffer types: a dtype, a shape with symbolic dims, and a device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from types import GenericAlias
from typing import Any, Self, SupportsIndex, TypeAlias, overload

import numpy as np

from opweave import dims, grammar, trees
from opweave.devices import CPU, DeviceRef
from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dims import Dim, DimLike, Size
from opweave.dtypes import DType, as_dtype
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.size_questions import is_tracing, user_asks

MAX_RANK = 32
MAX_ELEMENTS = 2**60


class Shape(tuple[Size, ...]):
    """A tuple of sizes, each an int or a `Dim`. It also equals, and adds to, a list of them."""

    def __new__(cls, sizes: Iterable[DimLike] = ()) -> Self:
        if type(sizes) is cls:
            return sizes
        if isinstance(sizes, str) or not isinstance(sizes, Iterable):
            raise ArgumentError(f"a shape is a sequence of dims, not {sizes!r}")
        return super().__new__(cls, [s if type(s) is int else dims.as_size(s) for s in sizes])

    def __eq__(self, other: object) -> Any:
        if is_tracing.get() and isinstance(other, tuple | list) and user_asks():
            return self._equals(other)
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> Any:
        if is_tracing.get() and isinstance(other, tuple | list) and user_asks():
            return not same if isinstance(same := self._equals(other), bool) else ~same
        return not self == other

    def _equals(self, other: Sequence[Any]) -> Any:
        """The answer if it holds for every size, or else a traced one. A name is a spelling."""
        answers = [
            a == b if isinstance(b, str | None) else dims.equals(a, b)
            for a, b in zip(self, other, strict=False)
        ]
        traced = [x for x in answers if not isinstance(x, bool | np.bool_)]
        if len(self) != len(other) or any(x is False or x is np.False_ for x in answers):
            return False
        return functools.reduce(operator.and_, traced) if traced else True

    __hash__ = tuple.__hash__

    @overload
    def __getitem__(self, index: SupportsIndex) -> Size: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Size, ...]: ...
    def __getitem__(self, index: Any) -> Any:
        found = _item(self, index)
        return _new(_Part, found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        """With a list it gives a list, as in MAX, and with a plain tuple a plain tuple."""
        if isinstance(other, Shape):
            return _new(_Part, (*self, *other))
        return [*self, *other] if isinstance(other, list) else tuple.__add__(self, other)

    def __radd__(self, other: Any) -> Any:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def copy(self) -> list[Size]:
        """A list, since a copy is made to be changed."""
        return [*self]

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self))}]"

    @property
    def rank(self) -> int:
        return len(self)

    @property
    def static_dims(self) -> list[int]:
        return [size for size in self if isinstance(size, int)]

    @property
    def parameters(self) -> list[Dim]:
        """The named dims that it depends on."""
        return [dims.symbol(name) for size in self for name in sorted(dims.symbols(size))]

    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self)

    def replace(self, axis: int, *sizes: Size) -> Shape:
        """This shape with `sizes`, of which there may be none or several, in place of an axis."""
        return Shape((*self[:axis], *sizes, *self[axis + 1 :]))


@trees.like_tuple
class _Part(Shape):
    """A slice or a sum of shapes. In a nest it is a tuple of sizes, where a shape is one leaf."""


_item, _new = tuple.__getitem__, tuple.__new__


class ShapedType:
    """What the types of tensors and of buffers share. MAX calls it `Type`."""

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)  # MAX programs annotate with `Type[Any]`.

    def __init__(self, dtype: Any, shape: Iterable[DimLike], device: Any = None) -> None:
        self.dtype: DType = as_dtype(dtype)
        self.shape = Shape(shape)
        self.device = CPU if device is None else DeviceRef.from_device(device)
        self._is_placed = device is not None
        self._key = type(self), self.dtype, tuple(self.shape), self.device
        if self.rank > MAX_RANK:
            raise ShapeError(f"a tensor may have {MAX_RANK} axes, not {self.rank}")
        count = 1
        for size in self.shape:
            if not isinstance(size, int):
                dims.check_spelling(size)
            elif size < 0:
                raise ShapeError(f"the shape {self.shape} has a negative size")
            else:
                count *= size or 1
        if count > MAX_ELEMENTS:
            raise ShapeError(f"the shape {self.shape} has more than 2**60 elements")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return dims.product(self.shape)

    @property
    def is_static(self) -> bool:
        return self.shape.is_static()

    @property
    def parameters(self) -> list[Dim]:
        return self.shape.parameters

    def num_elements(self) -> int:
        return int(self.size)

    def _placed(self, device: DeviceRef) -> Self:
        """On `device`, unless it was made with one."""
        return self if self._is_placed else type(self)(self.dtype, self.shape, device)

    def cast(self, dtype: DType) -> Self:
        return type(self)(dtype, self.shape, self.device)

    def with_shape(self, shape: Iterable[DimLike]) -> Self:
        return type(self)(self.dtype, shape, self.device)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShapedType):
            return False
        if self is other or self._key == other._key:
            return True
        # Sizes that are spelled differently may yet be equal in a call. `bool` then raises.
        is_asked = is_tracing.get() and user_asks() and self.with_shape(other.shape) == other
        return is_asked and bool(self.shape._equals(other.shape))

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}" + (f" on {self.device}" if self.device != CPU else "")


class TensorType(ShapedType):
    """The type of an immutable tensor. A string in `shape` is a symbolic dim."""

    def __init__(
        self, dtype: Any, shape: Iterable[DimLike], device: Any = None, _layout: Any = None
    ) -> None:
        super().__init__(dtype, shape, device)

    @staticmethod
    def parse(text: str, device: DeviceRef = CPU) -> TensorType:
        """The type that a string such as `"f32[batch, 768]"` spells."""
        name, *sizes = grammar.parse(text, "type").children
        return TensorType(as_dtype(str(name)), map(dims.from_tree, sizes), device)

    def as_buffer(self) -> BufferType:
        return BufferType(self.dtype, self.shape, self.device)

    def to_mlir(self) -> Any:
        return to_mlir(self)

    @staticmethod
    def from_mlir(type: Any) -> TensorType:
        found = from_mlir(type)
        if not isinstance(found, TensorType):
            raise DTypeError(f"{type} is not a tensor type")
        return found


class BufferType(ShapedType):
    """The type of a mutable buffer."""

    def as_tensor(self) -> TensorType:
        return TensorType(self.dtype, self.shape, self.device)

    def to_mlir(self) -> Any:
        return to_mlir(self)

    def __repr__(self) -> str:
        return f"Buffer {super().__repr__()}"


Type: TypeAlias = TensorType | BufferType

_ELEMENTS = {d: "i1" if d is DType.bool else d.value.replace("u", "ui") for d in DType}
_ELEMENTS |= {DType.complex64: "complex<f32>", DType.complex128: "complex<f64>"}
_DTYPES = {text: dtype for dtype, text in _ELEMENTS.items()}


@functools.lru_cache(maxsize=4096)
def to_mlir(type_: Type) -> Any:
    """`tensor<?x4xf32, ["n"]>`: the encoding names each `?`, and any device but `cpu:0`."""
    with mlir.active():
        if isinstance(type_, BufferType):
            mlir.load_ow()
            return ir.DynamicType.get("ow.buffer", [ir.TypeAttr.get(to_mlir(type_.as_tensor()))])
        names = [ir.StringAttr.get(str(s)) for s in type_.shape if not isinstance(s, int)]
        encoding = ir.ArrayAttr.get(names) if names else None
        if type_.device != CPU:
            device = ir.StringAttr.get(str(type_.device))
            encoding = ir.DictAttr.get({"dims": ir.ArrayAttr.get(names), "device": device})
        dynamic = ir.ShapedType.get_dynamic_size()
        sizes = [size if isinstance(size, int) else dynamic for size in type_.shape]
        return ir.RankedTensorType.get(sizes, mlir.type_(_ELEMENTS[type_.dtype]), encoding)


@functools.lru_cache(maxsize=4096)
def is_mlir_buffer(type_: Any) -> bool:
    return str(type_).startswith("!ow.buffer")  # The bindings give such a type no class.


def from_mlir(type_: Any) -> Type:
    if is_mlir_buffer(type_):
        contents = ir.DynamicType(type_).params[0]
        if isinstance(contents := contents.maybe_downcast(), ir.TypeAttr):
            return TensorType.from_mlir(contents.value).as_buffer()
    if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in _DTYPES:
        raise DTypeError(f"{type_} is not a ranked tensor or a buffer of a supported dtype")
    names, device = type_.encoding, None
    if isinstance(names, ir.DictAttr) and "dims" in names and "device" in names:
        names, device = names["dims"], str(names["device"]).strip('"')
    found = [] if names is None else list(names) if isinstance(names, ir.ArrayAttr) else [names]
    unknown = sum(size < 0 for size in type_.shape)
    if len(found) != unknown or not all(isinstance(name, ir.StringAttr) for name in found):
        raise ShapeError(f'{type_} must name each dynamic size, as in tensor<?x4xf32, ["n"]>')
    shape = [found.pop(0).value if size < 0 else size for size in type_.shape]
    return TensorType(_DTYPES[str(type_.element_type)], shape, device)


DeviceRef.to_mlir = lambda device: ir.StringAttr.get(str(device), mlir.context())
