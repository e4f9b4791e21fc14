"""Eigenvalues and eigenvectors of Hermitian matrices."""

from opweave import dims
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.factorizations.batches import (
    adjoint,
    diagonal_of,
    eye,
    hermitian_part,
    over_the_batch,
)  # fmt: skip
from opweave.dialect.ops.factorizations.divide_and_conquer import tridiagonal_eigenvectors
from opweave.dialect.ops.factorizations.jacobi import jacobi
from opweave.dialect.ops.factorizations.matrices import (
    ROWS,
    Cut,
    column_numbers,
    counted,
    rising,
    row_numbers,
    scale_of,
    spoiled,
    squared,
    stored,
    turned,
)  # fmt: skip
from opweave.dialect.ops.factorizations.methods import (
    Method,
    check_matrices,
    doubled,
    for_each_matrix,
)
from opweave.dialect.ops.factorizations.reflectors import reflected, times_reflectors
from opweave.dialect.ops.factorizations.shifted_qr import shifted_qr
from opweave.dialect.ops.factorizations.tridiagonal import tridiagonalized, tridiagonalized_at_once
from opweave.dialect.ops.math.arithmetic import convert, sign
from opweave.dialect.ops.math.complex_numbers import conj
from opweave.dialect.ops.math.logic import is_inf, where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.creation import zeros_like
from opweave.dialect.ops.shape.views import flatten, reshape, squeeze, unsqueeze
from opweave.dims import Size
from opweave.dtypes import real_dtype

__all__ = ["eigh"]


def _by_reduction(a: Value) -> list[Value]:
    reflectors, taus, main, beside = tridiagonalized(a)
    values, vectors = tridiagonal_eigenvectors(flatten(main), flatten(beside))
    vectors = convert(reshape(vectors, a.shape), a.dtype)
    return [reshape(values, main.shape), times_reflectors(reflectors, taus, vectors)]


def _by_qr_steps(a: Value) -> list[Value]:
    reflectors, taus, main, beside = tridiagonalized_at_once(a)
    values, rows = shifted_qr(main, beside)

    def step(trip: Size, rows: Value) -> list[Value]:
        j = a.shape[ROWS] - 2 - trip
        rest = reflected(Cut(rows)[:, j + 1 :], Cut(reflectors)[j, j + 1 :], Cut(taus)[j, :])
        return [stored(rows, rest, 0, j + 1)]

    return [values, *counted(dims.maximum(a.shape[ROWS] - 1, 0), [convert(rows, a.dtype)], step)]


def _solved(method: Method, a: Value) -> list[Value]:
    """A GPU waits for the host at each step, and Jacobi's method has the fewest."""
    if a.device.is_gpu():
        return rising(*jacobi(a))
    return _by_reduction(a) if method is Method.BLOCKED else rising(*_by_qr_steps(a))


def _with_fixed_signs(vectors: Value) -> Value:
    """The first sizeable element of each becomes positive, so that every method agrees."""
    sizes = squared(vectors)
    is_sizeable = sizes > 0.1234 * reductions.reduce_max(sizes, ROWS)  # No round fraction.
    first = reductions.reduce_min(where(is_sizeable, row_numbers(vectors), 2**62), ROWS)
    return vectors * conj(
        sign(reductions.sum(where(row_numbers(vectors) == first, vectors, 0), ROWS))
    )


def _decomposed(method: Method, given: Value) -> list[Value]:
    offset = row_numbers(given) - column_numbers(given)
    a = doubled(given)
    a = where(offset > 0, a, where(offset < 0, conj(turned(a)), a.real))
    scale = scale_of(a)
    a = where(is_inf(scale), 0, a / scale)
    values, vectors = _solved(method, a)
    values = convert(values * scale, real_dtype(given.dtype))
    return [
        spoiled(x, is_inf(scale))
        for x in (values, convert(_with_fixed_signs(vectors), given.dtype))
    ]


def eigenvectors(a: Value, order: Size) -> tuple[Value, Value]:
    """`eigh`, for matrices of this order at most."""
    if a.shape[-1] == 0:
        return diagonal_of(zeros_like(a.real)), a
    values, vectors = for_each_matrix(_decomposed, [a], order, unrolls=False)
    return squeeze(values, -1), vectors


@composite()
def eigh(a: Value) -> tuple[Value, Value]:
    """The rising eigenvalues of each Hermitian matrix, and its eigenvectors as columns.

    Only the lower triangle of `a` is read, and derivatives take `a` to stay Hermitian. A matrix
    with an element that is not finite gives NaN throughout.
    """
    check_matrices(a, square=True)
    return eigenvectors(a, a.shape[-1])


def over_gaps(x: Value, values: Value) -> Value:
    """Element `[i, j]` over `values[j] - values[i]`, and 0 on the diagonal."""
    is_own = eye(x.shape[-2:])
    return where(is_own, 0, x / where(is_own, 1, unsqueeze(values, -2) - unsqueeze(values, -1)))


@eigh.jvp
def _(op: Op, da: Value) -> list[Value]:
    values, vectors = op.results
    pushed = hermitian_part(da) @ vectors
    change = squeeze(reductions.sum(conj(vectors) * pushed, -2), -2).real
    return [change, vectors @ over_gaps(adjoint(vectors) @ pushed, values)]


eigh.batch(over_the_batch)
