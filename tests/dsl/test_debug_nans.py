"""`dsl.debug_nans`."""

import numpy as np
import pytest

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import NaNError

X = np.array([1, -1, 0], np.float32)


def total(x):
    return ops.reshape(ops.sum(x, None), [])


def logarithm(x):
    return ops.log(x)


def length(x):
    return total(ops.sqrt(x * x))


def in_a_loop(x):
    return ops.scan(lambda carry, row: (carry + logarithm(row), None), 0.0, x)[0]


@pytest.mark.parametrize("function", [in_a_loop, dsl.vmap(dsl.graph(logarithm))])
def test_the_op_and_its_line_are_named(function):
    with dsl.debug_nans(), pytest.raises(NaNError, match="log made a NaN") as caught:
        dsl.graph(function)(X)
    assert caught.value.source.line == logarithm.__code__.co_firstlineno + 1


def test_a_derivative_is_named():
    with dsl.debug_nans(), pytest.raises(NaNError, match="the derivative of mul, in length"):
        dsl.grad(length)(X)


def test_only_calls_inside_the_context_are_checked():
    graph = dsl.graph(logarithm)
    for _ in range(2):
        assert np.isnan(graph(X)[1]) and np.isnan(graph(X)[1])
        with dsl.debug_nans():
            with pytest.raises(NaNError):
                graph(X)
            with dsl.debug_nans(False):
                graph(X)


def test_a_nan_that_was_given_is_no_fault():
    with dsl.debug_nans():
        dsl.graph(lambda x: (x + 1, ops.sum(x), ops.where(x > 0, x, np.nan)))(X * np.nan)


def test_a_masked_training_step_raises_no_alarm():
    def loss(x):
        h = ops.layer_norm(x, x[0], x[1], 1e-5)
        scores = ops.where(np.tri(4, dtype=bool), h @ h.T, -np.inf)
        return total(ops.softmax(scores) @ ops.gelu(h))

    x = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)
    with dsl.debug_nans():
        assert np.isfinite(dsl.grad(loss)(x)).all()
