"""Random graphs on a GPU, and the shrunken form of each fault that they have found there."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops


def test_a_seeded_sample(device):
    command = [sys.executable, "-m", "fuzz", "--count", "3", "--processes", "1", "--only", device]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "3 graphs, 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@np.errstate(all="ignore")
def test_arithmetic_with_a_constant_zero_is_done(device, dtype):
    def f(x):
        return x * 0, 0 / x, x / 0, x * ops.cast(ops.full([5], 0, DType.int32), x.dtype)

    x = np.array([np.nan, np.inf, 0, 1, -2], dtype)
    found = [np.asarray(y) for y in dsl.graph(f, device=device)(x)]
    assert_array_equal(found, [x * 0, 0 / x, x / 0, x * 0])


def test_a_negative_i32_index_on_a_symbolic_axis(device):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    column = dsl.graph(lambda x, i: x[:-1, i], inputs=["f32[m, n]", "i32[]"], device=device)
    assert_array_equal(np.asarray(column(x, np.array(-1, np.int32))), x[:-1, -1])


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_dividing_the_lowest_integer(device, dtype):
    x, y = np.full(4, np.iinfo(dtype).min, dtype), np.array([-5, 7, 100, 1], dtype)
    found = dsl.graph(lambda x, y: (x // y, x % y, ops.fmod(x, y)), device=device)(x, y)
    assert_array_equal([*map(np.asarray, found)], [x // y, x % y, np.fmod(x, y)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_odd_negative_power_keeps_its_sign(device, dtype):
    x = np.array([-1.5, 0.4, -0.3, 2, -7], dtype)
    assert_allclose(dsl.graph(lambda x: ops.pow(x, -3), device=device)(x), x**-3, 1e-6)


def test_no_workgroup_goes_past_a_fixed_count_of_rows_of_symbolic_length(device):
    def variances(table, indices):
        return ops.var(ops.gather(table, indices[:129], 0), axis=(1, 2), correction=0)

    table, indices = np.arange(5, dtype=np.float32), np.full((256, 11, 8), 99)
    indices[:129] = np.arange(8) % 5
    found = dsl.graph(variances, inputs=[None, "i64[256, n, 8]"], device=device)(table, indices)
    assert_allclose(found, np.full((129, 1, 1), table[indices[0]].var()), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_exact_at_every_size(device, dtype):
    rng, names = np.random.default_rng(0), ["round", "floor", "ceil", "trunc"]
    x = rng.standard_normal(1000) * 2.0 ** rng.integers(-3, 60, 1000)
    x = np.concatenate([x, np.floor(x) + 0.5, [0, -0.0, np.inf, -np.inf]], dtype=dtype)
    found = dsl.graph(lambda x: [getattr(ops, name)(x) for name in names], device=device)(x)
    for name, y in zip(names, map(np.asarray, found), strict=True):
        assert_array_equal(y, getattr(np, name)(x), name)
        assert_array_equal(np.signbit(y), np.signbit(x), name)


def test_a_large_quotient_of_doubles_and_its_remainder(device):
    x, y = np.array([1e9, -1e9, 1e12, 1e15]), np.array([17.123, 3.3, -5.7, 110.1])
    found = dsl.graph(lambda x, y: (x // y, x % y, ops.fmod(x, y)), device=device)(x, y)
    assert_array_equal([*map(np.asarray, found)], [x // y, x % y, np.fmod(x, y)])
