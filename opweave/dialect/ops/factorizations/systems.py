"""What LU gives of a square matrix: solutions, the inverse and the determinant."""

from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.factorizations.batches import (
    diagonal_of,
    eye,
    imaginary_part,
    over_the_batch,
    with_right_sides,
)  # fmt: skip
from opweave.dialect.ops.factorizations.lu import factored, lu, packed_tangent
from opweave.dialect.ops.factorizations.matrices import (
    COLUMNS,
    ROWS,
    Cut,
    column_numbers,
    columns_at,
    diagonal,
    identity,
    in_blocks,
    inverse_order,
    precision,
    rough_size,
    row_numbers,
    rows_at,
    scale_of,
    spoiled,
    stored,
    turned,
)  # fmt: skip
from opweave.dialect.ops.factorizations.methods import (
    Method,
    check_matrices,
    for_each_matrix,
    working,
)
from opweave.dialect.ops.factorizations.triangular import solve_triangular, substituted
from opweave.dialect.ops.indexing.gathers import take_along_axis
from opweave.dialect.ops.math.arithmetic import convert, sign, stop_gradient
from opweave.dialect.ops.math.elementary import log
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.scans import prod
from opweave.dialect.ops.shape.creation import zeros_like
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import broadcast_to, reshape, squeeze, unbatched, unsqueeze
from opweave.dims import Size

__all__ = ["det", "inv", "slogdet", "solve"]

INVERSE_PANEL = 128


def _is_singular(packed: Value) -> Value:
    """Whether a pivot is no larger than the rounding error of the sum that made it."""
    terms = rough_size(packed) * rough_size(turned(packed))
    summed = reductions.sum(where(column_numbers(packed) < row_numbers(packed), terms, 0), COLUMNS)
    return reductions.any(rough_size(diagonal(packed)) <= 2 * precision(packed) * summed, ROWS)


def _solved(method: Method, a: Value, b: Value | None = None) -> list[Value]:
    """Without `b`, it is the identity."""
    wide, _, permutation = factored(method, working(a, a.shape[ROWS]))
    right = convert(
        column_numbers(a) == permutation if b is None else rows_at(b, permutation), wide.dtype
    )
    half = substituted(method, wide, right, unit_diagonal=True)
    x, packed = (convert(y, a.dtype) for y in (substituted(method, wide, half, lower=False), wide))
    return [spoiled(x, _is_singular(packed)), packed, permutation]


def _inverted(method: Method, a: Value) -> list[Value]:
    """The inverse of L is a triangle too, so each of its panels starts at the diagonal."""
    if method is not Method.BLOCKED:
        return _solved(method, a)[:1]
    wide, _, permutation = factored(method, working(a, n := a.shape[ROWS]))

    def step(k: Size, stop: Size, x: Value) -> list[Value]:
        unit = identity(wide, n - k, stop - k)
        return [stored(x, substituted(method, Cut(wide)[k:, k:], unit, unit_diagonal=True), k, k)]

    (half,) = in_blocks(n, INVERSE_PANEL, [zeros_like(wide)], step, independent=True)
    sources = inverse_order(permutation)
    x = substituted(method, wide, columns_at(half, turned(sources)), lower=False)
    return [spoiled(convert(x, a.dtype), _is_singular(convert(wide, a.dtype)))]


def _by_factors(packed: Value, permutation: Value, b: Value) -> Value:
    b = take_along_axis(b, unsqueeze(permutation, -1), -2)
    return solve_triangular(packed, solve_triangular(packed, b, lower=True, unit_diagonal=True))


@composite(name="solve")
def _solve(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """The solution, and the factors of `a` with their permutation, which derivatives use."""
    check_matrices(a, square=True)
    x, packed, permutation = for_each_matrix(_solved, [a, b], a.shape[-1])
    return x, packed, squeeze(permutation, -1)


@_solve.jvp
def _(op: Op, da: Value | None, db: Value | None) -> list[Value | None]:
    x, packed, permutation = op.results
    rest = promotion.dense(db, x) if da is None else promotion.dense(db, x) - da @ x
    dpacked = None if da is None else packed_tangent(packed, permutation, da)
    return [_by_factors(packed, permutation, rest), dpacked, None]


@_solve.batch
def _(op: Op, a: Value, b: Value) -> tuple[Value, ...]:
    if (shared := unbatched(a)) is None or shared.rank > 2:
        return op.again_for_all(a, b)
    factors: list[Value] = []

    def solver(matrix: Value, columns: Value) -> Value:
        x, *factors[:] = op.again_for_all(matrix, columns)
        return x

    x = with_right_sides(solver, shared, b)
    return x, *(broadcast_to(y, [a.shape[0], *y.shape]) for y in factors)


@wrapper
def solve(a: Any, b: Any) -> Value:
    """The `x` with `a @ x == b`. `b` is a vector or a matrix, and batches broadcast.

    A matrix with a pivot that is zero, or is lost in its own rounding error, gives NaN throughout.
    """
    return with_right_sides(lambda *xs: _solve(*xs)[0], *promotion.promote(a, b))


@composite()
def inv(a: Value) -> Value:
    """The inverse of each matrix. A singular one gives NaN, as in `solve`."""
    check_matrices(a, square=True)
    return for_each_matrix(_inverted, [a], a.shape[-1])[0]


inv.jvp(lambda op, da: -(op.result @ da @ op.result))
inv.batch(over_the_batch)


def _signed_product(factors: Value, pivots: Value) -> Value:
    """Each swap of two rows turns the sign."""
    is_swap = pivots != iota([pivots.shape[-1]], 0)
    return squeeze(prod(where(is_swap, -factors, factors)), -1)


def _inner(a: Value, b: Value) -> Value:
    """The trace of `a @ b`."""
    return reshape(reductions.sum(a.T * b, (-2, -1)), a.shape[:-2])


@composite()
def det(a: Value) -> Value:
    """The determinant of each matrix."""
    check_matrices(a, square=True)
    packed, pivots, _ = lu(a)
    return _signed_product(diagonal_of(packed), pivots) + 0.0  # Not -0.0.


@det.jvp
def _(op: Op, da: Value) -> Value:
    """By the adjugate. For a singular matrix it is that of one a rounding error away."""
    packed, pivots, permutation = lu(op.operands[0])
    scale = scale_of(stop_gradient(packed), (-2, -1))
    nudge = convert(where(scale < 1e-30, 1, scale) * precision(da), da.dtype)
    is_lost = eye(da.shape[-2:]) & (packed == 0)
    packed = where(is_lost, packed + nudge, packed)
    inverse = _by_factors(packed, permutation, eye(da.shape, da.dtype))
    return _signed_product(diagonal_of(packed), pivots) * _inner(inverse, da)


@composite()
def slogdet(a: Value) -> tuple[Value, Value]:
    """The sign of each determinant, and the logarithm of its magnitude, which cannot overflow.

    A pivot of zero gives 0 and minus infinity.
    """
    check_matrices(a, square=True)
    packed, pivots, _ = lu(a)
    factors = diagonal_of(packed)
    magnitude = squeeze(reductions.sum(log(abs(factors))), -1)
    return _signed_product(sign(factors), pivots) + 0.0, magnitude


@slogdet.jvp
def _(op: Op, da: Value) -> list[Value]:
    change = _inner(inv(op.operands[0]), da)
    return [imaginary_part(change) * op.results[0], change.real]


det.batch(over_the_batch)
slogdet.batch(over_the_batch)
