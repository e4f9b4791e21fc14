"""`custom_jvp`. Each rule differs from the true derivative, so that its use shows."""

from functools import partial

import numpy as np
import pytest
from test_autodiff import assert_all_close
from test_autodiff_control_flow import total

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError, DerivativeError, ShapeError

X = np.array([0.5, -1, 2])


@dsl.custom_jvp
def wave(x, height=2.0):
    return ops.sin(x) * height


@wave.defjvp
def _(primals, tangents):
    (x, height), (dx, dheight) = primals, tangents
    return wave(x, height), 10 * ops.cos(x) * height * dx + wave(x, 1) * dheight


def with_rule(rule, function=lambda x: x * 2, **options):
    overridden = dsl.custom_jvp(function, **options)
    overridden.defjvp(rule)
    return overridden


def slope(function):
    return dsl.grad(lambda x: total(function(x)))


def test_both_modes_with_keywords_and_python_numbers():
    def f(x):
        by_keyword = slope(lambda height: wave(height=height, x=x))(x)
        return wave(x), dsl.jvp(wave, (x,), (x,))[1], slope(lambda x: wave(x, 3))(x), by_keyword

    expected = 2 * np.sin(X), 20 * np.cos(X) * X, 30 * np.cos(X), np.sin(X)
    assert_all_close(dsl.graph(f)(X), expected)


def test_a_rule_that_calls_its_function_holds_at_every_order():
    exp = with_rule(lambda xs, ts: (y := exp(*xs), 2 * y * ts[0]), lambda x: ops.exp(x))
    third = [dsl.grad(dsl.grad(dsl.grad(exp))), dsl.jacfwd(dsl.grad(dsl.jacfwd(exp)))]
    assert_all_close(dsl.graph(lambda x: [f(x[0]) for f in third])(X), [8 * np.exp(X[0])] * 2)


def test_inside_vmap_and_scan():
    def summed(x):
        return ops.scan(lambda carry, row: (carry + wave(row), None), 0.0, x)[0]

    ways = [dsl.vmap(dsl.grad(wave)), slope(dsl.vmap(wave)), dsl.grad(summed)]
    assert_all_close(dsl.graph(lambda x: [f(x) for f in ways])(X), [20 * np.cos(X)] * 3)


@pytest.mark.parametrize("zero", [None, 0])
def test_nests_integers_and_arguments_that_are_not_differentiated(zero):
    def function(nest, inner):
        return {"y": inner(nest["x"]), "fixed": nest["x"], "count": nest["count"] + 1}

    def rule(inner, primals, tangents):
        given = {"y": 3 * tangents[0]["x"], "fixed": zero, "count": tangents[0]["count"]}
        return function(*primals, inner), given

    def f(x):
        found = with_rule(rule, function, nondiff_argnums=-1)({"x": x, "count": 1}, ops.sin)
        return found["y"] + found["fixed"]

    assert_all_close(slope(f)(X), np.full(3, 3.0))


def test_one_rule_for_each_argument():
    product = dsl.custom_jvp(lambda a, b: a * b)
    product.defjvps(lambda da, out, a, b: 5 * da * b, None)
    assert_all_close(slope(lambda x: product(x, x))(X), 5 * X)
    product.defjvps(None)
    with pytest.raises(ArgumentError, match="2 arguments, but defjvps got 1"):
        slope(lambda x: product(x, x))(X)


def test_a_rule_may_differentiate_a_loop():
    """The loop gives a primal and a tangent, whose product is still linear."""

    def cube(x):
        return ops.scan(lambda carry, _: (carry * x, None), x, None, length=2)[0]

    def rule(primals, tangents):
        y, dy = dsl.jvp(cube, primals, tangents)
        return y, y * dy

    assert_all_close(slope(with_rule(rule, cube))(X), 3 * X**5)


MISTAKES = [
    (dsl.custom_jvp(lambda x: x), DerivativeError, "has no rule"),
    (with_rule(lambda xs, ts: ts[0]), ArgumentError, r"must return \(output, tangent\)"),
    (with_rule(lambda xs, ts: (xs[0], ts)), ArgumentError, "gives the tangent"),
    (with_rule(lambda xs, ts: (xs[0], ts[0][:1])), ShapeError, r"f64\[1\]"),
    (with_rule(lambda xs, ts: (xs[0], ts[0] * ts[0])), DerivativeError, "not linear.*mul"),
    (with_rule(lambda xs, ts: (xs[0], ops.clamp(ts[0], -1, 1))), DerivativeError, "not linear"),
    (with_rule(lambda xs, ts: (xs[0], ops.softplus(ts[0]))), DerivativeError, "not linear"),
    (with_rule(lambda xs, ts: (*xs, *ts), nondiff_argnums=[3]), ArgumentError, "no argument 3"),
    (
        partial(with_rule(lambda xs, ts: (*xs, *ts), lambda x, *, k=1: x * k), k=2),
        ArgumentError,
        "keyword-only",
    ),
    (lambda x: wave(x, x, x), ArgumentError, "too many"),
    (
        lambda x: with_rule(lambda xs, ts: (*xs, *ts), lambda y: x * y)(x),
        DerivativeError,
        "captures",
    ),
]


@pytest.mark.parametrize(("function", "error", "message"), MISTAKES)
def test_mistakes(function, error, message):
    with pytest.raises(error, match=message):
        slope(function)(X)
