"""`dsl.graph(passes=...)`, and the stages of a graph run again from their text."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opweave import dsl, runtime
from opweave.dialect.mlir import ir
from opweave.dsl import ops
from opweave.errors import ArgumentError, DerivativeError, IRError
from opweave.passes import match, register_pass, register_rewrite

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
W = np.linspace(-2, 1, 200, dtype=np.float32).reshape(4, 50) ** 2


@register_rewrite("tests-log1p")
def use_log1p(value):
    if found := match(value, lambda x: ops.log(1 + x)):
        return ops.log1p(*found)


@register_rewrite("tests-scale")
def scale_tanh(value, by: float = 2.0, negate: bool = False):
    return value * (-by if negate else by) if match(value, lambda x: ops.tanh(x)) else None


@register_pass("tests-broken")
def broken(module: ir.Module, how: str = "type") -> None:
    op = module.body.operations[0].regions[0].blocks[0].operations[0]
    if how == "type":
        op.result.set_type(ir.RankedTensorType.get([7], ir.F32Type.get()))
    else:
        op.location.emit_error("no such luck")


def model(x):
    return ops.softmax(ops.relu(x @ W)) + ops.sum(x, axis=1)


def wanted(x):
    scores = np.exp(np.maximum(x @ W, 0))
    return scores / scores.sum(1, keepdims=True) + x.sum(1, keepdims=True)


@pytest.mark.parametrize("entry", [use_log1p, "tests-log1p"])
def test_a_rewrite_is_part_of_the_compile_and_of_its_key(entry):
    def f(x):
        return ops.log(x + 1)

    tiny = np.float32([1e-9, 1e-12])
    assert_allclose(dsl.graph(f)(tiny), 0)
    assert_allclose(dsl.graph(f, passes=[entry])(tiny), tiny, 1e-6)


def test_a_graph_keeps_its_passes_when_it_is_called_differentiated_or_saved(tmp_path):
    graph = dsl.graph(ops.tanh, passes=["tests-scale"])
    assert_allclose(dsl.graph(lambda x: graph(x) + ops.tanh(x))(X), 3 * np.tanh(X), 1e-6)
    assert_allclose(dsl.grad(graph)(np.float32(0)), 2)
    graph.compile(X).save(tmp_path / "scaled.opweave")
    assert_allclose(runtime.load(tmp_path / "scaled.opweave")(X), 2 * np.tanh(X), 1e-6)


def test_options_have_the_types_of_their_parameters():
    graph = dsl.graph(ops.tanh, passes=["tests-scale=by=0.5 negate=true"])
    assert_allclose(graph(X), -0.5 * np.tanh(X), 1e-6)
    with pytest.raises(ArgumentError, match="by is a number, not 'much'"):
        dsl.graph(ops.tanh, passes=["tests-scale=much"])


@pytest.mark.parametrize(
    "pipeline",
    [
        "func.func(canonicalize,cse,linalg-fuse-elementwise-ops)",
        "linalg-specialize-generic-ops",
        "builtin.module(fuse,to-linalg,linalg-fold-unit-extent-dims)",
    ],
)
def test_an_upstream_pipeline_keeps_weights_and_symbolic_sizes(pipeline):
    graph = dsl.graph(model, inputs=["f32[n, 4]"], passes=[pipeline])
    for x in (X, X[:1]):
        assert_allclose(graph(x), wanted(x), 1e-5, 1e-6)


def test_a_derivative_is_refused_where_a_pass_has_dropped_what_it_goes_by():
    graph = dsl.graph(lambda x: x * ops.stop_gradient(x), passes=["cse"])
    with pytest.raises(DerivativeError):
        dsl.grad(graph)(np.float32(3))


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        ("no-such-pass", ArgumentError, "no pass is named 'no-such-pass'"),
        (print, ArgumentError, "a pass is a name, a pipeline or a registered function"),
        ("lower", ArgumentError, "leaves none"),
        ("tests-broken", IRError, "the pass tests-broken failed"),
        ("tests-broken=report", IRError, "no such luck"),
    ],
)
def test_a_bad_pass_is_named(entry, error, message):
    with pytest.raises(error, match=message):
        dsl.graph(ops.tanh, passes=[entry])(X)


@pytest.mark.parametrize("stage", ["traced", "fused", "linalg"])
def test_a_stage_runs_again_with_its_weights_and_buffers(stage):
    def step(x, total):
        total[...] = total[...] + ops.sum(model(x), axis=0)[0]
        return ops.while_loop([x], lambda x: ops.max(x, axis=(0, 1))[0, 0] < 5, lambda x: [x * 2])[
            0
        ]

    graph = dsl.graph(step, inputs=["f32[n, 4]", dsl.BufferType(dsl.DType.float32, [50])])
    total = dsl.Buffer(np.ones(50, np.float32))
    assert_allclose(dsl.from_mlir(graph.mlir(stage=stage), {"weight0": W})(X, total), X * 8)
    assert_allclose(np.asarray(total), 1 + wanted(X).sum(0), 1e-5, 1e-5)
