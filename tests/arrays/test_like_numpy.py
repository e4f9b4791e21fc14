"""Everyday expressions give NumPy's values, dtypes and shapes, eagerly and under `jit`."""

import numpy as np
import pytest
from effort import LONG
from expressions import EXPRESSIONS, of_family

import opweave.numpy as xp
from opweave import trees

_rng = np.random.default_rng(0)
ARRAYS = {
    name: _rng.standard_normal(shape)
    for name, shape in {"m": (4, 5), "s": (4, 4), "t": (2, 3, 4), "v": 5, "w": 5}.items()
}
ARRAYS |= {
    "f": np.array([0.1, -2, 3.5, 0.25, 1e-3], np.float32),
    "z": _rng.standard_normal(5) + 1j * _rng.standard_normal(5),
    "k": np.array([3, -2, 0, 7, 1]),
    "u": np.array([0, 200, 7, 255, 3], np.uint8),
    "b": np.array([True, False, True, True, False]),
    "g": np.array([1.0, np.nan, -3.0, 2.0, 0.5]),
}
EVERY = [expression for family in EXPRESSIONS for expression in of_family(family)]
# Each costs a compile or several, and the factorisations have tests of their own.
QUICK = [x for x in EVERY if "linalg" not in x and "fft" not in x]


def assign(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def evaluate(module, expression, arrays):
    return eval(expression, {"np": module, "assign": assign, **arrays})


def assert_like_numpy(expression, found):
    expected = trees.leaves(evaluate(np, expression, ARRAYS))
    for ours, theirs in zip(trees.leaves(found), map(np.asarray, expected), strict=True):
        assert isinstance(ours, xp.ndarray)
        assert ours.shape == theirs.shape
        assert ours.dtype == theirs.dtype or "lstsq" in expression  # Its rank is an int32.
        tolerance = 2000 * np.finfo(theirs.dtype).eps if theirs.dtype.kind in "fc" else 0
        tolerance = min(tolerance, 2e-6) if theirs.dtype != np.float16 else 1e-3
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


@pytest.mark.parametrize("expression", EVERY if LONG else QUICK[::4])
def test_eagerly(expression):
    arrays = {name: xp.asarray(x) for name, x in ARRAYS.items()}
    assert_like_numpy(expression, evaluate(xp, expression, arrays))


@pytest.mark.parametrize("expression", EVERY if LONG else QUICK[2::4])
def test_under_jit(expression):
    assert_like_numpy(expression, xp.jit(lambda arrays: evaluate(xp, expression, arrays))(ARRAYS))
