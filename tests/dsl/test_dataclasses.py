"""Dataclasses as nests of tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose

from opweave import dsl
from opweave.dsl import ops, optim
from opweave.errors import ArgumentError

X = np.array([1.0, 2, 3])


@dataclass
class Pair:
    w: Any
    b: Any


@dataclass(frozen=True, slots=True)
class Model:
    pair: Pair
    scale: Any = field(default=2, metadata={"static": True})
    absent: Any = None


MODEL = Model(Pair(X, X * 2), 3)


def loss(model):
    return ops.reshape(ops.sum(model.pair.w * model.pair.b), []) * model.scale


def assert_pair(found, w, b):
    assert type(found) is Pair
    assert_allclose(np.asarray(found.w), w, strict=True)
    assert_allclose(np.asarray(found.b), b, strict=True)


def test_a_gradient_has_the_class_and_the_static_fields():
    found = dsl.grad(loss)(MODEL)
    assert (type(found), found.scale, found.absent) == (Model, 3, None)
    assert_pair(found.pair, X * 6, X * 3)
    assert optree.tree_leaves(MODEL) == [MODEL]  # The user's own optree is as it was.


def test_static_fields_choose_the_code():
    seen = []
    graph = dsl.graph(lambda model: seen.append(repr(model.scale)))
    for scale in (1, 1.0, 1, 0.0, -0.0, 1.0):
        graph(replace(MODEL, scale=scale))
    assert seen == ["1", "1.0", "0.0", "-0.0"]
    with pytest.raises(ArgumentError, match="static fields of Model must be hashable"):
        graph(replace(MODEL, scale=[1]))


def test_axes_and_declared_types():
    mapped = dsl.vmap(lambda p: Pair(p.w * p.b, p.b), (Pair(0, None),), Pair(1, None))
    graph = dsl.graph(mapped, inputs=[Pair("f64[n]", "f64[m]")])
    assert_pair(graph.compile()(Pair(X, X[:2])), np.outer(X[:2], X), X[:2])


def test_a_scan_carries_one_and_keeps_its_static_fields():
    def step(carry, row):
        return Pair(carry.w + row.w, carry.b), row

    last, rows = dsl.graph(lambda p: ops.scan(step, Pair(0.0, p.b), p))(MODEL.pair)
    assert_pair(last, X.sum(), X * 2)
    assert_pair(rows, X, X * 2)
    with pytest.raises(ArgumentError, match="the carry changes"):
        dsl.graph(lambda m: ops.scan(lambda c, _: (replace(c, scale=4), None), m, X))(MODEL)


def test_an_optimizer_updates_one():
    sgd, params = optim.SGD(0.5), optim.buffers(MODEL)
    step = dsl.graph(lambda p, state: sgd.step(p, dsl.grad(loss)(optim.load(p)), state))
    step(params, sgd.init(params))
    assert_pair(params.pair, X * -2, X / 2)


def test_constructors_do_not_run_again():
    @dataclass
    class Checked:
        w: Any
        later: Any = field(init=False)

        def __post_init__(self):
            assert isinstance(self.w, np.ndarray)

    assert_allclose(np.asarray(dsl.graph(lambda c: c)(Checked(X)).w), X)


def test_settings_stay_python_values_in_a_transform():
    @dataclass(frozen=True)
    class Settings:
        name: str = "double"
        factor: float = 2.0

    def f(x, settings):
        return x[0] * (settings.factor if settings.name and settings.factor > 0 else 0)

    assert_allclose(np.asarray(dsl.grad(f)(X, Settings())), [2, 0, 0])
