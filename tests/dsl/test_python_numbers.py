"""A Python float keeps its f64 precision until it meets a tensor, and an int fits or raises."""

import math
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import DTypeError

X = np.float64([1, 2, 3])
MASK = X > 1.5


def total(x):
    return ops.reshape(ops.sum(x, axis=None), [])


def times(count, start, step):
    return ops.scan(lambda t, _: (t + step, t), start, length=count)


@dsl.graph
def root(s):
    return ops.sqrt(s)


@dsl.custom_vjp
def scaled(x, s):
    return x * s


scaled.defvjp(lambda x, s: (x * s, (x, s)), lambda kept, g: (g * kept[1], None))

# Each is a function of a tensor and of the number 0.1, and the factor that it computes.
FLOATS = {
    "function": (lambda x, s: ops.exp(ops.sin(s)), math.exp(math.sin(0.1))),
    "with an option": (lambda x, s: ops.leaky_relu(-s, 0.3), -0.1 * 0.3),
    "two operands": (lambda x, s: ops.atan2(s, 3), math.atan2(0.1, 3)),
    "wrapper": (lambda x, s: ops.clamp(ops.square(s), 0, 1) + ops.reciprocal(s), 0.1**2 + 10),
    "where": (lambda x, s: ops.where(x > 1.5, s, 0.7), np.where(MASK, 0.1, 0.7)),
    "where, then more": (
        lambda x, s: ops.exp(ops.where(x > 1.5, s, 1) / 3),
        np.exp(np.where(MASK, 0.1, 1) / 3),
    ),
    "full": (lambda x, s: ops.full([3], s), 0.1),
    "stack": (lambda x, s: ops.stack([s, 0.2, 1]), np.array([0.1, 0.2, 1])),
    "views": (lambda x, s: ops.broadcast_to(s, [2, 3]).T[::-1, 0], 0.1),
    "reduction": (lambda x, s: ops.sum(ops.full([7], s)), 0.7),
    "constant": (lambda x, s: ops.constant([0.1, 0.2, 0.3]) + s, np.array([0.2, 0.3, 0.4])),
    "long constant": (lambda x, s: ops.constant([0.1 * i for i in range(12)])[9:], X / 10 + 0.8),
    "arange": (lambda x, s: ops.arange(0, 0.25, 0.1) + s, X / 10),
    "dim": (lambda x, s: ops.full([3], s) / x[x > 0].shape[0], 0.1 / 3),
    "cast": (lambda x, s: ops.cast(ops.full([3], s) * 1e10 + 1, DType.int64) > 10**9, True),
    "cond": (lambda x, s: ops.cond(x[0] > 0, None, lambda: s, lambda: 0.2)[0], 0.1),
    "cond with a tensor": (lambda x, s: ops.cond(x[0] > 0, None, lambda: s, lambda: x[0])[0], 0.1),
    "subgraph": (lambda x, s: root(s), math.sqrt(0.1)),
    "checkpoint": (lambda x, s: dsl.checkpoint(ops.sqrt)(s), math.sqrt(0.1)),
    "custom_vjp": (lambda x, s: scaled(1.0, s), 0.1),
    "scan's carry": (lambda x, s: times(1000, 0.0, s)[0], sum([0.1] * 1000)),
    "scan's results": (lambda x, s: times(3, s, s)[1], X / 10),
    "scan's inputs": (
        lambda x, s: ops.scan(lambda c, t: (c + t, None), x[0], ops.full([4], s))[0],
        1.4,
    ),
    "shaped state": (
        lambda x, s: ops.scan(lambda c, _: (c * 1.1, None), ops.full([3], s), length=2)[0],
        0.1 * 1.1 * 1.1,
    ),
    "while": (
        lambda x, s: ops.while_loop([0.0], lambda t: t < 0.95, lambda t: t + s)[0],
        sum([0.1] * 10),
    ),
    "state that feeds state": (
        lambda x, s: ops.while_loop([s, s], lambda a, _: a < 2, lambda a, _: [a + x[0], a * 3])[1],
        3.3,
    ),
    "nested loops": (
        lambda x, s: ops.scan(lambda c, _: (times(3, c, s)[0], None), s, length=3)[0],
        sum([0.1] * 10),
    ),
    "vmap": (lambda x, s: dsl.vmap(ops.sin)(ops.full([3], s)), math.sin(0.1)),
    "grad": (lambda x, s: dsl.grad(lambda t: total(x * t * t))(s), 1.2),
    "value_and_grad": (lambda x, s: dsl.value_and_grad(lambda t: t * t * t)(s)[0], 1e-3),
    "jvp": (lambda x, s: dsl.jvp(lambda t: ops.exp(t), [s], [s])[1], math.exp(0.1) * 0.1),
    "hessian": (lambda x, s: dsl.hessian(lambda t: ops.sin(t))(s), -math.sin(0.1)),
    "operand of a composite": (
        lambda x, s: ops.scatter(x, ops.full([1], s), np.array([0])),
        np.array([0.1, 2, 3]),
    ),
}


@pytest.mark.parametrize("is_literal", [True, False], ids=["literal", "argument"])
@pytest.mark.parametrize(("factor", "expected"), FLOATS.values(), ids=FLOATS)
def test_a_float_reaches_an_f64_tensor_unrounded(factor, expected, is_literal):
    f = dsl.graph(lambda x, s: x * factor(x, 0.1 if is_literal else s))
    assert_allclose(f(X, 0.1), X * expected, rtol=1e-13, strict=True)


@pytest.mark.parametrize("name", ["where, then more", "full", "constant", "shaped state"])
def test_an_f32_program_computes_nothing_in_f64(name):
    factor, expected = FLOATS[name]
    g, x = dsl.graph(lambda x: x * factor(x, 0.1)), np.float32(X)
    assert_allclose(g(x), np.float32(X * expected), rtol=1e-6, strict=True)
    assert "f64" not in g.mlir(x, stage="fused")


def test_an_f32_that_was_asked_for_stays_rounded():
    def f(x):
        made = ops.full([3], 0.1, DType.float32), ops.cast(ops.sqrt(0.01), DType.float32)
        return [x * y for y in (*made, ops.zeros([3]) + 0.1, ops.constant(np.float32(0.1)))]

    assert_array_equal(dsl.graph(f)(X), [X * np.float32(0.1)] * 4)


def test_a_float_in_a_loop_takes_the_dtype_of_the_tensors_that_it_meets():
    def f(x):
        by_while = ops.while_loop([0.0], lambda t: t < 2, lambda t: t * 1.5 + x[0])[0]
        return by_while, ops.scan(lambda t, row: (t + row, None), 0.0, x)[0]

    for given, kept in [("f8", "f8"), ("f4", "f4"), ("f2", "f4")]:
        assert_array_equal(dsl.graph(f)(X.astype(given)), np.array([2.5, 6], kept), strict=True)


def test_derivatives_keep_floats_outside_a_graph_too():
    value, _ = dsl.value_and_grad(lambda s, x: total(x * s))(0.1, X)
    assert_allclose(value, 0.6, rtol=1e-14)
    assert_allclose(dsl.grad(lambda x, s: total(scaled(x, s)))(X, 0.1), [0.1] * 3, rtol=1e-14)


def test_a_long_chain_of_floats_needs_no_recursion():
    def f(x):
        numbers = ops.full([3], 0.1)
        for _ in range(sys.getrecursionlimit()):
            numbers = -numbers
        return x * numbers

    assert_array_equal(dsl.graph(f)(X), X * 0.1)


def test_python_scalars_combine_as_in_python():
    g = dsl.graph(
        lambda x, n, a: (x * n**-1, x * x.shape[0] ** -2, a + a), inputs=["f64[k]", None, None]
    )
    by_argument, by_dim, count = g(X, 3, True)
    assert_allclose([by_argument, by_dim], [X / 3, X / 9], rtol=1e-14)
    assert int(count) == 2


def stored(x, n):
    buffer = ops.buffer_create(dsl.BufferType(x.dtype, [2]))
    buffer[0] = n
    return buffer[0]


# Each gives the number, in the dtype of a tensor of zeros.
INTEGERS = {
    "add": lambda x, n: x + n,
    "clamp": lambda x, n: ops.clamp(x, n, None),
    "maximum": lambda x, n: ops.max(x, n),
    "where": lambda x, n: ops.where(x == 0, n, x),
    "full": lambda x, n: ops.full([1], n, x.dtype),
    "full_like": lambda x, n: ops.full_like(x, n),
    "stack": lambda x, n: ops.stack([n, x[0]]),
    "index_fill": lambda x, n: ops.index_fill(x, n, np.array([0])),
    "range": lambda x, n: ops.range(n, n + 1, out_dim=1, dtype=x.dtype),
    "store": stored,
    "cond": lambda x, n: ops.cond(x[0] != 0, None, lambda: x[0], lambda: n)[0],
    "scan": lambda x, n: ops.scan(lambda c, row: (row, c), n, x)[1],
    "subgraph": lambda x, n: dsl.graph(lambda y: y, inputs=[f"{x.dtype}[]"])(n),
}


@pytest.mark.parametrize("use", INTEGERS.values(), ids=INTEGERS)
def test_an_integer_that_does_not_fit_is_an_error(use):
    x = np.zeros(1, np.uint8)
    by_argument = dsl.graph(use)
    by_dim = dsl.graph(lambda x, y: use(x, y.shape[0]), inputs=[None, "bool[n]"])
    for run in (
        lambda n: by_argument(x, n),
        lambda n: by_dim(x, np.zeros(n, bool)),
        lambda n: dsl.graph(lambda x: use(x, n))(x),
    ):
        found = np.asarray(run(255))
        assert (found.flat[0], found.dtype) == (255, np.uint8)
        with pytest.raises(DTypeError, match="not fit u8"):
            run(256)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u2", "u4", "u8", "f2"])
def test_the_limits_of_each_dtype(dtype):
    g, x = dsl.graph(lambda x, n: x + n), np.zeros(1, dtype)
    info = np.finfo(dtype) if dtype == "f2" else np.iinfo(dtype)
    low, high = int(info.min), min(int(info.max), sys.maxsize)
    assert [g(x, n).item() for n in (low, high)] == [low, high]
    for n in {low - 1, high + 1} - {sys.maxsize + 1}:
        for run in (g, lambda x, n: dsl.graph(lambda x: x + n)(x)):
            with pytest.raises(DTypeError, match="not fit"):
                run(x, n)


def test_options_that_do_not_fit_are_errors():
    x = np.zeros(1, np.uint8)
    for f in (lambda x: ops.pad(x, [1, 0], value=256), lambda x: ops.arange(257, dtype=x.dtype)):
        with pytest.raises(DTypeError, match="not fit u8"):
            dsl.graph(f)(x)
    filled = dsl.graph(ops.full_like)
    assert filled(x, 3.0).item() == 3
    with pytest.raises(DTypeError, match="not fit u8"):
        filled(x, 3.5)
    with pytest.raises(DTypeError, match="not fit f16"):
        dsl.graph(lambda x: x, inputs=["f16[]"])(70_000)


def test_an_integer_need_not_fit_where_it_is_compared_cast_or_not_used():
    def f(x, n):
        (untaken,) = ops.cond(n < 256, None, lambda: x + n, lambda: x)
        return x < n, ops.cast(n, DType.uint8), untaken

    assert [y.tolist() for y in dsl.graph(f)(np.uint8([200]), 300)] == [[True], 44, [200]]
