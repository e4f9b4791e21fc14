"""The derivative transforms on straight-line code, and the backward passes of the fused ops."""

import ml_dtypes
import numpy as np
import optree
import pytest
import torch
from numpy.testing import assert_allclose
from test_autodiff_control_flow import OPWEAVE, POINTS, assert_like_torch, derivative, total
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError, DerivativeError, DTypeError, ShapeError
from opweave.runtime.plan import Allocate

X = np.array([1.0, 2, 3])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def torch_vjp(f, args, cotangent):
    leaves = [torch.tensor(np.asarray(x, np.float64), requires_grad=True) for x in args]
    seed = torch.tensor(np.asarray(cotangent, np.float64))
    return [g.numpy() for g in torch.autograd.grad(f(*leaves), leaves, seed)]


def pulled(f, inputs=None):
    return dsl.graph(lambda args, cotangent: dsl.vjp(f, *args)[1](cotangent), inputs=inputs)


def assert_all_close(found, expected, tolerance=1e-9):
    for a, b in zip(optree.tree_leaves(found), optree.tree_leaves(expected), strict=True):
        assert np.asarray(a).shape == np.shape(b)
        assert_allclose(np.asarray(a, np.float64), b, tolerance, tolerance, equal_nan=False)


@pytest.mark.parametrize("place", [lambda f: f, dsl.graph], ids=["outside", "inside"])
def test_argnums_aux_and_containers(place):
    def loss(p, unused, x):
        return total(p["w"][0] * x * x) + p["b"], {"y": x + 1}

    p = {"w": [X * 2, X], "b": np.array(5.0)}
    (value, aux), (dx, dp) = place(dsl.value_and_grad(loss, (-1, 0), has_aux=True))(p, X > 1, X)
    assert_all_close([value, aux["y"], dx], [77, X + 1, 4 * X * X])
    assert_all_close(dp, {"w": [X * X, X * 0], "b": 1})


def test_jvp_and_vjp_outside_a_graph():
    def f(a, b):
        return {"product": a * b, "sine": ops.sin(a)}, a > 1

    _, slope, aux = dsl.jvp(f, (X, X + 1), (X, -X), has_aux=True)
    assert_all_close([slope, aux], [{"product": X, "sine": np.cos(X) * X}, X > 1])
    _, pull, _ = dsl.vjp(f, X, X + 1, has_aux=True)
    assert_all_close(pull({"product": X, "sine": X}), [X * (X + 1 + np.cos(X)), X * X])


def test_a_pullback_keeps_what_its_function_closed_over():
    scale = X.copy()
    _, pull = dsl.vjp(lambda a: a * scale, X)
    scale *= 10
    assert_all_close(pull(np.ones(3)), X)


def test_python_arguments_stay_python_values_outside_a_graph():
    def f(x, squarings, activation, train):
        for _ in range(squarings):
            x = x * x
        return total(activation(x) if train else x)

    assert_all_close(dsl.grad(f)(X, 1, ops.sin, train=True), 2 * X * np.cos(X * X))


@pytest.mark.parametrize("jacobian", [dsl.jacfwd, dsl.jacrev])
def test_jacobians_have_the_output_axes_first(jacobian):
    a, b = normal((2, 3), (3, 4))
    f = jacobian(lambda a, b: (ops.tanh(a @ b), a * a), (0, 1))
    expected = torch.autograd.functional.jacobian(
        lambda a, b: (torch.tanh(a @ b), a * a), (torch.tensor(a), torch.tensor(b))
    )
    found = dsl.graph(lambda a, b: f(a, b), inputs=["f64[n, 3]", "f64[3, m]"])(a, b)
    assert_all_close(found, optree.tree_map(torch.Tensor.numpy, expected))


def test_hessian_blocks():
    found = dsl.hessian(lambda a, b: total(a**3 * b), (0, 1))(X, X + 1)
    assert_all_close(found, [*map(np.diag, (6 * X * (X + 1), 3 * X * X, 3 * X * X, 0 * X))])


@pytest.mark.parametrize("jacobian", [dsl.jacfwd, dsl.jacrev])
def test_a_jacobian_stores_once(jacobian):
    def f(a, b, count):
        ops.buffer_store(count, ops.buffer_load(count) + 1)
        return total(a * b) * ops.buffer_load(count), a

    count = dsl.Buffer(np.array(0.0))
    assert_all_close(jacobian(f, (0, 1), has_aux=True)(X, X, count), [X, X, X])
    assert count.item() == 1


@pytest.mark.parametrize("modes", ["rrr", "frf", "rfrr", "ffff"])
def test_third_and_fourth_derivatives(modes):
    def f(m, x):
        return m.total(m.tanh(x) * x[0])

    assert_like_torch(lambda m: derivative(m, f, modes), POINTS[:1])


def _forward(f):
    return lambda x: dsl.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("outer", [dsl.grad, _forward])
@pytest.mark.parametrize("inner", [dsl.grad, _forward])
def test_nested_perturbations_are_kept_apart(outer, inner):
    # The inner derivative is x^2 + 2x, in which only the second term comes from its argument.
    assert outer(lambda x: x * inner(lambda y: x * x * y + y * y)(x))(np.array(2.0)).item() == 20


def test_one_value_as_two_arguments():
    f = dsl.graph(lambda x: dsl.grad(lambda a, b: total(a * b * b * x), (0, 1))(x, x))
    assert_all_close(f(X), [X**3, 2 * X**3])


def test_one_buffer_under_two_names_is_refused():
    def f(a, b):
        ops.buffer_store(a, ops.buffer_load(a) * 2)
        return total(ops.buffer_load(b))

    with pytest.raises(ArgumentError, match="buffer"):
        dsl.graph(lambda b: dsl.grad(f)(b, b))(dsl.Buffer(X))


# The rule disagrees with the function, so that a test can tell which of them was used.
skewed = dsl.custom_vjp(lambda factor, x: x, nondiff_argnums=(0,))
skewed.defvjp(lambda factor, x: (skewed(factor, x), x), lambda factor, x, g: (g * factor * x,))


@pytest.mark.parametrize(
    "through",
    [
        lambda f: f,
        dsl.vmap,
        dsl.checkpoint,
        dsl.graph,
        lambda f: lambda x: ops.scan(lambda c, y: (c, f(y)), 0, x)[1],
        lambda f: dsl.vmap(lambda x: ops.cond(x > 0, None, lambda: f(x), lambda: x)[0]),
    ],
    ids=["plain", "vmap", "checkpoint", "call", "scan", "vmap_cond"],
)
def test_a_custom_rule_serves_both_modes_and_second_order(through):
    f = through(lambda x: skewed(7, x))
    gradient = dsl.grad(lambda x: total(f(x)))

    @dsl.graph
    def derivatives(x):
        second = dsl.grad(lambda x: total(gradient(x)))
        return f(x), gradient(x), dsl.jvp(f, (x,), (x,))[1], second(x)

    assert_all_close(derivatives(X), [X, 7 * X, 7 * X * X, np.full(3, 7)])


def test_a_custom_rule_with_containers_integers_and_python_scalars():
    f = dsl.custom_vjp(lambda p, i, s: (p["w"][i] * s, i))
    f.defvjp(lambda p, i, s: (f(p, i, s), p), lambda p, g: ({"w": p["w"] * g[0]}, None, None))
    value, found = dsl.value_and_grad(lambda p, i: f(p, i, 0.1)[0])({"w": X}, np.array(2))
    assert_all_close([value, found], [0.3, X], 1e-14)


def test_a_custom_rule_may_not_close_over_what_is_differentiated():
    def loss(w):
        f = dsl.custom_vjp(lambda a: a * w)
        f.defvjp(lambda a: (a * w, None), lambda _, g: (g * w,))
        return total(f(w))

    with pytest.raises(DerivativeError, match="captures"):
        dsl.grad(loss)(X)


def _primitive_attention(q, k, v, mask, causal):
    scores = q @ ops.transpose(k, -1, -2) * 0.5
    if causal:
        mask = np.tri(int(q.shape[-2]), int(k.shape[-2]), int(k.shape[-2] - q.shape[-2]), bool)
    if mask is not None:
        scores = ops.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return ops.softmax(scores) @ v


def _attention(q, k, v, mask, causal):
    return ops.attention(q, k, v, mask, causal, scale=0.5)


def _torch_attention(q, k, v, mask, causal):
    queries, keys = q.shape[-2], k.shape[-2]
    scores, seen = q @ k.mT * 0.5, torch.ones(queries, keys, dtype=bool)
    if causal:
        seen = seen.tril(keys - queries)
    if mask is not None:
        mask = torch.as_tensor(mask)
        seen, scores = (seen & mask, scores) if mask.dtype == torch.bool else (seen, scores + mask)
    any_seen = seen.any(-1, keepdim=True)
    return (scores.masked_fill(~seen & any_seen, -np.inf).softmax(-1) * any_seen) @ v


def _attention_operands(queries, keys):
    # The keys and values are shared by the heads.
    return normal((2, queries, 5), (1, keys, 5), (1, keys, 3), (2, queries, 3))


@pytest.mark.parametrize(
    ("attend", "queries", "keys", "kind", "causal"),
    [
        (_attention, 3, 3, None, False),
        (_attention, 37, 37, None, True),
        (_attention, 9, 70, "float", True),
        (_attention, 41, 11, None, True),
        (_attention, 19, 23, "empty rows", False),
        (_primitive_attention, 19, 35, None, True),
        (_primitive_attention, 19, 23, "bool", False),
        (_primitive_attention, 19, 23, "float", False),
    ],
)
def test_attention_gradient(attend, queries, keys, kind, causal):
    *args, g = _attention_operands(queries, keys)
    (bias,) = normal((queries, keys))
    rows = np.arange(queries)[:, None] % 4 > 0
    mask = {None: None, "float": bias, "bool": bias > 0, "empty rows": (bias > 0) & rows}[kind]
    expected = torch_vjp(lambda *a: _torch_attention(*a, mask, causal), args, g)
    assert_all_close(pulled(lambda *a: attend(*a, mask, causal))(args, g), expected)


def test_attention_with_a_constant_query_and_cotangent():
    def f(m, x):
        attend = _attention if m is OPWEAVE else _torch_attention
        half = np.full((11, 4), 0.5) if m is OPWEAVE else torch.full_like(x, 0.5)
        return m.total(attend(half, x, m.sin(x), None, True))

    assert_like_torch(lambda m: derivative(m, f, "r"), normal((11, 4)))


def test_attention_gradient_at_symbolic_lengths_and_in_its_mask():
    types = ["f64[2, t, 5]", "f64[1, s, 5]", "f64[1, s, 3]", "f64[t, s]"]
    f = pulled(lambda *a: _attention(*a, True), inputs=[types, "f64[2, t, 3]"])
    for queries, keys in ((1, 1), (1, 50), (33, 67), (20, 3), (0, 4), (4, 0)):
        *args, g = _attention_operands(queries, keys)
        args += normal((queries, keys))
        assert_all_close(f(args, g), torch_vjp(lambda *a: _torch_attention(*a, True), args, g))


@pytest.mark.parametrize("modes", ["f", "rr", "rf"])
def test_attention_in_forward_mode_and_to_second_order(modes):
    def f(m, x):
        attend = _attention if m is OPWEAVE else _torch_attention
        return m.total(attend(x, m.sin(x)[2:], x[2:], None, True) ** 2)

    assert_like_torch(lambda m: derivative(m, f, modes), normal((11, 4)))


@pytest.mark.parametrize(
    ("attend", "length"), [(_attention, 1024), (_attention, "t"), (_primitive_attention, 1024)]
)
def test_attention_backward_keeps_no_matrix_of_scores(attend, length):
    type_ = f"f32[2, {length}, 8]"
    f = pulled(lambda *a: attend(*a, None, True), inputs=[[type_] * 3, type_])
    plan = f.compile()._plan
    assert plan.arena_bytes < 1024 * 1024
    for step in plan.steps:
        if isinstance(step, Allocate):
            assert sum(str(size) == str(length) for size in step.layout.shape) < 2


ROW_OPS = {
    "softmax": (ops.softmax, lambda x: x.softmax(-1), 0),
    "silu": (ops.silu, functional.silu, 0),
    "gelu": (ops.gelu, functional.gelu, 0),
    "rms_norm": (ops.rms_norm, lambda x, w: functional.rms_norm(x, [70], w, 1e-6), 1),
    "layer_norm": (
        lambda x, w, b: ops.layer_norm(x, w, b, 1e-5),
        lambda x, w, b: functional.layer_norm(x, [70], w, b, 1e-5),
        2,
    ),
}


@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3), (ml_dtypes.bfloat16, 1.6e-2)]
)
def test_backward_passes_are_fused_and_keep_their_dtype(name, dtype, tolerance):
    f, reference, weights = ROW_OPS[name]
    g, *args = (x.astype(dtype) for x in normal((33, 70), (33, 70), *[70] * weights))
    backward = pulled(f).compile(args, g)
    assert len(backward.kernels) <= 2
    found = backward(args, g)
    assert {np.asarray(x).dtype for x in found} == {np.dtype(dtype)}
    assert_all_close(found, torch_vjp(reference, args, g), tolerance)


@pytest.mark.parametrize("backward", [ops.rms_norm_backward, ops.layer_norm_backward])
def test_a_weighted_norms_backward_op_is_one_kernel(backward):
    args = normal((33, 70), (33, 70), 70)
    assert len(dsl.graph(lambda *args: backward(*args)).compile(*args).kernels) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "spread", [lambda w: w + np.zeros(4096, "i1"), lambda w: ops.gather(w, np.zeros(4096, int), 0)]
)
def test_a_narrow_gradient_of_many_terms_does_not_stall(dtype, spread):
    assert np.asarray(dsl.grad(lambda w: total(spread(w)))(np.ones(1, dtype)))[0] == 4096


dsl.register_callback("autodiff_test_double")(lambda x: x * 2)


def _on_host(x):
    return total(ops.custom("autodiff_test_double", x.device, [x], [x.type])[0] * x)


def _on_host_in_loop(x):
    return ops.scan(lambda c, y: (c + _on_host(y), None), x[0], x)[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dsl.grad(ops.sin)(X), DerivativeError, r"scalar.*f64\[3\]"),
        (lambda: dsl.grad(lambda x: (total(x), x))(X), DerivativeError, "has_aux"),
        (lambda: dsl.grad(total, has_aux=True)(X), ArgumentError, "pair"),
        (lambda: dsl.grad(total)({"n": np.arange(3)}), DerivativeError, r"0\['n'\].*i64"),
        (lambda: dsl.grad(total)(3), DerivativeError, "argument 0.*i64"),
        (lambda: dsl.grad(total, 1)(X), ArgumentError, "argnums"),
        (lambda: dsl.grad(_on_host)(X), DerivativeError, "autodiff_test_double"),
        (lambda: dsl.grad(_on_host_in_loop)(X), DerivativeError, "autodiff_test_double"),
        (lambda: dsl.jvp(_on_host, (X,), (X,)), DerivativeError, "autodiff_test_double"),
        (lambda: dsl.grad(dsl.custom_vjp(total))(X), DerivativeError, "defvjp"),
        (lambda: dsl.jvp(total, (X,), (X[:2],)), ShapeError, "tangent"),
        (lambda: dsl.jvp(total, (X,), (X.astype("f4"),)), DTypeError, "tangent"),
        (lambda: dsl.jvp(total, (X,), (X, X)), ArgumentError, "nested"),
        (lambda: dsl.vjp(ops.sin, X)[1](X[:2]), ShapeError, "cotangent"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_callback_needs_no_rule_behind_stop_gradient():
    gradient = dsl.grad(lambda x: _on_host(ops.stop_gradient(x)) * x[0])
    assert_allclose(gradient(X), [28, 0, 0])


def test_custom_vjp_passes_keyword_only_arguments_on():
    f = dsl.custom_vjp(lambda a, *, scale=1.0: a * scale)
    f.defvjp(lambda a, scale=1.0: (a * scale, None), lambda _, g: (g,))
    assert dsl.graph(lambda a: f(a, scale=5.0))(np.ones(2)).tolist() == [5, 5]


def test_a_carry_or_a_forward_rule_of_another_structure_is_refused():
    def renaming(carry, x):
        return {"z": carry["p"], "a": carry["q"] + x}, None

    with pytest.raises(ValueError, match="the carry changes"):
        dsl.graph(lambda x: ops.scan(renaming, {"p": x[0], "q": x[0]}, x))(np.ones(3))
    f = dsl.custom_vjp(lambda a: {"a": a, "b": a * 2})
    f.defvjp(lambda a: ((a * 2, a), None), lambda _, g: (g["a"],))
    with pytest.raises(ValueError, match="the forward rule"):
        dsl.grad(lambda a: f(a)["a"])(1.0)
