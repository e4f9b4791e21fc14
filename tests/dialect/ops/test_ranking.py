"""argsort, sort and top_k beyond the op table: every dtype, special values, sizes and errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.dtypes import extremes
from opweave.errors import ShapeError


def awkward_values(dtype):
    """Shuffled extremes and special values, each three times so that every one has ties."""
    low, high = extremes(dtype)
    if dtype.is_float():
        values = [low, high, np.nan, -np.nan, 0.0, -0.0, 1.5, -1.5, 1e-7, -1e-7, 6e4, -6e4]
    else:
        values = [low, high, 0, 1, high - 1, high // 2, high // 2 + 1, low + 1]
    return np.random.default_rng(0).permutation(np.array(values * 3, dtype.to_numpy()))


def stable_order(x, descending=False):
    """By Python's sort, which is exact for 64-bit integers and stable in both directions."""
    keys = [(1, 0) if value != value else (0, value) for value in x.tolist()]
    return sorted(range(len(x)), key=keys.__getitem__, reverse=descending)


@pytest.mark.parametrize("dtype", [d for d in DType if not d.is_complex()], ids=str)
def test_every_real_dtype_sorts_stably_in_both_directions(dtype):
    x = awkward_values(dtype)
    graph = dsl.graph(lambda x: (ops.argsort(x), ops.argsort(x, False), *ops.top_k(x, 11)))
    up, down, values, positions = map(np.asarray, graph(x))
    assert up.tolist() == stable_order(x)
    assert down.tolist() == stable_order(x, descending=True)
    assert_array_equal(positions, down[:11], strict=True)
    assert values.tobytes() == x[positions].tobytes()


def test_f64_neighbours_stay_apart():
    x = np.array([np.nextafter(1, 2), 1, np.nextafter(1, 0), 5e-324, 0, -5e-324])
    assert_array_equal(dsl.graph(ops.argsort)(x), [5, 4, 3, 2, 1, 0])


def test_one_compile_sorts_every_size():
    graph = dsl.graph(lambda x: ops.sort(x, axis=0), inputs=["f32[n, k]"])
    for shape in [(0, 3), (3, 0), (1, 1), (2, 5), (100_003, 2)]:
        x = np.random.default_rng(1).integers(0, 999, shape).astype(np.float32)
        values, positions = graph(x)
        assert_array_equal(values, np.sort(x, 0), strict=True)
        assert_array_equal(positions, np.argsort(x, 0, stable=True), strict=True)


@pytest.mark.parametrize("shape", [(2, 0), (2, 1), (0, 3)])
def test_top_zero_is_empty(shape):
    values, positions = dsl.graph(lambda x: ops.top_k(x, 0))(np.ones(shape, np.float32))
    assert values.shape == positions.shape == (shape[0], 0)


def test_k_is_checked_against_a_symbolic_size_at_run_time():
    graph = dsl.graph(lambda x: ops.top_k(x, 3)[0], inputs=["i64[n]"])
    with pytest.raises(ShapeError, match="k is 3"):
        graph(np.arange(2))
    assert_array_equal(graph(np.arange(5)), [4, 3, 2])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.argsort(x), "argsort: .* must have rank 1"),
        (lambda x: ops.top_k(x, 4), "top_k: k is 4"),
        (lambda x: ops.top_k(x, -1), "top_k: k is -1"),
        (lambda x: ops.top_k(x, 1, axis=2), "top_k: axis 2 is out of range"),
        (lambda x: ops.sort(x[0, 0]), "sort: axis -1 is out of range for rank 0"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, message):
    with pytest.raises(ShapeError, match=message):
        dsl.graph(build).mlir(np.ones((2, 3), np.float32))
