"""Ops that make a tensor from nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave import dims
from opweave.devices import DeviceRef
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Twin, Value
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.math.arithmetic import cast, convert
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape import patterned
from opweave.dialect.ops.shape.literals import inline, iota, size
from opweave.dialect.ops.shape.views import broadcast_to
from opweave.dims import DimLike
from opweave.dtypes import DType, as_dtype, integer_range
from opweave.errors import ArgumentError, DTypeError, TraceError
from opweave.runtime.memory.array import is_mutable, to_numpy

__all__ = ["constant", "constant_external", "full", "shape_to_tensor", "zeros_like"]

INLINE_ELEMENTS = 8  # A captured array with more becomes a weight, unless it has structure.


def placed(device: Any) -> DeviceRef:
    return scope.device if device is None else DeviceRef.from_device(device)


def _literal(value: Any, dtype: DType | None) -> Any:
    """A Python number or a nested list as an array."""
    try:
        natural = to_numpy(value)
    except ArgumentError:
        raise
    except ValueError:
        raise ArgumentError("the rows of a constant must all have one length") from None
    if natural.dtype.kind not in "biufc" and not (dtype and isinstance(value, int)):
        raise DTypeError(f"cannot make a constant of {value!r:.60}")
    if dtype is None:
        return natural.astype(np.float32) if natural.dtype.kind == "f" else natural
    if dtype.is_complex():
        with np.errstate(over="ignore"):
            return natural.astype(dtype.to_numpy())
    if natural.dtype.kind == "c":
        raise DTypeError(f"{value!r:.60} is complex, and does not fit {dtype}")
    if not dtype.is_float() or (natural.dtype.kind != "f" and dtype is DType.float16):
        natural = np.array(value, object)  # A list that mixes signs and 2**63 is otherwise f64.
        low, high = integer_range(dtype)
        for number in natural.flat:
            if not low <= number <= high or number != int(number):
                raise DTypeError(f"{number} does not fit {dtype}")
    with np.errstate(over="ignore"):
        return (natural.astype(float) if dtype.is_float() else natural).astype(dtype.to_numpy())


@wrapper
def constant(value: Any, dtype: DType | None = None, device: DeviceRef | None = None) -> Value:
    """A tensor from a number, a nested list or an array.

    Without `dtype`, Python floats give f32, integers i64 and complex numbers c128. A large array
    becomes a weight.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(value, Value):
        raise TraceError(f"a traced {value.type} is not a constant", "Use it as it is.")
    if is_mutable(value) and scope.recorder and scope.recorder.follows_max:
        value = np.array(value)  # MAX has no other kind of array.
    if is_mutable(value):  # As a constant, it would silently miss every later store.
        raise ArgumentError(
            "a graph cannot capture a dsl.Buffer",
            "Pass it as an argument. To freeze what it holds now, capture np.array(buffer).",
        )
    with graph.changed(device=placed(device)):
        if isinstance(value, np.generic) and dtype:
            value = value.item()
        if hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
            made = _captured(value)
        else:
            made = _captured(_literal(value, dtype), is_literal=True)
            if dtype is None and made.dtype.is_float():
                exact = _literal(value, DType.float64)
                made.twin = Twin(lambda: _captured(exact, is_literal=True))
        return convert(made, dtype or made.dtype)


def _captured(owner: Any, is_literal: bool = False) -> Value:
    recorder = scope.recorder
    if (is_literal or isinstance(owner, np.generic)) and owner.size <= INLINE_ELEMENTS:
        recorder = None
    weight = recorder and recorder.take(owner)
    array = weight.array if weight else to_numpy(owner)
    dtype = DType.from_numpy(array.dtype)
    if array.ndim and recorder and recorder.is_named(owner):
        return recorder.weight(weight, owner)  # type: ignore[no-any-return]
    if array.size > INLINE_ELEMENTS or (array.ndim and not array.size):
        notes = weight.notes if weight else {}  # The array may have been edited since it was seen.
        if "structure" not in notes:
            notes["structure"] = patterned.recognize(array)
        if notes["structure"]:
            return notes["structure"]()  # type: ignore[no-any-return]
        if recorder:
            return recorder.weight(weight, owner)  # type: ignore[no-any-return]
    return inline(np.array(array, dtype.to_numpy()))


@wrapper
def constant_external(name: str, type: TensorType) -> Value:
    """The weight called `name`, which `dsl.graph(weights=...)` supplies."""
    if not isinstance(name, str) or not isinstance(type, TensorType) or not type.is_static:
        raise ArgumentError(f"expected a name and a static TensorType, got {name!r} and {type!r}")
    graph.current_block()
    return scope.recorder.external(name, type._placed(scope.device))  # type: ignore[no-any-return]


def full(shape: Sequence[DimLike], value: Any, dtype: DType | None = None) -> Value:
    """A tensor with `value`, which may be traced, in every element. Its dtype is `constant`'s."""
    if not isinstance(value, Value | dims.Dim):
        return promotion.conform(constant(value, dtype), Shape(shape))
    fill = promotion.as_value(value)
    if dtype is not None:
        fill = (promotion.fitted if promotion.is_weak(value) else cast)(fill, as_dtype(dtype))
    promotion.check_rank(fill, 0, "the value")
    return broadcast_to(fill, shape)


def zeros_like(x: Any, dtype: DType | None = None) -> Value:
    """Zeros with the shape, the device and by default the dtype of `x`."""
    x = promotion.as_value(x)
    with graph.changed(device=x.device):
        return full(x.shape, 0, dtype or x.dtype)


@composite()
def shape_to_tensor(shape: Shape) -> Value:
    """The sizes in `shape`, as a rank-1 i64 tensor."""
    position, sizes = iota([len(shape)], 0), full([len(shape)], 0, DType.int64)
    for axis, dim in enumerate(shape):
        sizes = where(position == axis, size(dim), sizes)
    return sizes
