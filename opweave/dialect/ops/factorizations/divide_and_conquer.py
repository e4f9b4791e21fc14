"""Eigenvectors of a real tridiagonal matrix in f64, by Cuppen's divide and conquer.

The matrix is torn into small blocks, and each level joins all of them in pairs. A join is the
eigenproblem of `diag(poles) + rho z z^T`, whose values are the roots of a secular equation. Its
vectors are made orthogonal as in Gu and Eisenstat, "A stable and efficient algorithm for the
rank-one modification of the symmetric eigenproblem".

Nothing is deflated, so every join has one shape. Instead, weights are raised to a floor and poles
are moved apart, both by far less than a rounding error of the matrix.
"""

from typing import NamedTuple

from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.control.flow import while_loop
from opweave.dialect.ops.factorizations.matrices import as_dim, rising, scale_of
from opweave.dialect.ops.factorizations.methods import in_lanes
from opweave.dialect.ops.factorizations.shifted_qr import shifted_qr
from opweave.dialect.ops.indexing.gathers import gather, take_along_axis
from opweave.dialect.ops.indexing.sorting import sort
from opweave.dialect.ops.linalg.contractions import contract
from opweave.dialect.ops.math.arithmetic import cast, copysign, maximum, minimum
from opweave.dialect.ops.math.elementary import rsqrt, sqrt
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.conditions import all_true
from opweave.dialect.ops.reduce.scans import cumulative
from opweave.dialect.ops.shape.creation import full
from opweave.dialect.ops.shape.joining import concat
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dialect.ops.shape.slicing import narrow, pad, update_slice
from opweave.dialect.ops.shape.views import flatten, reshape, unsqueeze
from opweave.dims import Size
from opweave.dtypes import DType

LARGEST_LEAF = 12
FLOOR = 1e-20
SPACING = 1e-22  # What a pole is moved by, for each pole below it.
BEYOND = 8.0  # Above every eigenvalue, since no element reaches 2.
MOST_STEPS = 80  # Enough for bisection alone.
EPSILON = 2.0**-52


class _Poles(NamedTuple):
    """Each stands for `value + rank * SPACING`, a sum that is never rounded."""

    value: Value
    rank: Value

    def less(self, other: "_Poles") -> Value:
        """Each of these, along the last axis, less each of the others."""
        value, rank = (
            unsqueeze(a, -2) - unsqueeze(b, -1) for a, b in zip(self, other, strict=True)
        )
        return value + rank * SPACING

    def at(self, positions: Value) -> "_Poles":
        return _Poles(*(take_along_axis(x, positions) for x in self))


def _total(x: Value) -> Value:
    return reshape(reductions.sum(x), x.shape[:-1])


def _roots(poles: _Poles, weights: Value) -> tuple[_Poles, Value]:
    """Those of `1 + sum(weights / (poles - x))`: each one's nearest pole, and its offset from it.

    A step keeps the term of that pole, and fits one more pole to the others' sum and two of its
    derivatives. If it leaves the bracket, the bracket's logarithm is halved instead.
    """
    count = weights.shape[-1]
    own = iota(weights.shape, -1)
    is_last = own == size(count - 1)
    above = poles.at(minimum(own + 1, size(count - 1)))
    width = where(is_last, 4 * reductions.sum(weights), above.value - poles.value + SPACING)
    middle = 1 + _total(unsqueeze(weights, -2) / (poles.less(poles) - unsqueeze(width / 2, -1)))
    is_left = (middle >= 0) | is_last
    nearest, side = where(is_left, own, own + 1), where(is_left, 1.0, full([], -1, DType.float64))
    origin, weight = poles.at(nearest), take_along_axis(weights, nearest)

    def step(steps: Value, _: Value, t: Value, low: Value, high: Value) -> list[Value]:
        gaps = poles.less(origin)
        inverse = where(gaps == 0, 0, 1 / (unsqueeze(side, -1) * gaps - unsqueeze(t, -1)))
        terms = unsqueeze(weights, -2) * inverse
        value, slope = side + _total(terms), _total(terms * inverse)
        bend, excess = _total(terms * inverse * inverse) / slope, value - weight / t
        is_done = abs(excess) <= 32 * EPSILON * (1 + _total(abs(terms)) + weight / t)
        low, high = where(excess < 0, t, low), where(excess < 0, high, t)
        a = slope - bend * value
        b, c = value - a * t + weight * bend, weight * (1 + bend * t)
        root = sqrt(abs(b * b + 4 * a * c))
        guess = where(b > 0, 2 * c / (b + root), (root - b) / (2 * a))
        is_done |= high - low <= 4 * EPSILON * high
        is_inside = (guess > low) & (guess < high) & ((steps < 12) | is_done)
        t = where(is_inside, guess, where(is_done, t, sqrt(low) * sqrt(high)))
        return [steps + 1, all_true(is_done), t, low, high]

    state = [
        size(0),
        full([], False),
        width / 2,
        full(width.shape, 1e-120, DType.float64),
        width / 2,
    ]
    t = while_loop(state, lambda steps, is_done, *_: (steps < MOST_STEPS) & ~is_done, step)[2]
    return origin, side * t


def _joined(values: Value, vectors: Value, coupling: Value) -> tuple[Value, Value]:
    """`vectors` is `[pairs, 2, rows, columns]`, and each pair has one element between its two."""
    pairs, _, half, _ = vectors.shape
    last, first = (
        narrow(narrow(vectors, 1, i, 1), 2, row, 1) for i, row in enumerate((half - 1, 0))
    )
    z = concat([reshape(last, [pairs, half]), reshape(first, [pairs, half])], 1)
    z = where((iota(z.shape, 1) >= size(half)) & (coupling < 0), -z, z)
    rising, order = sort(values)
    ranks = cast(iota(values.shape, 1), DType.float64)
    poles = _Poles(rising, ranks)
    weights = maximum(abs(coupling), FLOOR) * maximum(z * z, FLOOR * FLOOR)
    origin, offset = _roots(poles, take_along_axis(weights, order))

    # From here on the poles are in their first order, which is that of the columns of `vectors`.
    given = _Poles(values, cast(sort(order)[1], DType.float64))
    to_roots, to_poles = origin.less(given) + unsqueeze(offset, -2), poles.less(given)
    ratios = to_roots / where(to_poles == 0, 1, to_poles)
    exact = copysign(sqrt(abs(reductions.reduce_product(ratios))), unsqueeze(z, -1))
    mixing = exact / (origin.less(given) + unsqueeze(offset, -2))
    mixing = mixing * rsqrt(reductions.sum(mixing * mixing, -2))
    mixing = reshape(where(abs(mixing) < FLOOR, 0, mixing), [pairs, 2, half, 2 * half])
    return origin.value + offset, contract(vectors, mixing, "phmk,phkn->phmn")


def _leaves(main: Value, beside: Value, leaf: Size, count: Size) -> list[Value]:
    """The eigenproblems of the blocks, less what joins them."""
    is_torn = iota([count, leaf], 1) == size(leaf - 1)
    torn = flatten(where(is_torn, abs(reshape(beside, [count, leaf])), 0))
    main = main - torn - narrow(pad(torn, [1, 0]), 0, 0, count * leaf)
    diagonals = [reshape(x, [count, leaf, 1]) for x in (main, beside)]
    return in_lanes(lambda _, *columns: rising(*shifted_qr(*columns)), diagonals)


def tridiagonal_eigenvectors(main: Value, beside: Value) -> tuple[Value, Value]:
    """The rising eigenvalues and the eigenvectors. The last element of `beside` is 0."""
    (n,) = main.shape
    scale = scale_of(maximum(abs(main), abs(beside)), 0)
    _, blocks = while_loop(
        [size(n), size(1)],
        lambda length, _: length > LARGEST_LEAF,
        lambda length, blocks: [(length + 1) >> 1, 2 * blocks],
    )
    count, leaf = as_dim(blocks, "leaves"), as_dim(maximum(-(size(-n) // blocks), 1), "leaf")
    whole = count * leaf
    main, beside = (
        pad(x / scale, [0, whole - n], value=v) for x, v in ((main, BEYOND), (beside, 0))
    )
    values, vectors = _leaves(main, beside, leaf, count)

    def level(length: Value, values: Value, vectors: Value) -> list[Value]:
        half, pairs = as_dim(length, "half"), as_dim(size(whole) // (2 * length), "pairs")
        blocks = reshape(narrow(vectors, 0, 0, pairs * 2 * half * half), [pairs, 2, half, half])
        coupling = gather(beside, (2 * iota([pairs, 1], 0) + 1) * length - 1, 0)
        values, blocks = _joined(reshape(values, [pairs, 2 * half]), blocks, coupling)
        vectors = update_slice(vectors, flatten(blocks), [size(0)], [1])
        return [2 * length, reshape(values, [whole]), vectors]

    state = [size(leaf), flatten(values), pad(flatten(vectors), [0, whole * (whole - leaf)])]
    _, values, vectors = while_loop(state, lambda length, *_: length < size(whole), level)
    values = cumulative(narrow(values, 0, 0, n), Combiner.MAX) * scale
    return values, narrow(narrow(reshape(vectors, [whole, whole]), 0, 0, n), 1, 0, n)
