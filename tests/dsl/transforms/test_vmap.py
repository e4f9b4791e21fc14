"""`vmap`: its axes, and lanes that disagree about control flow."""

import numpy as np
import pytest
import test_autodiff_control_flow as programs
from numpy.testing import assert_array_equal
from test_autodiff import assert_all_close, normal
from test_autodiff_control_flow import POINTS, assert_like_torch, total

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError, DerivativeError, ShapeError

X = np.array([1.0, 2, 3])


def test_axes_of_containers_and_keywords():
    def f(p, shared, *, shift):
        return {"y": p["a"] * p["b"] + shift, "same": shared * 2}, shared

    a, b, shift = normal((3, 4), 3, 4)
    mapped = dsl.vmap(f, ({"a": -1, "b": None}, None), ({"y": 1, "same": None}, 0))
    expected = {"y": a * b[:, None] + shift, "same": X * 2}, np.tile(X, (4, 1))
    assert_all_close(mapped({"a": a, "b": b}, X, shift=shift), expected)


def test_nested_maps_at_symbolic_and_empty_sizes():
    @dsl.graph(inputs=["f64[n, 3]", "f64[m, 3]"])
    def pairs(a, b):
        return dsl.vmap(lambda row: dsl.vmap(lambda other: total(row * other))(b), out_axes=1)(a)

    for n, m in ((2, 5), (1, 1), (0, 4), (4, 0)):
        a, b = normal((n, 3), (m, 3))
        assert_all_close(pairs(a, b), b @ a.T)


def test_axis_size_stands_in_for_a_mapped_argument():
    assert_all_close(dsl.vmap(ops.sin, None, axis_size=2)(X), np.sin([X, X]))


def test_an_untaken_branch_and_a_finished_lane_raise_nothing():
    def f(i, table):
        (branched,) = ops.cond(i < 3, None, lambda: table[i], lambda: -1)
        return branched, ops.while_loop([i], lambda j: j < 3, lambda j: j + table[j])[0]

    mapped, lanes = dsl.vmap(f, (0, None)), np.array([0, 99, 2])
    assert_array_equal(mapped(lanes, np.array([1, 1, 7])), [[1, -1, 7], [9, 99, 9]])
    with pytest.raises(IndexError):
        mapped(np.array([0, -9, 2]), np.array([1, 1, 7]))


COMPOSITIONS = {
    "vmap": lambda m, f: m.vmap(f),
    "vmap_grad": lambda m, f: m.vmap(m.grad(f)),
    "grad_vmap": lambda m, f: m.grad(lambda xs: m.total(m.sin(m.vmap(f)(xs)))),
}


@pytest.mark.parametrize("composition", COMPOSITIONS)
@pytest.mark.parametrize(
    "name", ["branch", "growth", "nested_loops", "loop_in_branch", "scanned", "stores_in_loop"]
)
def test_lanes_with_their_own_control_flow_match_pytorch(name, composition):
    program = getattr(programs, name)
    assert_like_torch(
        lambda m: COMPOSITIONS[composition](m, lambda x: program(m, x)),
        [POINTS, POINTS[:1]],
        inputs=["f64[lanes, 3]"],
    )


def test_an_untaken_branch_adds_no_nan_to_a_shared_weight():
    def loss(w, xs):
        def lane(x):
            return ops.cond(x > 0, None, lambda: ops.sqrt(x * w), lambda: x * w)[0]

        return total(dsl.vmap(lane)(xs))

    args = np.array(1.0), np.array([4.0, -3, 0])
    assert_all_close([dsl.grad(loss)(*args), dsl.grad(dsl.grad(loss))(*args)], [-2, -0.5])


def test_a_shared_result_stays_shared_beside_the_gradient_of_a_loop():
    def f(x, w):
        return dsl.grad(lambda a: ops.while_loop([a], lambda a: a < 5, lambda a: a * 2)[0])(
            x
        ), w * 2

    assert_all_close(dsl.vmap(f, (0, None), (0, None))(X, X), [np.array([8, 4, 2]), X * 2])


def test_each_lane_stores_to_its_part_of_a_buffer():
    def f(part, x):
        ops.cond(
            x > 1, None, lambda: ops.buffer_store(part, ops.buffer_load(part) * x), lambda: None
        )

    buffer = dsl.Buffer(np.full((2, 3), 5.0))
    dsl.vmap(f, (1, 0))(buffer, X)
    assert_array_equal(buffer, [[5, 10, 15]] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dsl.vmap(ops.add)(X, X[:2]), ShapeError, "3, 2"),
        (lambda: dsl.vmap(ops.sin, (0, 0))(X), ArgumentError, "in_axes"),
        (lambda: dsl.vmap(ops.sin, 1)(X), ShapeError, "axis 1"),
        (lambda: dsl.vmap(ops.sin, None)(X), ArgumentError, "nothing is mapped"),
        (lambda: dsl.vmap(ops.sin, 0, None)(X), DerivativeError, "lane"),
        (
            lambda: dsl.vmap(ops.buffer_store, (None, 0))(dsl.Buffer(np.array(0.0)), X),
            DerivativeError,
            "lane",
        ),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
