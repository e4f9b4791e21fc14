"""Takes a Hermitian matrix to a real tridiagonal one by reflectors, a panel at a time."""

from collections.abc import Sequence

from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.factorizations.matrices import (
    COLUMNS,
    ROWS,
    Cut,
    computed,
    counted,
    in_blocks,
    product,
    shaped,
    stored,
    turned,
)  # fmt: skip
from opweave.dialect.ops.factorizations.reflectors import reflector
from opweave.dialect.ops.math.complex_numbers import conj
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.creation import full, zeros_like
from opweave.dialect.ops.shape.joining import concat
from opweave.dims import Size

PANEL = 32


def _panel(rest: Value, k: Size, count: Size, found: Sequence[Value]) -> list[Value]:
    """Reduces `count` columns of the part from `k` on. Gives `left`, `right` and `found`.

    The matrix stays as it was. What it has become is that less `left^T conj(right)`, where a
    reflector `v` adds the rows `v, w` to one and `w, v` to the other.
    """

    def step(j: Size, left: Value, right: Value, *found: Value) -> list[Value]:
        done, partners = Cut(left)[: 2 * j, :], conj(Cut(right)[: 2 * j, :])
        column = conj(Cut(rest)[j, :]) - reductions.sum(done * Cut(partners)[:, j], ROWS)
        v, tau, beta = reflector(column, j + 1)
        change = reductions.sum(done * reductions.sum(partners * v, COLUMNS), ROWS)
        x = tau * (turned(reductions.sum(rest * v, COLUMNS)) - change)
        w = x - tau * reductions.sum(conj(x) * v, COLUMNS) / 2 * v
        numbers = zip(found[1:], (tau, Cut(column)[:, j].real, beta), strict=True)
        return [
            stored(left, concat([v, w], ROWS), 2 * j, 0),
            stored(right, concat([w, v], ROWS), 2 * j, 0),
            stored(found[0], v, k + j, k),
            *(stored(x, number, k + j, 0) for x, number in numbers),
        ]

    blank = full(shaped(rest, 2 * count, rest.shape[ROWS]), 0, rest.dtype)
    return counted(count, [blank, blank, *found], step)


def _blank(a: Value) -> list[Value]:
    dtypes = a.dtype, a.real.dtype, a.real.dtype
    return [zeros_like(a), *(full(shaped(a, a.shape[ROWS], 1), 0, dtype) for dtype in dtypes)]


def tridiagonalized(a: Value) -> list[Value]:
    """The reflectors and their taus, and as columns the diagonal and the one below it."""

    def step(k: Size, stop: Size, work: Value, *found: Value) -> list[Value]:
        left, right, *results = _panel(Cut(work)[k:, k:], k, stop - k, found)
        left, right = (Cut(x)[:, stop - k :] for x in (left, right))
        updated = Cut(work)[stop:, stop:] - product(left, conj(right), "km,kn->mn")
        return [stored(work, computed(updated), stop, stop), *results]

    return in_blocks(a.shape[ROWS], PANEL, [a, *_blank(a)], step)[1:]


def tridiagonalized_at_once(a: Value) -> list[Value]:
    """The same as one panel, for small matrices side by side."""
    return _panel(a, 0, a.shape[ROWS], _blank(a))[2:]
