"""The singular value decomposition, and least squares by it.

The eigenvectors of `a^H a` make the columns of `a` orthogonal, to within a rounding error of the
longest one's square. That settles the long columns. The rest go round again on their own, and each
round squares how short a column may be, so a matrix takes five at most. QR then gives `u`.
"""

from collections.abc import Sequence
from typing import Any

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.control.flow import cond, while_loop
from opweave.dialect.ops.factorizations.batches import (
    adjoint,
    diagonal_of,
    eye,
    imaginary_part,
    over_the_batch,
    with_right_sides,
)  # fmt: skip
from opweave.dialect.ops.factorizations.eigh import eigenvectors, over_gaps
from opweave.dialect.ops.factorizations.matrices import as_dim, precision, scale_of, spoiled
from opweave.dialect.ops.factorizations.methods import check_matrices, doubled
from opweave.dialect.ops.factorizations.qr import qr, with_complement
from opweave.dialect.ops.indexing.reordering import flip
from opweave.dialect.ops.math.arithmetic import convert, maximum, minimum
from opweave.dialect.ops.math.complex_numbers import conj
from opweave.dialect.ops.math.logic import is_inf, where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.scans import cumulative
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.literals import size
from opweave.dialect.ops.shape.slicing import narrow, pad, update_slice
from opweave.dialect.ops.shape.views import rebind_op, reshape, squeeze, unsqueeze
from opweave.dims import Size
from opweave.dtypes import DType, real_dtype

__all__ = ["least_squares", "lstsq", "pinv", "svd"]

SLACK = 4.0  # The rounding errors of the largest singular value that a round may leave.
SLACK_WITH_SPARE_DIGITS = 2.0**22


def _orthogonalized(a: Value, slack: float, order: Size) -> list[Value]:
    """`a @ v` with orthogonal columns of falling length, and the unitary `v`."""
    *batch, _, n = a.shape

    def one_round(settled: Value, largest: Value, *matrices: Value) -> list[Value]:
        start = as_dim(settled, "settled")
        tails = [narrow(x, -1, start, n - start) for x in matrices]
        squares, turn = (flip(x) for x in eigenvectors(adjoint(tails[0]) @ tails[0], order))
        top = narrow(squares, -1, 0, 1)
        largest = maximum(largest, top)
        is_negligible = top <= largest * (slack * precision(a)) ** 2
        is_settled = (squares * largest * slack**2 >= top * top) | is_negligible
        counts = reductions.sum(convert(is_settled, DType.int64))
        fewest = minimum(reshape(reductions.reduce_min(counts, None), []), size(n - start))
        starts, steps = [*[size(0)] * (a.rank - 1), settled], [1] * a.rank
        turned = (
            update_slice(x, y @ turn, starts, steps) for x, y in zip(matrices, tails, strict=True)
        )
        return [settled + maximum(fewest, 1), largest, *turned]

    unit = eye([*batch, n, n], a.dtype)
    state = [size(0), full([*batch, 1], 0, real_dtype(a.dtype)), a, unit]
    return while_loop(state, lambda settled, *_: settled < size(n), one_round)[2:]


def _of_tall(given: Value, full_matrices: bool, order: Size) -> list[Value]:
    """`u`, the values and `v`. `order` is at least the number of columns."""
    a = doubled(given)
    scale = scale_of(a, (-2, -1))
    slack = SLACK if a.dtype is given.dtype else SLACK_WITH_SPARE_DIGITS
    columns, v = _orthogonalized(where(is_inf(scale), 0, a / scale), slack, order)
    q, r = qr(columns, "complete" if full_matrices else "reduced")
    lengths = rebind_op(diagonal_of(r).real, v.shape[:-1])
    is_reversed = pad(lengths < 0, [*[0, 0] * (a.rank - 2), 0, q.shape[-1] - v.shape[-1]])
    values = unsqueeze(cumulative(abs(lengths), Combiner.MIN), -2) * scale
    u, values, v = (
        spoiled(x, is_inf(scale)) for x in (where(unsqueeze(is_reversed, -2), -q, q), values, v)
    )
    return [
        convert(u, given.dtype),
        convert(squeeze(values, -2), real_dtype(given.dtype)),
        convert(v, given.dtype),
    ]


@composite()
def svd(a: Value, full_matrices: bool = False) -> tuple[Value, Value, Value]:
    """`(u, s, vh)` with `(u * s) @ vh == a` for each matrix. The singular values `s` fall.

    With `full_matrices`, `u` and `vh` are square. A matrix with an element that is not finite gives
    NaN throughout.
    """
    check_matrices(a)
    *batch, rows, columns = a.shape
    short, long = dims.minimum(rows, columns), dims.maximum(rows, columns)
    order = min((n for n in (rows, columns) if isinstance(n, int)), default=short)
    widths = (rows, columns) if full_matrices else (short, short)
    shapes = [[*batch, rows, widths[0]], [*batch, columns, widths[1]]]

    def either(tall: Any, wide: Any) -> list[Value]:
        if dims.is_nonnegative(rows - columns) or dims.is_nonnegative(columns - rows):
            return list(tall() if dims.is_nonnegative(rows - columns) else wide())
        return cond(size(rows) >= size(columns), None, tall, wide)

    shape = [*batch, long, short]
    (tall,) = either(lambda: [_sized(a, shape)], lambda: [_sized(adjoint(a), shape)])
    u, values, v = _of_tall(tall, full_matrices, order)
    u, v = either(lambda: [*map(_sized, (u, v), shapes)], lambda: [*map(_sized, (v, u), shapes)])
    return u, values, adjoint(v)


def _sized(x: Value, shape: list[Size]) -> Value:
    return rebind_op(x, shape)


def _tangents(parts: Sequence[Value], da: Value) -> list[Value]:
    basis, values, cobasis = parts
    count = values.shape[-1]
    u, v = narrow(basis, -1, 0, count), narrow(adjoint(cobasis), -1, 0, count)
    row, column = unsqueeze(values, -2), unsqueeze(values, -1)
    inner = adjoint(u) @ (pushed := da @ v)
    turn = over_gaps(inner * row + adjoint(inner * row), values * values)
    if da.dtype.is_complex():
        turn = where(eye([count, count]), imaginary_part(inner) / row, turn)
    du, dv = u @ turn, v @ over_gaps(inner * column + adjoint(inner * column), values * values)
    if da.shape[-2] != count:
        du += (pushed - u @ inner) / where(size(da.shape[-2]) == size(count), 1, row)
    if da.shape[-1] != count:
        dv += (adjoint(da) @ u - v @ adjoint(inner)) / where(
            size(da.shape[-1]) == size(count), 1, row
        )
    change = squeeze(reductions.sum(conj(u) * pushed, -2), -2).real
    return [with_complement(basis, du), change, adjoint(with_complement(adjoint(cobasis), dv))]


svd.jvp(lambda op, da: _tangents(op.results, da))
svd.batch(over_the_batch)


@composite()
def least_squares(a: Value, b: Value, cutoff: Value) -> list[Value]:
    """The solution, the pseudo-inverse, and the three parts of `svd`. Each matrix has a cutoff."""
    u, values, vh = svd(a)
    is_dropped = values <= unsqueeze(cutoff, -1) * reductions.reduce_max(values)
    scaled = adjoint(vh) * unsqueeze(where(is_dropped, 0, 1 / values), -2)
    return [scaled @ (adjoint(u) @ b), scaled @ adjoint(u), u, values, vh]


@least_squares.jvp
def _(op: Op, da: Value | None, db: Value | None, _: Value | None) -> list[Value | None]:
    """Golub and Pereyra's, which needs no gaps between the singular values."""
    (a, b, _), (x, inverse, *parts) = op.operands, op.results
    dx = inverse @ promotion.dense(db, b)
    if da is None:
        return [dx, None, None, None, None]

    def change(solution: Value, pushed_residual: Value) -> Value:
        outside = adjoint(da) @ (adjoint(inverse) @ solution)
        inside = inverse @ adjoint(inverse) @ pushed_residual
        return inside + outside - inverse @ a @ outside - inverse @ da @ solution

    dinverse = change(inverse, adjoint(da) - adjoint(da) @ a @ inverse)
    return [dx + change(x, adjoint(da) @ (b - a @ x)), dinverse, *_tangents(parts, da)]


least_squares.batch(over_the_batch)


def _cutoff(a: Value, rtol: Any) -> Value:
    check_matrices(a)
    dtype = real_dtype(a.dtype)
    if rtol is None:
        rtol = convert(size(dims.maximum(*a.shape[-2:])), dtype) * precision(a)
    return promotion.conform(convert(promotion.as_value(rtol, dtype), dtype), a.shape[:-2])


@wrapper
def lstsq(a: Any, b: Any, rtol: Any = None) -> Value:
    """The shortest `x` that brings `a @ x` nearest to `b`, a vector or a matrix. Batches broadcast.

    Singular values up to `rtol` times the largest count as zero. By default it is the dtype's
    epsilon times the longer side of `a`.
    """
    return with_right_sides(
        lambda a, b: least_squares(a, b, _cutoff(a, rtol))[0], *promotion.promote(a, b)
    )


@wrapper
def pinv(a: Any, rtol: Any = None) -> Value:
    """The pseudo-inverse of each matrix. `rtol` is as in `lstsq`."""
    cutoff = _cutoff(a := promotion.as_value(a), rtol)
    return least_squares(a, narrow(a, -1, 0, 0), cutoff)[1]
