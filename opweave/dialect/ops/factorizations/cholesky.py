"""The Cholesky factor. Each column or panel is updated by those to its left, and then final."""

import math

from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.factorizations.batches import adjoint, eye, hermitian_part, over_the_batch
from opweave.dialect.ops.factorizations.matrices import (
    ROWS,
    Cut,
    column_numbers,
    counted,
    diagonal,
    in_blocks,
    product,
    row_numbers,
    spoiled,
    stored,
    turned,
)  # fmt: skip
from opweave.dialect.ops.factorizations.methods import (
    Method,
    assembled,
    check_matrices,
    elements,
    for_each_matrix,
)  # fmt: skip
from opweave.dialect.ops.factorizations.triangular import solve_triangular
from opweave.dialect.ops.indexing.patterns import tril
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.math.complex_numbers import conj
from opweave.dialect.ops.math.elementary import sqrt
from opweave.dialect.ops.math.logic import is_nan, where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.creation import zeros_like
from opweave.dims import Size

__all__ = ["cholesky"]


PANEL = 32


def _root(pivot: Value) -> Value:
    return sqrt(where(pivot.real > 0, pivot.real, math.nan))


def _unrolled(a: Value) -> Value:
    factor = elements(a)
    for i, row in enumerate(factor):
        for j in range(i + 1):
            for k in range(j):
                row[j] = row[j] - row[k] * conj(factor[j][k])
            row[j] = convert(_root(row[j]), a.dtype) if i == j else row[j] / factor[j][j].real
        row[i + 1 :] = map(zeros_like, row[i + 1 :])
    fails = is_nan(factor[-1][-1])  # A NaN reaches every later pivot.
    return assembled([[spoiled(x, fails) for x in row] for row in factor])


def _panel(a: Value) -> Value:
    """The first columns of the factor. Each is kept as a row, so that its elements are adjacent."""

    def step(j: Size, columns: Value) -> list[Value]:
        at = Cut(columns)
        rest = at[j, j:] - reductions.sum(at[:j, j:] * conj(at[:j, j]), ROWS)
        root = _root(Cut(rest)[:, 0])
        return [stored(columns, where(column_numbers(rest) == 0, root, rest / root), j, j)]

    factor = turned(counted(turned(a).shape[ROWS], [turned(a)], step)[0])
    return where(row_numbers(a) >= column_numbers(a), factor, 0)


def _blocked(a: Value) -> Value:
    def step(k: Size, stop: Size, factor: Value) -> list[Value]:
        done = product(Cut(factor)[k:, :k], conj(Cut(factor)[k:stop, :k]), "mk,nk->mn")
        return [stored(factor, _panel(Cut(a)[k:, k:stop] - done), k, k)]

    return in_blocks(a.shape[ROWS], PANEL, [zeros_like(a)], step)[0]


def _factor(method: Method, a: Value) -> list[Value]:
    if method is Method.UNROLLED:
        return [_unrolled(a)]
    factor = _blocked(a) if method is Method.BLOCKED else _panel(a)
    return [spoiled(factor, reductions.any(is_nan(diagonal(factor)), ROWS))]


@composite()
def cholesky(a: Value) -> Value:
    """The lower triangular `l` with `l @ conj(l).T == a`, for each matrix in the last two axes.

    Only the lower triangle of `a` is read, and derivatives take `a` to stay Hermitian. A matrix
    that is not positive definite gives NaN throughout.
    """
    check_matrices(a, square=True)
    return for_each_matrix(_factor, [a], a.shape[-1])[0]


@cholesky.jvp
def _(op: Op, da: Value) -> Value:
    factor = op.result
    half = solve_triangular(factor, hermitian_part(da), lower=True)
    inner = solve_triangular(factor, adjoint(half), lower=True)
    return tril(factor @ where(eye(da.shape[-2:]), inner / 2, tril(inner)))


cholesky.batch(over_the_batch)
