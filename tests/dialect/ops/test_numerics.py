"""What a result means, as docs/numerics.md states it."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.5, 200.0, 1e-40], np.float32)
HALVES = [np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
MANY = 10_000_000


def run(function, *args):
    results = dsl.graph(function)(*args)
    return [*map(np.asarray, results)] if isinstance(results, list | tuple) else np.asarray(results)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("captured", [False, True], ids=["computed", "folded"])
@np.errstate(all="ignore")
def test_no_rewrite_hides_nan_infinity_or_the_sign_of_zero(captured):
    def cases(lib, x):
        return [x * 0, x + 0, x - x, x / x, 0 - x, 0 / x, lib.log(lib.exp(x)), lib.sqrt(x) ** 2]

    found = run(lambda x: cases(ops, ops.constant(SPECIAL) if captured else x), SPECIAL)
    for got, expected in zip(found, cases(np, SPECIAL), strict=True):
        assert_allclose(got, expected, rtol=1e-6, atol=1e-39)
        assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_wins_every_reduction_wherever_it_lies(axis):
    x = normal(37, 37)
    x[np.arange(1, 37), np.arange(1, 37)] = np.nan
    found = run(lambda x: [f(x, axis=axis) for f in (ops.max, ops.min, ops.sum, ops.argmax)], x)
    for got, f in zip(found, (np.max, np.min, np.sum, np.argmax), strict=True):
        assert_allclose(got, f(x, axis, keepdims=True), rtol=1e-5)


def test_nan_passes_through_max_min_and_relu_and_equals_nothing():
    x, y = SPECIAL[:, None], SPECIAL
    found = run(lambda x, y: [ops.max(x, y), ops.min(x, y), ops.relu(y), x >= y, x != y], x, y)
    expected = [np.maximum(x, y), np.minimum(x, y), np.maximum(y, 0), x >= y, x != y]
    for got, want in zip(found, expected, strict=True):
        assert_array_equal(got, want)


@np.errstate(all="ignore")
def test_infinity_in_a_product_reaches_only_its_own_row_and_column():
    x, w = normal(13, 35), normal(35, 67, seed=1)
    x[3, 34], w[0, 66], w[34, 5] = np.inf, np.nan, 0
    for got in run(lambda x, given: [x @ w, x @ given], x, w):
        assert_allclose(got, (x[:, :, None] * w).sum(1), atol=1e-4)


def test_a_weight_of_zeros_does_not_hide_nan():
    x = np.full((4, 80), np.nan, np.float32)
    assert np.isnan(run(lambda x: x @ np.zeros((80, 80), np.float32), x)).all()


def test_an_infinite_term_leaves_a_long_sum_infinite():
    x = np.ones(300_000, np.float32)
    x[77] = np.inf
    assert [y[-1] for y in run(lambda x: [ops.sum(x), ops.cumsum(x)], x)] == [np.inf, np.inf]


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_round_after_every_op(dtype):
    x, y, z = (normal(1001, dtype=dtype, seed=seed) for seed in range(3))
    found = run(lambda x, y, z: (x * y + z) / y - x, x, y, z)
    assert_array_equal(found.view(np.uint16), ((x * y + z) / y - x).view(np.uint16))


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_round_between_a_product_and_its_epilogue_and_before_a_sum(dtype):
    x = np.random.default_rng(0).integers(0, 30, (19, 70)).astype(dtype)
    wide = x.astype(np.float64)
    product = (wide @ wide.T).astype(dtype)
    found, squares = run(lambda x: [x @ x.T - product, ops.sum(x * x * 0.25)], x)
    assert not found.astype(np.float32).any()
    expected = ((x * x).astype(np.float64) * 0.25).sum(-1, keepdims=True).astype(dtype)
    assert_array_equal(squares.view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_computed_in_f32_inside_one_op(dtype):
    x = np.ones(4096, dtype)
    found = run(lambda x: [ops.sum(x), x @ x, ops.cumsum(x)[-1], ops.mean(x * 512)], x)
    assert [float(y.item()) for y in found] == [4096, 4096, 4096, 512]


@pytest.mark.parametrize("dtype", HALVES)
@np.errstate(all="ignore")
def test_conversions_to_and_from_halves_are_exact(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    ties = (wide[1:].astype(np.float64) / 2 + wide[:-1] / 2).astype(np.float32)
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), SPECIAL])
    half = DType.from_numpy(np.dtype(dtype))
    up, down = run(lambda x, y: [ops.cast(x, DType.float32), ops.cast(y, half)], every, near)
    assert_array_equal(up, wide)
    assert_array_equal(down.astype(np.float32), near.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((MANY,), 0), ((MANY, 2), 0), ((2, MANY), 1), ((MANY // 8, 16), 0), ((3163, 2, 3163), (0, 2))],
)
def test_long_sums_stay_accurate_along_any_axis(shape, axis, symbolic):
    x = np.full(shape, 0.1, np.float32)
    sizes = ", ".join(f"n{i}" if symbolic else str(n) for i, n in enumerate(shape))
    found = dsl.graph(lambda x: ops.sum(x, axis), inputs=[f"f32[{sizes}]"])(x)
    assert_allclose(found, 0.1 * x.size / found.size, rtol=1e-5)


@pytest.mark.parametrize(
    ("left", "right"),
    [((MANY,), (MANY,)), ((2, MANY), (MANY,)), ((MANY,), (MANY, 2)), ((8, 10**6), (10**6, 16))],
)
def test_long_dot_products_stay_accurate(left, right):
    found = run(ops.matmul, np.full(left, 0.1, np.float32), np.ones(right, np.float32))
    assert_allclose(found, 0.1 * left[-1], rtol=1e-5)


def test_long_running_sums_and_softmaxes_stay_accurate():
    x = np.full(MANY, 0.1, np.float32)
    running, weights = run(lambda x: [ops.cumsum(x), ops.softmax(x)], x)
    assert_allclose(running[999::1000], np.arange(1000, MANY + 1, 1000) * 0.1, rtol=1e-5)
    assert_allclose(weights[::1000], 1 / MANY, rtol=1e-5)


def test_attention_over_many_keys_stays_accurate():
    q, v = np.zeros((16, 4), np.float32), np.full((300_000, 4), 0.1, np.float32)
    assert_allclose(run(lambda q, v: ops.attention(q, v, v), q, v), 0.1, rtol=1e-5)


def test_layer_norm_survives_a_large_mean():
    x, ones = normal(3, 768) + 1000, np.ones(768, np.float32)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True) + 1
    assert_allclose(run(lambda x: ops.layer_norm(x, ones, ones, 0.0), x), expected, atol=1e-3)


def test_threaded_kernels_give_the_same_bits_every_time():
    def f(x):
        return [ops.sum(x, (0, 1)), ops.sum(x, 0), x.T @ x, ops.attention(x, x, x), ops.cumsum(x)]

    x, graph = normal(1500, 130), dsl.graph(f)
    runs = [graph(x) for _ in range(5)] + [dsl.graph(f)(x)]
    assert len({b"".join(np.asarray(y).tobytes() for y in results) for results in runs}) == 1


@pytest.mark.parametrize("dtype", INTEGERS)
@np.errstate(all="ignore")
def test_integers_wrap_and_division_never_traps(dtype):
    info = np.iinfo(dtype)
    y = np.array([info.min, info.max, info.max - 1, 0, 1, 2, 7, -1 if info.min else 3], dtype)

    def cases(x, y):
        return [x + y, x - y, x * y, x // y, x % y, y // 0, y % 0, y // 4, y % 7, -y, y + 1 > y]

    for got, expected in zip(run(cases, y[:, None], y), cases(y[:, None], y), strict=True):
        assert_array_equal(got, expected, strict=True)


@np.errstate(all="ignore")
def test_arithmetic_on_ranges_means_what_it_does_on_data():
    def cases(i, narrow):
        big = i * 2**62
        wide = [(i - 5) // 3, (i - 5) % 3, i // -2, i % -3, i // 0, 7 // i, 7 % (i - 3)]
        return [*wide, big // 2**62, big >= 0, narrow * 100 // 7, narrow + 120 > 0]

    def traced():
        return cases(ops.range(0, 20), ops.range(0, 20, dtype=DType.int8))

    for got, want in zip(run(traced), cases(np.arange(20), np.arange(20, dtype="i1")), strict=True):
        assert_array_equal(got, want, strict=True)


def test_shifts_past_the_width_do_what_numpy_does():
    x, by = np.array([[-5], [5]], np.int32), np.array([0, 1, 31, 32, 33, 100], np.int32)
    assert_array_equal(run(lambda x, by: [x << by, x >> by], x, by), [x << by, x >> by])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_floats_truncate_and_saturate_to_integers(dtype):
    x, info = (
        np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.9, -0.9], np.float32),
        np.iinfo(dtype),
    )
    found = run(lambda x: ops.cast(x, DType.from_numpy(np.dtype(dtype))), x)
    assert found.tolist() == [0, info.max, info.min, info.max, info.min, 2, 0]


@pytest.mark.parametrize(
    ("left", "right", "common"),
    [
        ("f2", "f4", "f4"),
        ("i1", "i4", "i4"),
        ("u1", "i2", "i2"),
        ("i2", "f4", "f4"),
        ("?", "u1", "u1"),
    ],
)
def test_two_dtypes_meet_in_the_one_that_holds_both(left, right, common):
    found = run(ops.add, np.ones(3, left), np.ones(3, right))
    assert_array_equal(found, np.full(3, 2, common), strict=True)


def test_python_scalars_keep_their_precision_until_they_meet_a_tensor():
    found = run(lambda x, s: [x * 0.1, x * s, x * (s / 3)], np.ones(1), 0.1)
    assert [y.item() for y in found] == [0.1, 0.1, 0.1 / 3]


@pytest.mark.parametrize("rows", [3, 40])
def test_a_row_without_keys_is_nan_in_softmax_and_zero_in_attention(rows):
    def f(x, mask):
        written = ops.softmax(ops.where(mask, x @ x.T * 0.25, -math.inf)) @ x
        return [written, ops.attention(x, x, x, mask)]

    mask = np.ones((rows, rows), bool)
    mask[1] = False
    written, called = run(f, normal(rows, 16), mask)
    assert np.isnan(written[1]).all()
    assert not called[1].any()
    assert_allclose(np.delete(written, 1, 0), np.delete(called, 1, 0), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (1, 1)])
def test_sizes_zero_and_one(shape, symbolic):
    def cases(x):
        return [x + 1, x @ x.T, x.T @ x, x[::-1], x[2:], x[:-1], x[::2]]

    def f(x):
        return [*cases(x), ops.sum(x, 0), ops.cumsum(x), ops.softmax(x), ops.concat([x, x])]

    x = np.full(shape, 2, np.float32)
    expected = [*cases(x), x.sum(0, keepdims=True), x, x / 2, np.concatenate([x, x])]
    found = dsl.graph(f, inputs=["f32[m, n]" if symbolic else None])(x)
    for got, want in zip(found, expected, strict=True):
        assert_array_equal(np.asarray(got), want, strict=True)


@pytest.mark.parametrize("key", np.s_[2:5, :3, 1:, :-1, -2:, ::-2, 1::3, 4:1:-1, -3:4], ids=str)
def test_a_slice_of_a_symbolic_axis_is_cut_as_in_numpy(key):
    f = dsl.graph(lambda x: (x[key], x[1:][key]), inputs=["i64[n]"])
    for x in map(np.arange, range(7)):
        assert [y.tolist() for y in f(x)] == [x[key].tolist(), x[1:][key].tolist()]


def test_an_op_that_needs_the_whole_slice_checks_it_at_run_time():
    f = dsl.graph(lambda x: x[2:5] @ np.ones(3, np.int64), inputs=["i64[n]"])
    assert f(np.arange(5)).item() == 9
    with pytest.raises(ValueError, match="n is 4"):
        f(np.arange(4))


def test_a_negative_size_is_refused_at_run_time():
    f = dsl.graph(lambda x: ops.broadcast_to(1.0, [x.shape[0] - 5]), inputs=["f32[n]"])
    with pytest.raises(ValueError, match="n - 5 is negative"):
        f(np.ones(3, np.float32))


def test_run_time_integers_keep_their_value_beside_narrow_tensors():
    assert dsl.graph(lambda x, s: x > s)(np.array([100], np.uint8), -1).item()
    assert dsl.graph(lambda x: x + 1)(np.array([True])).item() == 2
    halved = dsl.graph(lambda x: x.shape[0] // (x.shape[1] - 5), inputs=["f64[n, m]"])
    assert halved(np.ones((5, 3))).item() == -3


def test_a_sum_of_nothing_is_written_beside_an_empty_sibling():
    x, empty = np.arange(33, dtype=np.int32), np.zeros((33, 0), np.int32)

    def f(x, empty):
        rows = ops.sum(empty, 1)
        return [rows + x[:, None], ops.sum(empty - rows, (0, 1)), empty + ops.cumsum(rows, 0)]

    assert [y.tolist() for y in run(f, x, empty)] == [x[:, None].tolist(), [[0]], [[]] * 33]


def test_offsets_are_64_bit():
    # Pages of zeros that nothing touches take no memory.
    x = np.zeros((5, 2**30), np.uint8)
    x[4, -3:] = [1, 2, 3]
    found = run(lambda x, i: [x[4, -3:], x[i, -3:], x[:, -1]], x, 4)
    assert [y.tolist() for y in found] == [[1, 2, 3], [1, 2, 3], [0, 0, 0, 0, 3]]


def test_results_share_memory_with_no_input_weight_or_other_result():
    x, w = normal(40, 40), normal(40, 40, seed=1)

    @dsl.graph
    def f(x):
        y = x + 1
        return [x, ops.reshape(x, [-1]), y, y, ops.constant(w), ops.constant([1.0, 2.0])]

    arrays = [x, w, *map(np.asarray, f(x)), *map(np.asarray, f(x))]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize("size", [3, 300_000])
def test_later_calls_leave_a_view_of_an_earlier_result_alone(size):
    f, x = dsl.graph(lambda x, s: x + s), np.zeros(size, np.float32)
    views = [np.asarray(f(x, float(i)))[1:] for i in range(6)]
    assert [set(view.tolist()) for view in views] == [{i} for i in range(6)]
