"""The simplifier of symbolic sizes and indices, against brute force."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

from opweave import dims
from opweave.dialect.core.scalar import Loop
from opweave.dims import Dim

N, M = Dim("n"), Dim("m")
LOOPS = [Loop.new(0, 4).dim, Loop.new(1, N).dim, Loop.new(2, M + 1).dim]
LEAVES = [N, M, *LOOPS]
POINTS = [
    {str(leaf): value for leaf, value in zip(LEAVES, (n, m, *at), strict=True)}
    for n, m in [(1, 0), (2, 3), (7, 1)]
    for at in itertools.product(range(4), range(n), range(m + 1))
]


def values(size):
    return np.array([dims.bind(size, point) for point in POINTS])


def expression(rng, leaves, depth=4):
    """A random size, and its value at every point by plain arithmetic."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*leaves, rng.randint(-4, 9)])
        return leaf, np.array([point.get(str(leaf), leaf) for point in POINTS])
    a, left = expression(rng, leaves, depth - 1)
    if rng.random() < 0.45:
        combine = rng.choice([operator.floordiv, operator.mod, operator.mul])
        b = rng.choice([2, 3, 4, 6, 8, -2, N, M + 1, 2 * N, N * M + N])
        return combine(a, b), combine(left, DIVISORS.get(b, b))
    b, right = expression(rng, leaves, depth - 1)
    pairs = [(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)]
    symbolic, plain = rng.choice([*pairs, (dims.maximum, np.maximum), (dims.minimum, np.minimum)])
    return symbolic(a, b), plain(left, right)


DIVISORS = {size: values(size) for size in (N, M + 1, 2 * N, N * M + N)}


@pytest.mark.parametrize("seed", range(8))
def test_simplified_indices_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(25):
        size, expected = expression(rng, LEAVES, 3)
        assert (values(size) == expected).all(), size
        assert not dims.is_nonnegative(size) or expected.min() >= 0, size
        low, high = dims.bound(size, upper=False), dims.bound(size, upper=True)
        assert low is None or (values(low) <= expected).all(), size
        assert high is None or (values(high) >= expected).all(), size


def test_a_size_is_read_back_from_its_spelling():
    rng = random.Random(0)
    for _ in range(300):
        size, _ = expression(rng, [N, M], 3)
        assert isinstance(size, int) or Dim(str(size)) == size
        assert pickle.loads(pickle.dumps(size)) == size


def test_equal_sizes_have_one_spelling():
    assert str((N + 1) * (M + 2) - 2) == str(Dim("m + m * n + 2 * n"))
    assert (N * M * 6) // (M * 2) == 3 * N
    assert (N + 3) - N == 3
    assert (4 * N + 2) % 2 == 0


@pytest.mark.parametrize("shape", [(3, 1, 4), (N, 4), (2, N, M), (N + 1, M + 1)])
def test_flattening_and_unflattening_cancel(shape):
    index = tuple(0 if size == 1 else Loop.new(i, size).dim for i, size in enumerate(shape))
    offset = Loop.new(9, dims.product(shape)).dim
    assert dims.flatten(dims.unflatten(offset, shape), shape) == offset
    assert dims.unflatten(dims.flatten(index, shape), shape) == index


def test_a_symbolic_size_has_no_value():
    with pytest.raises(TypeError, match="symbolic"):
        int(N)
    with pytest.raises(ZeroDivisionError):
        N // 0


@pytest.mark.parametrize("base", ["n", "n - m", "2 * n", "n * m + m"])
def test_nested_clamps_of_one_size_are_flattened(base):
    base, rng = dims.as_size(base), random.Random(0)
    points = [{"n": n, "m": m} for n in range(0, 30, 2) for m in (0, 1, 5)]
    steps = [
        lambda size, k, larger, smaller, start: larger(size, k),
        lambda size, k, larger, smaller, start: smaller(size, k),
        lambda size, k, larger, smaller, start: size * (k % 3 * 2 - 1) + k,
        lambda size, k, larger, smaller, start: larger(size, start - k),
    ]
    for _ in range(15):
        starts = [dims.bind(base, point) for point in points]
        size, values = base, starts
        for step, k in [(rng.choice(steps), rng.randint(-9, 12)) for _ in range(6)]:
            size = step(size, k, dims.maximum, dims.minimum, base)
            values = [step(x, k, max, min, start) for x, start in zip(values, starts, strict=True)]
            assert [dims.bind(size, point) for point in points] == values
            assert min(values) >= 0 or not dims.is_nonnegative(size)
