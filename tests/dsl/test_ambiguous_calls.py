"""A call that MAX, NumPy and PyTorch would read differently is an error."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import Graph, ops
from opweave.errors import ArgumentError

X = np.float32([[0, 7, 2], [5, 1, 3]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.max(x, axis=None),
        lambda x: ops.min(x, axis=None),
        lambda x: x.var(),
        lambda x: x.stdev(0),
        lambda x: ops.argsort(x[0], 0),
        lambda x: ops.argsort(x[0], -1),
        lambda x: ops.cumsum(x, 0, 1),
        lambda x: ops.sort(x, True),
        lambda x: ops.dropout(x, 0, True),
        lambda x: ops.leaky_relu(x, True),
    ],
)
def test_it_is_refused(call):
    with pytest.raises(ArgumentError):
        dsl.graph(call)(X)


def test_the_calls_that_have_one_meaning():
    def f(x):
        extremes = ops.max(x), ops.max(x[0], axis=None), x.max(axis=None), ops.min(x, 1, axis=None)
        return extremes, ops.argsort(x[0], False), ops.var(x), x.var(correction=0)

    extremes, order, sample, population = dsl.graph(f)(X)
    assert [y.tolist() for y in extremes] == [[[7], [5]], [7], [[7]], np.minimum(X, 1).tolist()]
    assert_array_equal(order, [1, 2, 0])
    assert_allclose(sample, torch.tensor(X).var(-1, keepdim=True), 1e-6)
    assert_allclose(population, X.var(-1, keepdims=True), 1e-6)


def test_a_max_graph_has_the_defaults_of_max_alone():
    graph = Graph("moments", lambda x: (x.var(), x.stdev()), ["f32[2, 3]"])
    assert_allclose(np.ravel(graph.as_function()(X)), [*X.var(-1), *X.std(-1)], 1e-6)
    for op in (ops.var, ops.std):
        with pytest.raises(ArgumentError, match="correction"):
            Graph("moments", op, ["f32[2, 3]"])
