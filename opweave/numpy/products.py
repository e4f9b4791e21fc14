"""Products that sum over shared axes."""

import string
from collections.abc import Sequence
from typing import Any

from opweave.dialect.ops import Equation
from opweave.dsl import DType, Value, ops
from opweave.errors import ArgumentError, ShapeError
from opweave.numpy.arguments import (
    as_axes,
    as_dtype,
    broadcast_axes,
    common_dtype,
    converted,
    differ,
    operand,
)  # fmt: skip
from opweave.numpy.arrays import ndarray
from opweave.numpy.eager import run
from opweave.numpy.elementwise import conj, multiply
from opweave.numpy.indexing import diagonal
from opweave.numpy.joining import stack
from opweave.numpy.reductions import sum
from opweave.numpy.views import moveaxis, ravel, reshaped

__all__ = [
    "cross", "dot", "einsum", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "trace",
    "vdot", "vecdot", "vecmat",
]  # fmt: skip


def _product(a: Value, b: Value) -> Value:
    if a.dtype is DType.bool:
        return ops.cast(a, DType.int64) @ ops.cast(b, DType.int64) != 0
    return a @ b


def matmul(x1: Any, x2: Any, /) -> ndarray:
    a, b = operand(x1), operand(x2)
    dtype = common_dtype((a, b))

    def axes() -> Any:
        if not (a.ndim and b.ndim) or differ(a.shape[-1], b.shape[-min(b.ndim, 2)]):
            raise ShapeError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
        return broadcast_axes(a, b, cores=["mk"[-a.ndim :], "kn"[: b.ndim]])

    return run(lambda a, b: _product(converted(a, dtype), converted(b, dtype)), a, b, axes=axes)


def einsum(subscripts: str, /, *operands: Any, optimize: Any = True, dtype: Any = None) -> ndarray:
    """Einstein's notation. The operands are always multiplied in the cheapest order found."""
    if not operands:
        raise ArgumentError("einsum takes subscripts and at least one operand")
    arrays = [*map(operand, operands)]
    equation = Equation.parse(subscripts, [x.shape for x in arrays])
    dtype, order = (
        common_dtype(arrays) if dtype is None else as_dtype(dtype),
        tuple(equation.best_order()),
    )

    def axes() -> Any:
        pairs = (
            zip(letters, x.shape, strict=True)
            for letters, x in zip(equation.inputs, arrays, strict=True)
        )
        return [[c if size == equation.sizes[c] else 1 for c, size in pair] for pair in pairs]

    return run(
        lambda *xs: ops.einsum(subscripts, *(converted(x, dtype) for x in xs), order=order),
        *arrays,
        axes=axes,
    )


def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> ndarray:
    a, b = operand(x1), operand(x2)
    given = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    ours, theirs = as_axes(given[0], a.ndim), as_axes(given[1], b.ndim)
    if len(ours) != len(theirs) or any(
        differ(a.shape[i], b.shape[j]) for i, j in zip(ours, theirs, strict=True)
    ):
        raise ShapeError(
            f"shapes {a.shape} and {b.shape} are not aligned in the axes {ours} and {theirs}"
        )
    left, shared = string.ascii_letters[: a.ndim], dict(zip(theirs, ours, strict=True))
    right = "".join(
        left[shared[j]] if j in shared else string.ascii_letters[a.ndim + j] for j in range(b.ndim)
    )
    kept = "".join(c for c in left + right if (c in left) != (c in right))
    return einsum(f"{left},{right}->{kept}", a, b)


def dot(a: Any, b: Any) -> ndarray:
    x, y = operand(a), operand(b)
    if not (x.ndim and y.ndim):
        return multiply(x, y)
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


def inner(a: Any, b: Any, /) -> ndarray:
    x, y = operand(a), operand(b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else multiply(x, y)


def _conjugated(x: Any) -> ndarray:
    return conj(x) if (x := operand(x)).dtype.kind == "c" else x


def vdot(a: Any, b: Any, /) -> ndarray:
    return matmul(_conjugated(ravel(a)), ravel(b))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> ndarray:
    a, b = moveaxis(_conjugated(x1), axis, -1), moveaxis(x2, axis, -1)
    if differ(a.shape[-1], b.shape[-1]):
        raise ShapeError(f"vecdot: the vectors have the lengths {a.shape[-1]} and {b.shape[-1]}")
    return sum(a * b, -1, common_dtype((a, b)))


def matvec(x1: Any, x2: Any, /) -> ndarray:
    return matmul(x1, operand(x2)[..., None])[..., 0]


def vecmat(x1: Any, x2: Any, /) -> ndarray:
    return matmul(_conjugated(x1)[..., None, :], x2)[..., 0, :]


def outer(a: Any, b: Any) -> ndarray:
    return ravel(a)[:, None] * ravel(b)


def kron(a: Any, b: Any) -> ndarray:
    x, y = operand(a), operand(b)
    first, second = ((1,) * (max(x.ndim, y.ndim) - z.ndim) + z.shape for z in (x, y))
    x, y = (
        reshaped(x, [n for size in first for n in (size, 1)]),
        reshaped(y, [n for size in second for n in (1, size)]),
    )
    return reshaped(x * y, [m * n for m, n in zip(first, second, strict=True)])


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> ndarray:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ShapeError("incompatible dimensions for cross product (dimension must be 3)")
    return stack(
        [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc
    )


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> ndarray:
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)
