"""An index that is broadcast to no elements is not used, on any device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import ops

TYPES = ["f32[n, 32]", "f32[k, 32]", "i64[]"]


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def anywhere(request, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "1")
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


def rows(x, u, i):
    return ops.gather(x, ops.broadcast_to(i, u.shape[:1]), 0)


def added(x, u, i):
    total = x.copy()
    np.add.at(total, i, u)
    return total


# Each with its reference, which is given the index as a vector.
USES = {
    "sum": (lambda *xs: ops.sum(rows(*xs), 0), lambda x, u, i: x[i].sum(0, keepdims=True)),
    "cumsum": (lambda *xs: ops.cumsum(rows(*xs), 0), lambda x, u, i: x[i].cumsum(0)),
    "product": (lambda x, u, i: u.T @ rows(x, u, i), lambda x, u, i: u.T @ x[i]),
    "scatter": (lambda x, u, i: ops.scatter_add(x, u, ops.broadcast_to(i, u.shape), 0), added),
    "gradient": (
        dsl.grad(lambda x, u, i: ops.sum(rows(x, u, i) * u, None)[0, 0]),
        lambda x, u, i: added(0 * x, u, i),
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_broadcast_index_is_checked_only_if_it_is_used(anywhere, use):
    function, reference = USES[use]
    graph = dsl.graph(function, inputs=TYPES, device=anywhere)

    def call(n, k, i):
        x, u = (np.arange(size * 32, dtype=np.float32).reshape(size, 32) for size in (n, k))
        return np.asarray(graph(x, u, np.array(i))), (x, u, np.full(k, i))

    for sizes in [(0, 0, 0), (3, 0, 7), (3, 2, 1)]:
        found, arguments = call(*sizes)
        assert_array_equal(found, reference(*arguments), strict=True)
    for sizes in [(0, 2, 0), (3, 2, 7)]:
        with pytest.raises(IndexError):
            call(*sizes)


def test_the_gradient_of_a_gather_with_no_indices_from_empty_rows(anywhere):
    gradient = dsl.grad(lambda x, i: ops.sum(ops.gather_nd(x, i), None)[0, 0])
    graph = dsl.graph(gradient, inputs=["f32[5, n]", "i32[0, 1]"], device=anywhere)
    for n in (0, 3):
        x = np.ones((5, n), np.float32)
        assert_array_equal(np.asarray(graph(x, np.zeros((0, 1), np.int32))), 0 * x, strict=True)
