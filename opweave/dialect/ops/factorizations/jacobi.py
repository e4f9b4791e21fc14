"""Eigenvectors of Hermitian matrices by Jacobi's rotations, of all indices in pairs at once."""

from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.control.flow import repeat, while_loop
from opweave.dialect.ops.control.regions import barrier
from opweave.dialect.ops.factorizations.matrices import (
    ROWS,
    column_numbers,
    columns_at,
    diagonal,
    identity,
    places,
    precision,
    rough_size,
    row_numbers,
    rows_at,
    squared,
    turned,
)  # fmt: skip
from opweave.dialect.ops.indexing.gathers import take
from opweave.dialect.ops.math.arithmetic import maximum, minimum
from opweave.dialect.ops.math.complex_numbers import conj
from opweave.dialect.ops.math.elementary import rsqrt, sqrt
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce.conditions import all_true
from opweave.dialect.ops.shape.literals import size

MOST_SWEEPS = 60  # They converge quadratically, and few matrices need a dozen.


def _rotated(partner: Value, a: Value, vectors: Value) -> list[Value]:
    """Clears the element between each index and its partner. One that is negligible only goes."""
    own, values = row_numbers(a), diagonal(a).real
    below = take(a, places(values.shape, maximum(own, partner), minimum(own, partner)))
    coupling = where(partner > own, below, conj(below))
    gap = values - rows_at(values, partner)
    reach = abs(gap) + sqrt(gap * gap + 4 * squared(coupling))
    is_ahead = (gap > 0) | ((gap == 0) & (partner > own))
    is_idle = (partner == own) | (rough_size(coupling) <= precision(a) / 4)
    tangent = where(is_idle, 0, coupling / (where(is_ahead, reach, -reach) / 2))
    cosine = rsqrt(1 + squared(tangent))
    sine = tangent * cosine
    a = a * cosine + rows_at(a, partner) * conj(sine)
    a = a * turned(cosine) + columns_at(a, turned(partner)) * turned(sine)
    is_cleared = (column_numbers(a) == partner) & (partner != own)
    return [where(is_cleared, 0, a), vectors * cosine + rows_at(vectors, partner) * sine]


def jacobi(a: Value) -> list[Value]:
    """The eigenvalues in no order, and the eigenvectors as rows. `a` is scaled to about 1."""
    n, own = a.shape[ROWS], row_numbers(a)
    rounds = 2 * ((n + 1) // 2) - 1

    def one_round(number: Value, *state: Value) -> list[Value]:
        """As in a tournament: all but one stand in a circle, and meet the one across a mirror."""
        across = (2 * number + size(rounds) - own) % size(rounds)
        partner = where(own == size(rounds), number, where(across == own, size(rounds), across))
        return _rotated(barrier(where(partner == size(n), own, partner), []), *state)

    def goes_on(sweeps: Value, a: Value, _: Value) -> Value:
        is_large = (rough_size(a) > precision(a) / 2) & (own > column_numbers(a))
        return (sweeps < MOST_SWEEPS) & ~all_true(~is_large)

    _, a, vectors = while_loop(
        [size(0), a, identity(a, n, n)],
        goes_on,
        lambda sweeps, *state: [sweeps + 1, *repeat(rounds, state, one_round)],
    )
    return [diagonal(a).real, vectors]
