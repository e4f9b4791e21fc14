"""`jit`, derivatives, `vmap`, loops and branches on arrays, and the examples that use them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
from effort import long
from numpy.testing import assert_allclose

import opweave.numpy as xp
from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError, DTypeError, NaNError, ShapeError, TraceError

V = np.array([0.5, -1.0, 2.0])
F = V.astype(np.float32)


@dataclass(frozen=True)
class Layer:
    weight: object
    bias: object


class Pair(NamedTuple):
    first: object
    second: object


def test_jit_takes_and_gives_nests():
    f = xp.jit(lambda layer, x: {"y": Pair(layer.weight @ x["v"] + layer.bias, None)})
    found = f(Layer(V, 1.0), {"v": xp.asarray(V)})["y"]
    assert type(found) is Pair and isinstance(found.first, xp.ndarray) and found.first == V @ V + 1


def test_a_static_argument_is_one_by_position_and_by_name():
    traces = []

    def head(x, n, scale=1):
        traces.append(n)
        return x[:n] * scale

    f = xp.jit(head, static_argnums=1)
    assert [f(V, 2).shape, f(V, 2).shape, f(V, n=1).shape] == [(2,), (2,), (1,)]
    assert traces == [2, 1]
    g = xp.jit(head, static_argnames=("n", "scale"))
    assert [g(np.arange(3), 2, s).dtype for s in (1, 1.0)] == [np.int64, np.float64]
    with pytest.raises(ValueError, match="hashable"):
        f(V, [1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: x * (s / 3 + 1),
        lambda x, s: x * xp.sqrt(s),
        lambda x, s: xp.where(x > 0, x, -s),
        lambda x, s: xp.grad(lambda x, s: (x * s).sum())(x, s),
    ],
)
def test_a_python_number_promotes_under_jit_as_it_does_eagerly(f):
    eager, jitted = f(xp.asarray(F), 0.1), xp.jit(f)(F, 0.1)
    assert eager.dtype == jitted.dtype
    assert_allclose(jitted, eager, 1e-7)


def test_a_traced_integer_must_fit_the_dtype_that_it_meets():
    with pytest.raises(RuntimeError, match="out of bounds for uint8"):
        xp.jit(lambda x, n: x + n)(np.zeros(2, np.uint8), 300)


def test_an_assignment_to_an_argument_reaches_the_caller():
    @xp.jit
    def advance(x):
        x[1:] += x[:-1]

    x = xp.arange(4.0)
    advance(x)
    assert x.tolist() == [0, 1, 3, 5]


def test_a_loop_cannot_assign_to_what_it_captures():
    x = xp.zeros(2)
    with pytest.raises(TraceError, match="made outside"):
        xp.fori_loop(0, 2, lambda i, _: x.__setitem__(i, 1), None)


def test_derivatives_of_python_floats_are_in_double_precision():
    assert xp.grad(xp.sin)(0.1).dtype == np.float64
    assert_allclose(xp.grad(xp.grad(lambda x: xp.logaddexp(x, 0)))(0.0), 0.25, 1e-15)
    assert_allclose(xp.jvp(xp.exp, (0.1,), (0.3,))[1], 0.3 * np.exp(0.1), 1e-15)
    assert_allclose(xp.vjp(xp.exp, 0.1)[1](0.3)[0], 0.3 * np.exp(0.1), 1e-15)


def test_a_gradient_has_the_nesting_of_its_argument():
    def loss(layer, x):
        return (y := layer.weight @ x + layer.bias) ** 2, {"y": y}

    (_, aux), slope = xp.value_and_grad(loss, has_aux=True)(Layer(V, 1.0), V)
    assert_allclose(slope.weight, 2 * aux["y"] * V)
    assert_allclose(slope.bias, 2 * aux["y"])


def test_vmap_maps_indexing_and_assignment():
    def f(row, i):
        row = row.copy()
        row[i], row[row < 0] = 9, 0
        return row

    assert xp.vmap(f, (None, 0))(V, xp.arange(2)).tolist() == [[9, 0, 2], [0.5, 9, 2]]


def test_a_number_in_a_carry_takes_the_dtype_of_its_successor():
    total, running = xp.scan(lambda total, x: (total + x,) * 2, 0, F)
    assert total.dtype == running.dtype == np.float32
    assert_allclose(running, F.cumsum())
    count, x = xp.while_loop(lambda s: s[1] < 100, lambda s: (s[0] + 1, s[1] * 1.5), (0, 1))
    assert (count.dtype, count, x) == (np.int64, 12, 1.5**12)


def test_a_loop_must_keep_its_types():
    with pytest.raises(DTypeError, match="float32 and float64"):
        xp.scan(lambda total, x: (total + x, None), F[0], V)
    with pytest.raises(ShapeError, match=r"\(\) and \(3,\)"):
        xp.fori_loop(0, 2, lambda i, x: x + V, 0.0)


def test_branches():
    f = xp.jit(lambda x: xp.cond(x.sum() > 0, lambda x: {"y": 0.0}, lambda x: {"y": x[0]}, x)["y"])
    assert [(y.dtype, y) for y in (f(F), f(-F))] == [(np.float32, 0), (np.float32, -0.5)]
    choose = xp.jit(lambda i: xp.switch(i, [xp.negative, xp.square, xp.sign], 3.0))
    assert [choose(i) for i in (-1, 0, 1, 2, 5)] == [-3, -3, 9, 1, 1]


def test_custom_rules_get_arrays():
    @xp.custom_jvp
    def softplus(x):
        return xp.log(1 + xp.exp(x))

    softplus.defjvp(lambda p, t: (softplus(*p), t[0] * (1 - 1 / (1 + xp.exp(p[0])))))
    assert xp.grad(softplus)(1000.0) == 1

    clipped = xp.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, x.T), lambda saved, g: (g.clip(max=saved.max()),))
    assert xp.grad(lambda x: (clipped(x) * 7).sum())(V).tolist() == [2, 2, 2]


def test_a_graph_can_wrap_its_values():
    @dsl.graph(inputs=["f64[n, 3]"])
    def centred(value):
        m = xp.asarray(value)
        return ops.relu(m - m.mean()), (m[1:] / m.shape[0]).T

    m = np.outer(V, V)
    first, second = centred(m)
    assert_allclose(first, np.maximum(m - m.mean(), 0))
    assert_allclose(second, (m[1:] / 3).T)


def test_a_nan_is_found_at_its_line_eagerly_and_in_a_derivative():
    x = xp.asarray(V)
    with xp.debug_nans():
        xp.sqrt(abs(x))
        with pytest.raises(NaNError, match=r"sqrt made a NaN.*\n.*\n.*xp.sqrt\(x\)"):
            xp.sqrt(x)
        with pytest.raises(NaNError, match="the derivative of sqrt"):
            xp.grad(lambda x: xp.linalg.norm(x * 0) * 0)(x)
    assert xp.isnan(xp.sqrt(x)).any()


def test_the_kalman_filter_example():
    import kalman_filter

    noise, raw, filtered = kalman_filter.main(steps=500)
    assert abs(noise - 0.5) < 0.05 and filtered < 0.6 * raw


@long
def test_the_gaussian_process_example():
    import gaussian_process

    kernel, errors = gaussian_process.main()
    assert abs(xp.exp(kernel.noise) - 0.1) < 0.02 and errors.mean() < 0.05


def test_branches_cannot_differ_in_a_static_field():
    @dataclass
    class Scaled:
        x: object
        by: int = field(metadata={"static": True})

    with pytest.raises(ArgumentError, match="must keep one structure"):
        xp.cond(False, lambda x: Scaled(x, 1), lambda x: Scaled(x, 2), xp.ones(2))
