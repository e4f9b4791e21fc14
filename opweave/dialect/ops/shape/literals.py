"""The primitives that have no operands: constants, positions and the values of dims."""

from collections.abc import Sequence

import numpy as np

from opweave import dims
from opweave.devices import CPU, DeviceRef
from opweave.dialect.core import scalar
from opweave.dialect.core.definition import primitive
from opweave.dialect.core.elementwise import Reader
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import DimParameter, normalize_axis
from opweave.dialect.core.scalar import Index, Scalar
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.math.complex_numbers import complex_op
from opweave.dims import DimLike
from opweave.dtypes import DType
from opweave.errors import DTypeError

__all__ = ["constant_op", "empty", "inline", "iota", "iota_op", "size", "size_op"]


@primitive(name="constant")
def constant_op(value: np.ndarray, device: DeviceRef = CPU) -> TensorType:
    """A tensor whose elements are in the IR."""
    if value.dtype.kind == "c":
        raise DTypeError("a complex constant is the ow.complex of two real ones")
    return TensorType(value.dtype, value.shape, device)


@constant_op.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    """Only for one element: the planner keeps larger constants in memory."""
    bits = op.value.reshape(1).view(f"u{op.value.itemsize}").item()
    return Scalar.make("constant", op.result.dtype, detail=bits)


def inline(array: np.ndarray) -> Value:
    """A constant in the IR, however large it is."""
    if array.dtype.kind == "c":
        return complex_op(inline(np.array(array.real)), inline(np.array(array.imag)))
    return constant_op.emit((), {"value": array, "device": scope.device})[0]


@primitive()
def empty(type: TensorType) -> TensorType:
    """A tensor with any contents, for a later op to overwrite."""
    return type


@primitive(name="iota")
def iota_op(shape: Shape, axis: int, device: DeviceRef = CPU) -> TensorType:
    """Each element's own position along `axis`, as i64."""
    normalize_axis(axis, len(shape))
    return TensorType(DType.int64, shape, device)


iota_op.element(lambda op, at, read: scalar.index(at[op.axis]))


def iota(shape: Sequence[DimLike], axis: int) -> Value:
    """Each element's own position along `axis`, as i64. It costs no memory."""
    return iota_op(shape, normalize_axis(axis, len(shape)), scope.device)


@primitive(name="size")
def size_op(dim: DimParameter, device: DeviceRef = CPU) -> TensorType:
    """The value of a dim, as a rank-0 i64."""
    return TensorType(DType.int64, [], device)


size_op.element(lambda op, at, read: scalar.index(op.dim))


def size(dim: DimLike) -> Value:
    """The value of a dim, as a rank-0 i64."""
    dim = dims.as_size(dim)
    if isinstance(dim, int) and not -(2**63) <= dim < 2**63:
        raise DTypeError(f"{dim} does not fit {DType.int64}")
    return inline(np.array(dim, np.int64)) if isinstance(dim, int) else size_op(dim, scope.device)
