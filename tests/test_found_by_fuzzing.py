"""The shrunken form of each fault that `make fuzz` has found."""

import numpy as np
import pytest
from fuzz import comparisons
from fuzz.program import Input, Program
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_whose_only_read_folds_away(axis):
    x = RNG.normal(size=(31, 31))
    found = dsl.graph(lambda x: ops.all(x, axis) | True)(x)
    assert np.asarray(found).all() and np.asarray(found).size == 31


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.int8])
@pytest.mark.parametrize("width", [17, 33])
def test_a_last_lane_that_is_narrowed_spares_its_neighbour(dtype, width):
    @dsl.graph
    def store(buffer, x):
        buffer[:, :width] = ops.cast(x * x, dtype)

    buffer = dsl.Buffer(np.full((2, width + 3), 7, dtype.to_numpy()))
    store(buffer, np.full((2, width), 3))
    assert_array_equal(np.asarray(buffer).astype(int), [[9] * width + [7] * 3] * 2)


def test_avx2_code_reads_no_register_of_padding_past_a_tail(monkeypatch):
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "1")
    pooled = "ops.max_pool2d(x, (3, 2), (3, 2), (1, 1), (1, 1), True)"
    comparisons.narrow_vectors(Program({"x": Input("f32", (1, 5, 9, 17))}, [{}], [], [pooled]))


@pytest.mark.parametrize(("queries", "keys", "depth"), [(0, 9, 5), (9, 0, 5), (9, 10, 0)])
def test_attention_with_an_empty_axis_has_gradients(queries, keys, depth):
    q, k, v = np.ones((queries, depth)), np.ones((keys, depth)), np.ones((keys, 4))
    gradients = dsl.grad(lambda *xs: ops.sum(ops.attention(*xs, scale=1.0), None)[0, 0], (0, 1, 2))
    dq, dk, dv = gradients(q, k, v)
    assert_array_equal(dq, 0 * q, strict=True)
    assert_array_equal(dk, 0 * k, strict=True)
    np.testing.assert_allclose(dv, v * queries / max(keys, 1), strict=True)


@pytest.mark.parametrize("queries", [3, 33])
@pytest.mark.parametrize("symbolic", [False, True])
def test_attention_from_primitives_is_zero_without_keys(queries, symbolic):
    def attend(q, k, mask):
        return ops.softmax(q @ k.T + mask) @ k

    types = [f"f32[{queries}, 17]", "f32[keys, 17]", "f32[keys]"]

    @dsl.graph(inputs=types if symbolic else None)
    def with_gradient(q, k, mask):
        return attend(q, k, mask), dsl.grad(lambda q: ops.sum(attend(q, k, mask), None)[0, 0])(q)

    q = np.ones((queries, 17), np.float32)
    for keys, wanted in [(0, 0), (2, np.nan)]:
        k, mask = np.ones((keys, 17), np.float32), np.full(keys, -np.inf, np.float32)
        for found in with_gradient(q, k, mask):
            assert_array_equal(np.asarray(found), np.full_like(q, wanted), strict=True)


@pytest.mark.parametrize("size", ["67", "n"])
def test_positions_and_sizes_to_a_traced_power(size):
    @dsl.graph(inputs=[f"i64[{size}]"])
    def powers(exponents):
        positions = ops.range(0, exponents.shape[0], dtype=DType.int64)
        length = ops.cast(exponents.shape[0], DType.int64)
        return positions**exponents, length**exponents, positions ** (2**40)

    exponents = np.arange(67)[::-1].copy()
    wanted = [np.arange(67) ** exponents, 67**exponents, np.arange(67) ** 2**40]
    assert_array_equal([*map(np.asarray, powers(exponents))], wanted)


@pytest.mark.parametrize("size", ["70000", "n"])
def test_products_of_positions_wrap_before_they_are_compared(size):
    def signs(i, n):
        return (i * i) * (i * i) < 0, i * n * 2654435761 < 0, i * n * n * 100_000 < 0

    @dsl.graph(inputs=[f"i64[{size}]"])
    def graph(x):
        (n,) = x.shape
        return signs(ops.range(0, n, dtype=DType.int64), ops.cast(n, DType.int64))

    positions = np.arange(70_000)
    assert_array_equal([*map(np.asarray, graph(positions))], signs(positions, 70_000))


def test_a_fourier_transform_of_a_constant():
    def total(x):
        return ops.irfft(x, 8, 0).sum(axis=None).reshape([])

    slopes = dsl.graph(dsl.grad(total))(np.zeros((64, 64)))
    assert_allclose(slopes, np.eye(64, 1) * np.ones(64), atol=1e-12)  # Only the mean has a sum.


def test_a_size_of_clamped_slices_is_reshaped_at_every_length():
    def positions(x):
        corner = x[1:][-2:, :-1]
        return ops.reshape(ops.range(0, corner.type.size), corner.shape)

    graph = dsl.graph(positions, inputs=["f32[n, n]"])
    assert [graph(np.ones((n, n), "f4")).shape for n in (1, 2, 5)] == [(0, 0), (1, 1), (2, 4)]


def test_only_the_slice_that_an_op_needs_whole_must_be_whole():
    w = np.arange(6, dtype=np.float32).reshape(2, 3)
    graph = dsl.graph(lambda x: x[-2:, -2:] @ w, inputs=["f32[m, n]"])
    for x in (np.ones((1, 2), "f4"), np.ones((5, 4), "f4")):
        np.testing.assert_array_equal(graph(x), x[-2:, -2:] @ w)
    with pytest.raises(ValueError, match="does not have the shape"):
        graph(np.ones((5, 1), "f4"))


@pytest.mark.parametrize("type_", ["i64[0, 3]", "i64[n, 3]"])
def test_an_upstream_pass_keeps_the_result_of_a_reduction_of_nothing(type_):
    def reduce(x):
        zeros = ops.zeros_like(x)
        return ops.prod(x, 0), ops.prod(zeros, 0), ops.all(zeros, 0), ops.any(zeros + 1, 0)

    graph = dsl.graph(reduce, inputs=[type_], passes=["func.func(linalg-fuse-elementwise-ops)"])
    for x in [np.full((n, 3), 2) for n in ([0, 2] if "n" in type_ else [0])]:
        expected = x.prod(0), (0 * x).prod(0), (0 * x).all(0), x.any(0)
        assert_array_equal([np.asarray(y)[0] for y in graph(x)], expected)


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.float16])
def test_an_upstream_pass_keeps_the_rounding_of_a_factor(dtype):
    def chained(x, y, lower):
        return ops.cast(lower @ (x @ y), DType.float32)

    x, y, lower = (x.astype(dtype.to_numpy()) for x in (*RNG.normal(size=(2, 5, 5)), np.tri(5)))
    types = [dsl.TensorType(dtype, shape) for shape in (["m", 5], [5, "n"], ["m", "m"])]
    graph = dsl.graph(chained, inputs=types, passes=["func.func(linalg-specialize-generic-ops)"])
    assert_array_equal(graph(x, y, lower), dsl.graph(chained, inputs=types)(x, y, lower))


@pytest.mark.parametrize("passes", [[], ["func.func(cse)"]])
def test_a_size_of_1_broadcasts_to_a_slice_that_may_be_empty(passes):
    def f(x, one):
        return x[:1] + one, ops.broadcast_to(one, x[:1].shape), ops.sum(x[:3] * x[:3], 0)

    graph, one = dsl.graph(f, inputs=["f32[n]", "f32[1]"], passes=passes), np.float32([7])
    assert [y.tolist() for y in graph(np.float32([]), one)] == [[], [], [0]]
    assert [y.tolist() for y in graph(np.float32([1, 2]), one)] == [[8], [7], [5]]


@pytest.mark.parametrize(
    "term",
    [
        lambda a, b: -a * b,
        lambda a, b: a * ops.floor(b),
        lambda a, b: abs(a * b),
        lambda a, b: ops.cast(a * b, DType.float64),
    ],
)
def test_an_upstream_pass_keeps_the_other_ops_in_a_sum_of_products(term):
    def total(a, b):
        return ops.sum(term(a[:, None], b[None]), 2)

    a, b = RNG.normal(size=(3, 5)).astype("f4"), RNG.normal(size=(4, 5)).astype("f4")
    graph = dsl.graph(total, passes=["func.func(linalg-specialize-generic-ops)"])
    found, expected = (np.asarray(f(a, b)) for f in (graph, dsl.graph(total)))
    assert_allclose(found, expected, atol=50 * np.finfo(found.dtype).eps)
