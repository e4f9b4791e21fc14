"""Systems whose matrix is triangular."""

from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, with_checked_options
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.factorizations.batches import with_right_sides
from opweave.dialect.ops.factorizations.matrices import (
    COLUMNS,
    ROWS,
    Cut,
    computed,
    counted,
    in_blocks,
    product,
    stored,
    turned,
)  # fmt: skip
from opweave.dialect.ops.factorizations.methods import (
    Method,
    check_matrices,
    elements,
    for_each_matrix,
)  # fmt: skip
from opweave.dialect.ops.indexing.patterns import tril, triu
from opweave.dialect.ops.indexing.reordering import flip
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.joining import concat
from opweave.dialect.ops.shape.views import move_axis, unbatched
from opweave.dims import Size

__all__ = ["solve_triangular"]


BLOCK = 64


def _unrolled(a: Value, b: Value, unit_diagonal: bool) -> Value:
    solved: list[Value] = []
    for j, row in enumerate(elements(a)):
        rest = Cut(b)[j, :]
        for factor, earlier in zip(row, solved, strict=False):
            rest = rest - factor * earlier
        solved.append(rest if unit_diagonal else rest / row[j])
    return move_axis(concat([move_axis(row, -1, 0) for row in solved], 1), 0, -1)


def _unblocked(a: Value, b: Value, unit_diagonal: bool) -> Value:
    def step(j: Size, x: Value) -> list[Value]:
        rest = Cut(x)[j, :] - reductions.sum(turned(Cut(a)[j, :j]) * Cut(x)[:j, :], ROWS)
        return [stored(x, computed(rest if unit_diagonal else rest / Cut(a)[j, j]), j, 0)]

    return counted(b.shape[ROWS], [b], step)[0]


def _blocked(a: Value, b: Value, unit_diagonal: bool) -> Value:
    def step(k: Size, stop: Size, x: Value) -> list[Value]:
        rest = Cut(x)[k:stop, :] - product(Cut(a)[k:stop, :k], Cut(x)[:k, :])
        return [stored(x, _unblocked(Cut(a)[k:stop, k:stop], rest, unit_diagonal), k, 0)]

    return in_blocks(b.shape[ROWS], BLOCK, [b], step)[0]


_METHODS = {Method.UNROLLED: _unrolled, Method.UNBLOCKED: _unblocked, Method.BLOCKED: _blocked}


def substituted(
    method: Method, a: Value, b: Value, lower: bool = True, unit_diagonal: bool = False
) -> Value:
    """An upper triangle is a lower one with its rows and columns in reverse."""
    if lower:
        return _METHODS[method](a, b, unit_diagonal)
    return flip(_METHODS[method](flip(a, (ROWS, COLUMNS)), flip(b, ROWS), unit_diagonal), ROWS)


@composite(name="solve_triangular")
def _solve(a: Value, b: Value, lower: bool, unit_diagonal: bool) -> Value:
    """The `x` for which a triangle of `a`, times `x`, is `b`."""
    check_matrices(a, square=True)

    def algorithm(method: Method, a: Value, b: Value) -> list[Value]:
        return [substituted(method, a, b, lower, unit_diagonal)]

    return for_each_matrix(algorithm, [a, b], a.shape[-1])[0]


def _triangle(op: Op, x: Value) -> Value:
    """The part of `x` in the places that the op reads."""
    return tril(x, -op.unit_diagonal) if op.lower else triu(x, +op.unit_diagonal)


@_solve.jvp
def _(op: Op, da: Value | None, db: Value | None) -> Value:
    db = promotion.dense(db, op.result)
    return op.again(op.operands[0], db if da is None else db - _triangle(op, da) @ op.result)


@_solve.vjp
def _(op: Op, g: Value) -> list[Value]:
    db = op.again(op.operands[0].T, g, lower=not op.lower)
    return [_triangle(op, -(db @ op.result.T)), db]


@_solve.batch
def _(op: Op, a: Value, b: Value) -> Value:
    shared = unbatched(a)
    return with_right_sides(op.again, a if shared is None else shared, b)


@with_checked_options
def solve_triangular(a: Any, b: Any, lower: bool = False, unit_diagonal: bool = False) -> Value:
    """The `x` with `a @ x == b`, where only the upper or the `lower` triangle of `a` is read.

    `b` is a vector or a matrix, and batches broadcast. With `unit_diagonal`, the diagonal counts as
    ones. A zero on it gives infinities or NaN.
    """
    return with_right_sides(lambda *xs: _solve(*xs, lower, unit_diagonal), *promotion.promote(a, b))
