"""Householder reflectors `I - tau v v^H`, with LAPACK's signs. Each `v` is kept as a row."""

from typing import NamedTuple

import numpy as np

from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.factorizations.matrices import (
    COLUMNS,
    ROWS,
    Cut,
    column_numbers,
    computed,
    in_blocks,
    product,
    squared,
    stored,
)  # fmt: skip
from opweave.dialect.ops.factorizations.methods import Method
from opweave.dialect.ops.factorizations.triangular import substituted
from opweave.dialect.ops.math.arithmetic import convert, copysign
from opweave.dialect.ops.math.complex_numbers import conj
from opweave.dialect.ops.math.elementary import sqrt
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.literals import size
from opweave.dims import Size

BLOCK = 96


class Reflector(NamedTuple):
    vector: Value
    tau: Value
    beta: Value  # The one element that is left, which is real.


def reflection(head: Value, tail: Value) -> tuple[Value, Value, Value]:
    """From the first element and the sum of the others' squares: their factor, tau and beta.

    The matrix has been scaled to about 1, so a sum that may have underflowed is as good as 0.
    """
    limits = np.finfo(tail.dtype.to_numpy())
    rest = tail + head.imag * head.imag if head.dtype.is_complex() else tail
    is_done = rest < float(limits.tiny / limits.eps)
    beta = where(is_done, head.real, -copysign(sqrt(head.real * head.real + rest), head.real))
    factor, tau = 1 / (head - beta), (beta - head) / beta
    return where(is_done, 0, factor), where(is_done, 0, tau), beta


def reflector(row: Value, first: Size = 0) -> Reflector:
    """The one that takes the elements from `first` on to a multiple of that one."""
    offset = column_numbers(row) - size(first)
    head = reductions.sum(where(offset == 0, row, 0), COLUMNS)
    factor, tau, beta = reflection(
        head, reductions.sum(where(offset > 0, squared(row), 0), COLUMNS)
    )
    return Reflector(where(offset > 0, row * factor, convert(offset == 0, row.dtype)), tau, beta)


def reflected(rows: Value, vector: Value, tau: Value) -> Value:
    """Each of `rows`, as a vector, times the reflector."""
    return computed(rows - tau * reductions.sum(rows * conj(vector), COLUMNS) * vector)


def combined(vectors: Value, taus: Value) -> Value:
    """The rows `Y` for which the product of the reflectors is `I - Y^T conj(vectors)`."""
    overlaps = product(vectors, conj(vectors), "mk,nk->mn")
    return substituted(Method.UNBLOCKED, taus * overlaps, taus * vectors, unit_diagonal=True)


def less_projection(x: Value, onto: Value, along: Value, row: Size, column: Size) -> Value:
    """`x`, with its part from a row and a column on times `I - along^T conj(onto)`."""
    part = Cut(x)[row:, column:]
    change = product(along, product(conj(onto), part), "km,kn->mn")
    return stored(x, computed(part - change), row, column)


def times_reflectors(vectors: Value, taus: Value, x: Value, is_identity: bool = False) -> Value:
    """Their product, times `x`. Vector `k` starts with `k` zeros."""

    def step(k: Size, stop: Size, x: Value) -> list[Value]:
        block = Cut(vectors)[k:stop, k:]
        along = combined(block, Cut(taus)[k:stop, :])
        return [less_projection(x, block, along, k, k if is_identity else 0)]

    return in_blocks(vectors.shape[ROWS], BLOCK, [x], step, reverse=True)[0]
