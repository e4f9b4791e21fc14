"""LU with partial pivoting, in Crout's order: a column of L and then a row of U become final."""

from collections.abc import Sequence
from typing import NamedTuple

from opweave import dims
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.factorizations.batches import eye, over_the_batch
from opweave.dialect.ops.factorizations.matrices import (
    COLUMNS,
    ROWS,
    Cut,
    column_numbers,
    columns_at,
    computed,
    counted,
    in_blocks,
    places,
    product,
    rough_size,
    row_numbers,
    rows_at,
    shaped,
    sides,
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
from opweave.dialect.ops.factorizations.triangular import solve_triangular, substituted
from opweave.dialect.ops.indexing.gathers import put, take_along_axis
from opweave.dialect.ops.indexing.patterns import tril, triu
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.joining import concat
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dialect.ops.shape.slicing import narrow
from opweave.dialect.ops.shape.views import rebind_op, squeeze, unsqueeze
from opweave.dims import Size
from opweave.dtypes import DType

__all__ = ["lu"]

PANELS = (96, 24)  # Wide ones make good products, and are themselves factored in narrow ones.
ONLY_PANEL = 32  # For a matrix of too few wide ones.


class Factors(NamedTuple):
    """The last two are columns of positions."""

    packed: Value
    pivots: Value
    permutation: Value


def _nonzero(pivot: Value) -> Value:
    """Below a pivot of zero there are only zeros, which stay as they are."""
    return where(pivot == 0, 1, pivot)


def _unrolled(a: Value) -> Factors:
    def number(i: int) -> Value:
        return full(shaped(a, 1, 1), i, DType.int64)

    rows, pivots = [[*row, number(i)] for i, row in enumerate(elements(a))], []
    for j in range(min(map(int, sides(a)))):
        best, pivot = rough_size(rows[j][j]), number(j)
        for i in range(j + 1, len(rows)):
            is_better = rough_size(rows[i][j]) > best
            best, pivot = where(is_better, rough_size(rows[i][j]), best), where(is_better, i, pivot)
        pivots.append([pivot])
        for i in range(j + 1, len(rows)):
            pairs, is_pivot = list(zip(rows[i], rows[j], strict=True)), pivot == i
            rows[j] = [where(is_pivot, low, high) for low, high in pairs]
            rows[i] = [where(is_pivot, high, low) for low, high in pairs]
        for row in rows[j + 1 :]:
            row[j] = row[j] / _nonzero(rows[j][j])
            for k in range(j + 1, len(row) - 1):
                row[k] = row[k] - row[j] * rows[j][k]
    return Factors(*map(assembled, ([x[:-1] for x in rows], pivots, [x[-1:] for x in rows])))


def _swapped(x: Value, j: Size, pivot: Value) -> Value:
    """`x` with its columns `j` and `pivot` exchanged."""
    if x.shape[-1] == 1:  # For a lone matrix the launches cost more than the gathers.
        is_first = iota([2, 1], 0) == 0
        pair = columns_at(x, where(is_first, pivot, size(j)))
        return put(x, pair, places(pair.shape, None, where(is_first, size(j), pivot)))
    own, other = computed(Cut(x)[:, j]), computed(columns_at(x, pivot))
    return stored(put(x, own, places(own.shape, None, pivot)), other, 0, j)


def _unblocked(a: Value) -> Factors:
    """Each column is kept as a row, so that its elements are adjacent."""

    def step(j: Size, columns: Value, pivots: Value, order: Value) -> list[Value]:
        at = Cut(columns)
        rest = at[j, j:] - reductions.sum(at[:j, j:] * turned(at[j, :j]), ROWS)
        pivot = reductions.argmax(rough_size(rest), COLUMNS) + size(j)
        largest = columns_at(rest, pivot - size(j))
        scaled = where(column_numbers(rest) + size(j) == pivot, rest, rest / _nonzero(largest))
        at = Cut(columns := _swapped(stored(columns, scaled, j, j), j, pivot))
        upper = at[j + 1 :, j] - reductions.sum(at[j + 1 :, :j] * turned(at[:j, j]), COLUMNS)
        return [
            stored(columns, computed(upper), j + 1, j),
            stored(pivots, pivot, 0, j),
            _swapped(order, j, pivot),
        ]

    steps = dims.minimum(*sides(a))
    numbers = [iota(shaped(a, 1, count), COLUMNS) for count in (steps, a.shape[ROWS])]
    return Factors(*map(turned, counted(steps, [turned(a), *numbers], step)))


def _blocked(a: Value, widths: Sequence[int] = PANELS) -> Factors:
    if not widths:
        return _unblocked(a)
    if len(widths) > 1 and dims.is_nonnegative(3 * widths[0] - a.shape[COLUMNS]):
        return _blocked(a, [ONLY_PANEL])

    def step(k: Size, stop: Size, work: Value, pivots: Value, order: Value) -> list[Value]:
        at = Cut(work)
        panel = _blocked(at[k:, k:stop] - product(at[k:, :k], at[:k, k:stop]), widths[1:])
        chosen = rebind_op(panel.pivots, [stop - k, 1, 1])
        moved = concat([row_numbers(chosen), chosen], ROWS)
        rows = rows_at(work, rows_at(panel.permutation, moved) + size(k))
        work = put(work, rows, places(rows.shape, moved + size(k), None))
        at = Cut(work := stored(work, panel.packed, k, k))
        rest = at[k:stop, stop:] - product(at[k:stop, :k], at[:k, stop:])
        method = Method.BLOCKED if widths[1:] else Method.UNBLOCKED
        upper = substituted(method, at[k:stop, k:stop], rest, unit_diagonal=True)
        return [
            stored(work, upper, k, stop),
            stored(pivots, chosen + size(k), k, 0),
            stored(order, rows_at(order, panel.permutation + size(k)), k, 0),
        ]

    steps = dims.minimum(*sides(a))
    numbers = [iota([count, 1, 1], 0) for count in (steps, a.shape[ROWS])]
    return Factors(*in_blocks(steps, widths[0], [a, *numbers], step))


def factored(method: Method, a: Value) -> Factors:
    methods = {Method.UNROLLED: _unrolled, Method.UNBLOCKED: _unblocked, Method.BLOCKED: _blocked}
    return methods[method](a)


@composite()
def lu(a: Value) -> tuple[Value, Value, Value]:
    """`(packed, pivots, permutation)`, with `a[permutation] == l @ u` for each matrix.

    `packed` has `u` on and above its diagonal, and below it `l`, whose own diagonal is ones. Step
    `j` swapped the rows `j` and `pivots[j]`. A singular matrix leaves a zero on the diagonal.
    """
    check_matrices(a)
    packed, pivots, order = for_each_matrix(factored, [a], dims.maximum(*a.shape[-2:]))
    return packed, squeeze(pivots, -1), squeeze(order, -1)


def packed_tangent(packed: Value, permutation: Value, da: Value) -> Value:
    """The leading square is `l @ u` by itself. The rest follows from one of the two."""
    rows, columns = packed.shape[-2:]
    count = dims.minimum(rows, columns)
    da = take_along_axis(da, unsqueeze(permutation, -1), -2)

    def corner(x: Value) -> Value:
        return narrow(narrow(x, -2, 0, count), -1, 0, count)

    def over_l(x: Value) -> Value:
        return solve_triangular(corner(packed), x, lower=True, unit_diagonal=True)

    def over_u(x: Value) -> Value:
        return solve_triangular(corner(packed).T, x.T, lower=True).T

    inner = over_u(over_l(corner(da)))
    dl = (tril(corner(packed), -1) + eye([count, count], da.dtype)) @ tril(inner, -1)
    du = triu(inner) @ triu(corner(packed))
    found = dl + du
    if rows != count:
        given, below = (
            narrow(narrow(x, -2, count, rows - count), -1, 0, count) for x in (da, packed)
        )
        found = concat([found, over_u(given - below @ du)], -2)
    if columns != count:
        given, beside = (
            narrow(narrow(x, -1, count, columns - count), -2, 0, count) for x in (da, packed)
        )
        extra = over_l(given - dl @ beside)
        blank = full(extra.shape.replace(extra.rank - 2, rows - count), 0, da.dtype)
        found = concat([found, concat([extra, blank], -2)], -1)
    return found


@lu.jvp
def _(op: Op, da: Value) -> list[Value | None]:
    return [packed_tangent(op.results[0], op.results[2], da), None, None]


lu.batch(over_the_batch)
