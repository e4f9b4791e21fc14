import subprocess
import sys

import numpy as np
import pytest

from opweave import dsl, errors
from opweave.dsl import BufferType, DeviceRef, DType, TensorType, ops


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-4, atol=1e-5)


def like_first(name, **parameters):
    return lambda *xs: ops.custom(name, None, xs, [xs[0].type], parameters)[0]


@dsl.register_kernel("test.product")
def _(at, a, b, *, scale=1.0):
    i, j = at
    return scale * ops.sum_over(a.shape[1], lambda k: a[i, k] * b[k, j])


def product(a, b, **parameters):
    result = TensorType(a.dtype, [a.shape[0], b.shape[1]])
    return ops.custom("test.product", DeviceRef.CPU(), [a, b], [result], parameters)[0]


@dsl.register_kernel("test.blur")
def _(at, x, w):
    i, j = at
    return ops.sum_over(w.shape, lambda u, v: x.get(i + u - 1, j + v - 1) * w[u, v])


@dsl.register_kernel("test.conv1d")
def _(at, x, w):
    t, o = at
    return ops.sum_over(
        w.shape[0], lambda k: ops.sum_over(w.shape[1], lambda c: x[t + k, c] * w[k, c, o])
    )


@dsl.register_kernel("test.softmax")
def _(at, x):
    i, j = at
    top = ops.max_over(x.shape[1], lambda k: x[i, k])
    return ops.exp(x[i, j] - top) / ops.sum_over(x.shape[1], lambda k: ops.exp(x[i, k] - top))


@dsl.register_kernel("test.shift")
def _(at, x, *, by):
    return x[at[0] + by]


@dsl.register_kernel("test.rotate_and_add")
def _(at, state, x):
    (i,) = at
    return state[(i + 1) % at.shape[0]] + x[i], state[i]


@dsl.register_callback("test.host_sinh")
def host_sinh(x, *, scale=1.0):
    return scale * np.sinh(x)


@host_sinh.jvp
def _(inputs, outputs, tangents, *, scale):
    return scale * tangents[0] * ops.sqrt(1 + (outputs[0] / scale) ** 2)


@host_sinh.vjp
def _(inputs, outputs, cotangents, *, scale):
    return scale * cotangents[0] * ops.sqrt(1 + (outputs[0] / scale) ** 2)


dsl.register_callback("test.host_sort")(lambda x: np.sort(x))
dsl.register_kernel("test.cast")(lambda at, x, *, to: ops.cast(x[at], to))
dsl.register_kernel("test.lookup")(lambda at, table, rows: table[rows[at[0]], at[1]])


def blurred(x, w):
    padded, (n, m) = np.pad(x, 1), x.shape
    return sum(padded[u : u + n, v : v + m] * w[u, v] for u in range(3) for v in range(3))


def test_product_and_its_neighbours_are_one_kernel():
    a, b = floats(5, 7), floats(7, 19, seed=1)
    g = dsl.graph(lambda a, b: ops.relu(product(a, b, scale=0.5) + 1))
    close(g(a, b), np.maximum(0.5 * a @ b + 1, 0))
    assert len(g.compile(a, b).kernels) == 1
    assert g.mlir(a, b).count('"ow.custom"') == 1
    assert "linalg.generic" in g.mlir(a, b, stage="linalg")


def test_product_of_symbolic_sizes():
    g = dsl.graph(product, inputs=["f32[n, k]", "f32[k, m]"])
    for n, k, m in [(3, 4, 5), (1, 1, 1), (2, 0, 3), (0, 2, 3)]:
        a, b = floats(n, k), floats(k, m, seed=1)
        close(g(a, b), a @ b)
    assert g.cache_info().misses == 1


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float16", "float64"])
def test_product_of_other_dtypes(dtype):
    dsl.register_kernel(f"test.dot.{dtype}")(
        lambda at, a, b: ops.sum_over(a.shape[0], lambda k: a[k] * b[k])
    )
    a = np.arange(5).astype(dtype)
    g = dsl.graph(lambda a: ops.custom(f"test.dot.{dtype}", None, [a, a], [TensorType(dtype, [])]))
    assert g(a)[0].item() == 30 and g(a)[0].dtype == dtype


def test_stencil_with_borders_is_one_kernel():
    g, w = dsl.graph(like_first("test.blur"), inputs=["f32[n, m]", "f32[3, 3]"]), floats(3, 3)
    for shape in [(6, 21), (1, 1), (0, 4)]:
        close(g(floats(*shape), w), blurred(floats(*shape), w))
    assert len(g.compile().kernels) == 1


def test_nested_sums_store_nothing():
    x, w = floats(12, 3), floats(4, 3, 5, seed=1)
    g = dsl.graph(lambda x, w: ops.custom("test.conv1d", None, [x, w], ["f32[9, 5]"])[0])
    close(g(x, w), sum(x[k : k + 9] @ w[k] for k in range(4)))
    assert len(g.compile(x, w).kernels) == 1


def test_reductions_that_use_each_other():
    x = floats(4, 9)
    x[1, 2] = np.nan
    weights = np.exp(x - x.max(1, keepdims=True))
    close(dsl.graph(like_first("test.softmax"))(x), weights / weights.sum(1, keepdims=True))


def test_indices_from_data_are_checked():
    table = floats(5, 3)
    g = dsl.graph(lambda t, rows: ops.custom("test.lookup", None, [t, rows], ["f32[2, 3]"])[0])
    close(g(table, np.array([4, -2], np.int32)), table[[4, -2]])
    with pytest.raises(IndexError, match=r"test_custom\.py"):
        g(table, np.array([5, 0], np.int32))


def test_a_load_past_the_end_raises():
    with pytest.raises(IndexError):
        dsl.graph(like_first("test.shift", by=1))(floats(4))


def test_parameters_survive_printing_and_parsing():
    g = dsl.graph(lambda x: ops.custom("test.cast", None, [x], ["i8[2]"], {"to": DType.int8})[0])
    x = np.array([1.5, -2.5], np.float32)
    assert dsl.from_mlir(g.mlir(x))(x).tolist() == [1, -2]


def test_a_kernel_without_operands():
    dsl.register_kernel("test.eye")(lambda at: at[0] == at[1])
    g = dsl.graph(lambda: ops.custom("test.eye", None, [], ["bool[2, 3]"])[0])
    np.testing.assert_array_equal(g(), np.eye(2, 3, dtype=bool))


def test_an_inplace_kernel_reads_the_old_contents():
    g = dsl.graph(lambda s, x: ops.inplace_custom("test.rotate_and_add", None, [s, x], [x.type]))
    start, x = floats(37), floats(37, seed=1)
    state = dsl.Buffer(start)
    close(g(state, x)[0], start)
    close(state, np.roll(start, -1) + x)
    assert '"ow.inplace_custom"' in g.mlir(state, x)


def test_editing_a_kernel_does_not_reuse_cached_code():
    program = (
        "import sys, numpy; from opweave import dsl;"
        "dsl.register_kernel('k')(lambda at, x: x[at] * int(sys.argv[1]));"
        "g = dsl.graph(lambda x: dsl.ops.custom('k', None, [x], [x.type])[0]);"
        "print(g(numpy.ones(1, 'i4')).item())"
    )
    for factor in "23":
        printed = subprocess.check_output([sys.executable, "-c", program, factor], text=True)
        assert printed.strip() == factor


def test_callback_between_compiled_ops():
    g = dsl.graph(lambda x: like_first("test.host_sinh", scale=2)(x + 1) * 3, inputs=["f32[n]"])
    for n in (0, 5):
        close(g(floats(n)), 6 * np.sinh(floats(n) + 1))


def test_inplace_callbacks_run_in_program_order():
    seen = []

    @dsl.register_callback("test.double")
    def _(state, *, tag):
        seen.append((tag, state.item()))
        state *= 2

    @dsl.graph(inputs=[BufferType(DType.int32, [1])])
    def g(state):
        ops.inplace_custom("test.double", None, [state], parameters={"tag": DType.int8})
        ops.buffer_store(state, ops.buffer_load(state) + 1)
        ops.inplace_custom("test.double", None, [state], parameters={"tag": [1, "a"]})

    g(state := dsl.Buffer(np.array([3], np.int32)))
    assert seen == [(DType.int8, 3), ((1, "a"), 7)] and state.item() == 14


def test_a_callbacks_exception_reaches_the_caller():
    @dsl.register_callback("test.positive")
    def _(x):
        if (x < 0).any():
            raise KeyError("negative")
        return x

    g = dsl.graph(like_first("test.positive"))
    with pytest.raises(KeyError, match="negative"):
        g(-np.ones(2, np.float32))
    close(g(np.ones(2, np.float32)), [1, 1])


def test_a_callback_must_return_its_out_types():
    g = dsl.graph(lambda x: ops.custom("test.host_sort", None, [x], ["f64[3]"]))
    with pytest.raises(errors.DTypeError, match="host_sort returned float32"):
        g(floats(3))


def test_derivatives_follow_from_the_body():
    a, b = floats(3, 4), floats(4, 5, seed=1)
    da, db = dsl.grad(lambda a, b: ops.sum(product(a, b) ** 2, (0, 1))[0, 0], (0, 1))(a, b)
    close(da, 2 * (a @ b) @ b.T)
    close(db, 2 * a.T @ (a @ b))
    x, w, blur = floats(4, 5), floats(3, 3), like_first("test.blur")
    close(dsl.jvp(blur, (x, w), (x, w))[1], 2 * blurred(x, w))
    dx = dsl.grad(lambda x, w: ops.sum(blur(x, w), (0, 1))[0, 0])(x, w)
    close(dx, blurred(np.ones_like(x), w[::-1, ::-1]))


def test_derivatives_pass_through_an_inplace_kernel():
    def loss(x):
        state = ops.buffer_create(x.type.as_buffer())
        for _ in range(2):
            ops.inplace_custom("test.rotate_and_add", None, [state, x], [x.type])
        return ops.sum(state[:] ** 2)[0]

    x = floats(5)
    final = np.roll(x, -1) + x
    close(dsl.grad(loss)(x), 2 * (final + np.roll(final, 1)))


def test_vmap_follows_from_the_body():
    a, b = floats(2, 3, 4), floats(4, 5, seed=1)
    close(dsl.vmap(product, (0, None))(a, b), a @ b)


def test_registered_rules_of_a_callback():
    x, sinh = floats(4), like_first("test.host_sinh", scale=2.0)
    close(dsl.grad(lambda x: ops.sum(sinh(x))[0])(x), 2 * np.cosh(x))
    close(dsl.jvp(sinh, (x,), (x,))[1], 2 * x * np.cosh(x))


def test_a_registered_rule_replaces_the_bodys_and_is_checked():
    rounded = dsl.register_kernel("test.round")(lambda at, x: ops.round(x[at]))

    def gradient():
        return dsl.grad(lambda x: ops.sum(like_first("test.round")(x))[0])(floats(3))

    rounded.vjp(lambda inputs, outputs, cotangents: cotangents)
    close(gradient(), [1, 1, 1])
    rounded.vjp(lambda inputs, outputs, cotangents: cotangents[0][:2])
    with pytest.raises(errors.DerivativeError, match=r"vjp rule of test.round returns f32\[2\]"):
        gradient()


def test_a_callback_without_a_rule_is_named():
    with pytest.raises(errors.DerivativeError, match="host_sort"):
        dsl.grad(lambda x: ops.sum(like_first("test.host_sort")(x))[0])(floats(3))


BAD_CALLS = {
    "Did you mean 'test.shift'": lambda x, s: like_first("test.shifts")(x),
    "cannot take 2 operands": lambda x, s: like_first("test.shift", by=0)(x, x),
    "missing a required .*'by'": lambda x, s: like_first("test.shift")(x),
    "unexpected keyword argument 'b'": lambda x, s: like_first("test.host_sort", b=1)(x),
    "parameter by must be": lambda x, s: like_first("test.shift", by=x)(x),
    "returns f64 for a result": lambda x, s: like_first("test.cast", to=DType.float64)(x),
    "is given a buffer": lambda x, s: ops.custom("test.host_sort", None, [s], [x.type]),
    "no buffer": lambda x, s: ops.inplace_custom("test.rotate_and_add", None, [x, x]),
    "2 results, not 1": lambda x, s: ops.inplace_custom("test.rotate_and_add", None, [s, x]),
    "one shape": lambda x, s: ops.inplace_custom("test.rotate_and_add", None, [s, x], ["f32[2]"]),
    "values must be a list": lambda x, s: ops.custom("test.host_sort", None, x, [x.type]),
    "out_types must be a list": lambda x, s: ops.custom("test.host_sort", None, [x], x.type),
    "no out_types": lambda x, s: ops.custom("test.host_sort", None, [x], []),
    "runs on cpu:1": lambda x, s: ops.custom("test.host_sort", DeviceRef.CPU(1), [x], [x.type]),
    "only in the body of a kernel": lambda x, s: ops.sum_over(3, lambda k: k),
}

BAD_BODIES = {
    "takes 1 integer indices": lambda at, x: x[at[0], 0],
    "must hold integers": lambda at, x: x[x[at]],
    "whole operand": lambda at, x: ops.exp(x),
    "must be one element": lambda at, x: ops.sum_over(2, lambda k: x),
    "no truth value": lambda at, x: x[at] if at[0] > 0 else 0.0,
    "cannot depend on an index": lambda at, x: ops.sum_over(at[0], lambda k: x[k]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_are_refused_while_tracing(message):
    with pytest.raises(errors.OpweaveError, match=message) as caught:
        dsl.graph(BAD_CALLS[message]).mlir(floats(3), dsl.Buffer(floats(3)))
    assert caught.value.source.file == __file__


@pytest.mark.parametrize("message", BAD_BODIES)
def test_bad_bodies_are_refused_at_their_line(message):
    dsl.register_kernel(f"test.{message}")(body := BAD_BODIES[message])
    with pytest.raises(errors.OpweaveError) as caught:
        dsl.graph(like_first(f"test.{message}")).mlir(floats(3))
    assert message in caught.value.message
    assert caught.value.source.line == body.__code__.co_firstlineno


@pytest.mark.parametrize("on_host", [False, True])
def test_a_module_may_register_its_name_again(on_host):
    def run_cell(factor):
        if on_host:
            dsl.register_callback(name)(lambda x: x * factor)
        else:
            dsl.register_kernel(name)(lambda at, x: x[at] * factor)

    name, x = f"test.again.{on_host}", floats(3)
    scaled = like_first(name)
    users = [
        inner := dsl.graph(scaled),
        dsl.graph(lambda x: inner(x)),
        dsl.vmap(scaled),
        dsl.graph(dsl.vmap(scaled)),  # These two keep only the kernel's body, and not its name.
        dsl.graph(lambda x: dsl.graph(scaled, passes=["fuse"])(x)),
    ]
    for factor in (2, 3):
        run_cell(factor)
        for user in users * 2:
            close(user(x), x * factor)


def test_no_other_module_may_take_a_name():
    def foreign(x):
        return x

    foreign.__module__ = "another"
    for name in ("test.product", "opweave.print"):
        with pytest.raises(errors.ArgumentError, match="registered already"):
            dsl.register_callback(name)(foreign)
    with pytest.raises(errors.ArgumentError, match="under a name"):
        dsl.register_kernel(lambda at: 0)
