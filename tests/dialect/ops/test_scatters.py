"""Gathers, scatters and data-dependent sizes beyond the op table."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import ArgumentError, DTypeError, ShapeError

# Each takes a vector and a vector of indices.
INDEXED = {
    "gather_nd": lambda x, i: ops.gather_nd(x, i[:, None]),
    "scatter": lambda x, i: ops.scatter(x, 7, i),
    "scatter_add": lambda x, i: ops.scatter_add(x, 7, i),
    "scatter_nd": lambda x, i: ops.scatter_nd(x, 7, i[:, None]),
    "take_along_axis": lambda x, i: ops.take_along_axis(x, i),
}


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises_and_the_graph_still_runs(name):
    graph, x = dsl.graph(INDEXED[name], inputs=["f32[n]", "i64[k]"]), numbered(3)
    for bad in (3, -4, 2**63 - 1, -(2**63)):
        with pytest.raises(IndexError, match="test_scatters"):
            graph(x, np.array([0, bad]))
    with pytest.raises(IndexError):
        graph(numbered(0), np.array([0]))
    expected = {"scatter": [7, 2, 7], "scatter_nd": [7, 2, 7], "scatter_add": [8, 2, 10]}
    assert_array_equal(graph(x, np.array([2, -3])), expected.get(name, [3, 1]))
    none = np.array([], np.int64)
    assert_array_equal(graph(x, none), x if name in expected else [])
    assert graph(numbered(0), none).shape == (0,)


@pytest.mark.parametrize("name", INDEXED)
def test_a_huge_unsigned_index_does_not_count_from_the_end(name):
    with pytest.raises(IndexError):
        dsl.graph(INDEXED[name])(numbered(3), np.array([2**64 - 1], np.uint64))


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_dtype(dtype):
    def build(x, updates):
        return (
            ops.scatter(x, updates, [3, 0]),
            ops.gather_nd(x, [[2], [0]]),
            ops.masked_scatter(x, [True, False, False, True], updates, 2),
            ops.nonzero(x, "count"),
        )

    x, updates = (np.array(values, dtype.to_numpy()) for values in ([0, 5, 6, 0], [1, 0]))
    stored, picked, masked, found = dsl.graph(build)(x, updates)
    for got, want in [(stored, [0, 5, 6, 1]), (picked, [6, 0]), (masked, [1, 5, 6, 0])]:
        assert_array_equal(got, np.array(want, x.dtype), strict=True)
    assert_array_equal(found, np.array([[1], [2]]), strict=True)


def test_the_last_update_to_a_place_stands():
    got = dsl.graph(ops.scatter)(numbered(3), 10 * numbered(4), np.array([1, 0, 1, -2]))
    assert_array_equal(got, [20, 40, 3])


def test_scatter_add_rounds_halves_once():
    x, ones = np.array([2048], np.float16), np.ones(8, np.float16)
    assert_array_equal(dsl.graph(ops.scatter_add)(x, ones, np.zeros(8, np.int32)), [2056])


def test_a_single_tuple_and_empty_tuples():
    x = numbered(2, 3)
    assert_array_equal(dsl.graph(ops.gather_nd)(x, np.array([1, -1])), x[1, -1], strict=True)
    assert_array_equal(dsl.graph(ops.gather_nd)(x, np.zeros((2, 0), np.int64)), [x, x])


def test_nonzero_of_every_size():
    graph = dsl.graph(lambda x: ops.nonzero(x, "count"), inputs=["f32[a, b, c]"])
    rng = np.random.default_rng(0)
    for shape in [(0, 2, 3), (2, 3, 0), (1, 1, 1), (3, 5, 19), (40, 50, 60)]:
        special = rng.choice(np.array([0, -0.0, np.nan, -np.inf, 1e-45], np.float32), shape)
        for x in (special, np.zeros_like(special), np.ones_like(special)):
            assert_array_equal(graph(x), np.argwhere(x), strict=True)


@pytest.mark.parametrize("x", [np.array(0), np.array(5), np.zeros((0, 3), np.int8)], ids=repr)
def test_nonzero_of_scalars_and_empty_tensors(x):
    assert_array_equal(dsl.graph(lambda x: ops.nonzero(x, "n"))(x), np.argwhere(x), strict=True)


def test_a_stated_count_is_checked():
    graph = dsl.graph(lambda x: ops.nonzero(x, 2))
    assert_array_equal(graph(np.array([0, 1, 1])), [[1], [2]])
    with pytest.raises(ShapeError, match="out_dim is 2"):
        graph(np.array([1, 1, 1]))


def test_masked_scatter_needs_enough_updates():
    graph = dsl.graph(
        lambda x, mask, updates: ops.masked_scatter(x, mask, updates, "count"),
        inputs=["f32[n]", "bool[n]", "f32[k]"],
    )
    x, mask = numbered(4), np.array([True, False, True, False])
    for count in (0, 1):
        with pytest.raises(ShapeError, match="selects more elements than the updates"):
            graph(x, mask, numbered(count))
    assert_array_equal(graph(x, mask, -numbered(2)), [-1, 2, -2, 4])
    assert_array_equal(graph(x, np.zeros(4, bool), numbered(0)), x)
    assert graph(x[:0], mask[:0], numbered(2)).shape == (0,)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x, i: ops.gather_nd(x, x[:, :1]), DTypeError, "indices must hold integers"),
        (lambda x, i: ops.gather_nd(x, i, 1), ShapeError, "too few axes"),
        (lambda x, i: ops.gather_nd(x, i, 2), ArgumentError, "batch_dims must be from 0 to 1"),
        (lambda x, i: ops.gather_nd(x.T, i[:, :1], 1), ShapeError, "differ in their batch dims"),
        (lambda x, i: ops.gather_nd(x, i[0, 0]), ShapeError, "both need an axis"),
        (lambda x, i: ops.scatter_nd(x, x, i), ShapeError, "updates must broadcast"),
        (lambda x, i: ops.scatter(x, x, i), ShapeError, "updates must broadcast"),
        (lambda x, i: ops.scatter(x, i, i), DTypeError, "cannot store"),
        (lambda x, i: ops.scatter(x, 0, i[0]), ShapeError, "must have the rank"),
        (lambda x, i: ops.scatter(x[:1], 0, i), ShapeError, "exceed .* on axis 0"),
        (lambda x, i: ops.scatter_add(x > 0, True, i), DTypeError, "must hold numbers"),
        (lambda x, i: ops.take_along_axis(x, i, 0), ShapeError, "cannot broadcast"),
        (lambda x, i: ops.masked_scatter(x, x, x, "n"), DTypeError, "mask must hold booleans"),
        (lambda x, i: ops.masked_scatter(x, i > 0, x, "n"), ShapeError, "mask must broadcast"),
        (lambda x, i: ops.masked_scatter(x, x > 0, i, "n"), DTypeError, "cannot store"),
        (lambda x, i: ops.nonzero(x, -1), ShapeError, "out_dim cannot be negative"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, error, message):
    with pytest.raises(error, match=message):
        dsl.graph(build).mlir(numbered(2, 3), np.zeros((2, 2), np.int64))
