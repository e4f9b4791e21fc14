"""What the ops and their derivatives share, for plain tensors of `[..., rows, columns]`."""

from collections.abc import Callable, Sequence

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.factorizations.methods import check_matrices
from opweave.dialect.ops.indexing.gathers import take
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.math.complex_numbers import complex_op, conj
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import move_axis, reshape
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ShapeError


def adjoint(x: Value) -> Value:
    return conj(x).T


def hermitian_part(x: Value) -> Value:
    return (x + adjoint(x)) / 2


def eye(shape: Sequence[Size], dtype: DType = DType.bool) -> Value:
    return convert(iota(shape, -2) == iota(shape, -1), dtype)


def diagonal_of(x: Value) -> Value:
    shape = [*x.shape[:-2], dims.minimum(*x.shape[-2:])]
    return take(x, [*(iota(shape, axis) for axis in range(len(shape))), iota(shape, -1)])


def imaginary_part(x: Value) -> Value:
    """`1j * imag(x)`, which for a real tensor is 0."""
    zeros = promotion.dense(None, x.real)
    return complex_op(zeros, x.imag) if x.dtype.is_complex() else zeros


def over_the_batch(op: Op, *operands: Value) -> tuple[Value, ...]:
    """The batching rule of an op that takes any number of first axes."""
    return op.again_for_all(*operands)


def with_right_sides(solver: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """Calls `solver` on batches of one shape. A vector `b` is one column.

    If one matrix serves a whole batch of right sides, they become its columns.
    """
    check_matrices(a)
    if not b.rank or a.shape[-2] != b.shape[-min(b.rank, 2)]:
        raise ShapeError(f"the right side {b.type} must have as many rows as the matrix {a.type}")
    if b.rank == 1:
        x = with_right_sides(solver, a, reshape(b, [*b.shape, 1]))
        return reshape(x, x.shape[:-1])
    batch = promotion.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = promotion.conform(b, [*batch, *b.shape[-2:]])
    if a.rank > 2 or not batch:
        return solver(promotion.conform(a, [*batch, *a.shape[-2:]]), b)
    columns = move_axis(b, -2, 0)
    x = solver(a, reshape(columns, [a.shape[0], dims.product(columns.shape[1:])]))
    return move_axis(reshape(x, [x.shape[0], *columns.shape[1:]]), 0, -2)
