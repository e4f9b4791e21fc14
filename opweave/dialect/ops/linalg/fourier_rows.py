"""The Fourier transform that a CPU has a kernel for: of short rows, with small factors."""

import math
from typing import Literal

from opweave import dims
from opweave.dialect.core import promotion, scalar
from opweave.dialect.core.definition import primitive
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.scalar import Scalar
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import reshape
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ShapeError

__all__ = ["fourier_rows"]

Kind = Literal["complex", "of_real", "to_real"]
MOST_POINTS = 2**13
_SMOOTH = (2 * 3 * 5 * 7 * 11 * 13) ** 13


def has_kernel(length: Size, kind: Kind) -> bool:
    if not isinstance(length, int) or (kind != "complex" and length % 2):
        return False
    points = length if kind == "complex" else length // 2
    return 1 < points <= MOST_POINTS and _SMOOTH % points == 0


@primitive()
def fourier_rows(x: Value, length: int, kind: Kind, scale: float = 1.0) -> TensorType:
    """`scale` times the transform of each row. A complex number is two elements side by side.

    The spectrum of a real signal has `length // 2 + 1` numbers. `"to_real"` is the inverse.
    """
    promotion.check_dtype(x, [DType.float32, DType.float64])
    sizes = {"complex": [2 * length] * 2, "of_real": [length, length + 2]}
    given, made = sizes.get(kind, [length + 2, length])
    if not has_kernel(length, kind) or x.rank != 2 or x.shape[1] != given:
        raise ShapeError(
            f"there is no transform of the kind {kind} and length {length} for {x.type}"
        )
    return x.tensor_type.with_shape([x.shape[0], made])


def coefficient(op: Op, given: Size, made: Size) -> Scalar:
    """What an element of a row is multiplied by, for an element of the result."""
    j, p = (given, 0) if op.kind == "of_real" else (given // 2, given % 2)
    k, q = (made, 0) if op.kind == "to_real" else (made // 2, made % 2)
    quarters = 4 * j * k + (p if op.kind == "to_real" else q - p + 4) * op.length
    turns = scalar.index(quarters - dims.quotient(quarters, 4 * op.length) * 4 * op.length)
    found = scalar.apply("math.cos", turns.cast(DType.float64) * (math.tau / 4 / op.length))
    if op.kind == "to_real":  # All but the first and the last stand for their mirror images too.
        found = scalar.select(scalar.within(j - 1, op.length // 2 - 1), found * 2, found)
    return (found * float(op.scale)).cast(op.result.dtype)


@fourier_rows.transpose
def _(op: Op, g: Value) -> list[Value]:
    position = iota([op.length + 2], 0)
    is_mirrored = (position >= 2) & (position < op.length)
    if op.kind == "of_real":
        return [op.again(where(is_mirrored, g / 2, g), kind="to_real")]
    if op.kind == "to_real":
        spectrum = op.again(g, kind="of_real")
        return [where(is_mirrored, spectrum * 2, spectrum)]
    is_real = iota([2 * op.length], 0) & 1 == 0
    found = op.again(where(is_real, g, -g))
    return [where(is_real, found, -found)]


@fourier_rows.batch
def _(op: Op, x: Value) -> Value:
    found = op.again(reshape(x, [x.shape[0] * x.shape[1], x.shape[2]]))
    return reshape(found, [*x.shape[:2], found.shape[1]])
