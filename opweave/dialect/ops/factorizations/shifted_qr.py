"""Eigenvectors of small tridiagonal matrices, side by side, by QR steps with Wilkinson's shift.

A step is a chain of rotations from the top down. Where the element beside the diagonal has become
zero the rotation is the identity, so lanes that are at different stages share one loop.
"""

from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.control.flow import while_loop
from opweave.dialect.ops.factorizations.matrices import (
    ROWS,
    Cut,
    as_dim,
    computed,
    counted,
    identity,
    precision,
    row_numbers,
    rows_at,
    stored,
)  # fmt: skip
from opweave.dialect.ops.math.arithmetic import copysign, maximum
from opweave.dialect.ops.math.elementary import sqrt
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.scans import previous, recurrence
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.literals import size
from opweave.dialect.ops.shape.views import broadcast_to, reshape
from opweave.dims import Size

STEPS_FOR_EACH_VALUE = 30  # As in LAPACK. The shift always converges, as a rule in two steps.


def _next(x: Value) -> Value:
    return previous(x, x.rank + ROWS, reverse=True)


def _deflated(main: Value, beside: Value) -> Value:
    limit = (abs(main) + abs(_next(main)) + 1) * (precision(main) / 2)
    return where(abs(beside) > limit, beside, 0)


def _last_coupled(beside: Value) -> Value:
    """The last row that is still coupled to the one before it, or 0."""
    return reductions.reduce_max(where(beside != 0, row_numbers(beside) + 1, 0), ROWS)


def _shift(main: Value, beside: Value, last: Value) -> Value:
    """Of the eigenvalues of the last 2 by 2 block, the one nearer to its last element."""
    low, high, coupling = (
        rows_at(x, maximum(last - back, 0)) for x, back in ((main, 0), (main, 1), (beside, 1))
    )
    half, square = (high - low) / 2, coupling * coupling
    return where(last == 0, 0, low - square / (half + copysign(sqrt(half * half + square), half)))


def _rotation(pivot: Value, below: Value) -> tuple[Value, Value, Value]:
    """The cosine and sine that clear `below`, and what the pivot becomes."""
    length = sqrt(pivot * pivot + below * below)
    is_idle, inverse = below == 0, 1 / length
    return (
        where(is_idle, 1, pivot * inverse),
        where(is_idle, 0, below * inverse),
        where(is_idle, pivot, length),
    )


def _pivots(shifted: Value, beside: Value) -> Value:
    """Each diagonal element, as it is when its turn comes."""

    def step(i: Size, pivots: Value, before: Value) -> list[Value]:
        below = Cut(beside)[i, :]
        cosine, sine, _ = _rotation(Cut(pivots)[i, :], below)
        following = cosine * Cut(pivots)[i + 1, :] - sine * before * below
        return [stored(pivots, computed(following), i + 1, 0), cosine]

    ones = full(Cut(shifted)[0, :].shape, 1, shifted.dtype)
    return counted(shifted.shape[ROWS] - 1, [shifted, ones], step)[0]


def _step(last: Value, main: Value, beside: Value, rows: Value) -> list[Value]:
    shift, axis = _shift(main, beside, last), main.rank + ROWS
    pivots = _pivots(main - shift, beside)
    cosine, sine, length = map(computed, _rotation(pivots, beside))
    earlier_cosine, earlier_sine = (
        computed(previous(cosine, axis, False, 1)),
        computed(previous(sine, axis, False)),
    )
    kept = earlier_cosine * pivots
    passed_on = where(beside == 0, shift, _next(main - kept))
    main = where((beside == 0) & (earlier_sine == 0), main, kept + passed_on)
    carried = recurrence(earlier_cosine * rows, broadcast_to(-earlier_sine, rows.shape), ROWS)
    rows = cosine * carried + sine * _next(rows)
    return [main, _deflated(main, sine * _next(length)), rows]


def shifted_qr(main: Value, beside: Value) -> list[Value]:
    """The eigenvalues as a column, in no order, and the eigenvectors as rows.

    The diagonals are columns of one length, and the matrices are scaled to about 1.
    """
    n = main.shape[ROWS]

    def step(steps: Value, last: Value, *state: Value) -> list[Value]:
        active = as_dim(reductions.reduce_max(last, None), "coupled") + 1
        parts = _step(last, *(Cut(x)[:active, :] for x in state))
        changed = [stored(x, computed(part), 0, 0) for x, part in zip(state, parts, strict=True)]
        return [steps + 1, _last_coupled(changed[1]), *changed]

    def goes_on(steps: Value, last: Value, *_: Value) -> Value:
        is_coupled = reshape(reductions.reduce_max(last, None), []) > 0
        return is_coupled & (steps < size(STEPS_FOR_EACH_VALUE * n))

    beside = _deflated(main, where(row_numbers(beside) + 1 < size(n), beside, 0))
    state = [size(0), _last_coupled(beside), main, beside, identity(main, n, n)]
    _, _, values, _, rows = while_loop(state, goes_on, step)
    return [values, rows]
