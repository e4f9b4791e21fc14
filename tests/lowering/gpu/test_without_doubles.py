"""Devices with no f64 and no 64-bit atomics, such as Apple's, give the same results."""

import numpy as np
import pytest
from effort import LONG
from machines import apple
from programs import PROGRAMS
from sample_kernels import launched
from table import CASES, checks

from opweave import dsl
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory
from opweave.dsl import DType, ops
from opweave.kernel.stages import Kernel, Stage

EDGES = [0, 5e-324, 2e-308, 2**-1022, 1e-160, 0.5, 1, 1.5, 2.5, 2**52 - 0.5, 1e160, 1.7e308]
EDGES += [2**-150, 2**-126, 3.4028235677973366e38, np.inf, np.nan]


@pytest.fixture
def narrow(device):
    with apple.narrowing():
        yield device


def operands(count=20_000):
    """Every three edges, any bits, and sums and products that cancel."""
    rng, edges = np.random.default_rng(0), np.concatenate([EDGES, np.negative(EDGES)])
    anything = rng.integers(-(2**63), 2**63, (3, count)).view(np.float64)
    a, b, c = near = rng.normal(size=(3, count)) * 2.0 ** rng.integers(-70, 70, (3, count))
    short = (near.view(np.int64) >> 26 << 26).view(np.float64)
    cancelling = [[a, b, -a * b], [a, b * 2**-60 - a, c], near * 2**-520]
    grid = np.reshape(np.meshgrid(edges, edges, edges), (3, -1))
    return np.concatenate([grid, anything, near, short, *cancelling], 1)


def assert_same_bits(found, wanted):
    for x, y in zip(map(np.asarray, found), map(np.asarray, wanted), strict=True):
        x, y = (np.where(z != z, 7, z).astype(z.dtype).view(f"u{z.itemsize}") for z in (x, y))
        np.testing.assert_array_equal(x, y)


def test_each_op_is_correctly_rounded(narrow):
    def every_op(a, b, c, i):
        arithmetic = a + b, a - b, a * b, a / b, ops.sqrt(a), ops.max(a, b), ops.min(a, b)
        roundings = ops.floor(a), ops.ceil(a), ops.trunc(a), ops.round(a), abs(a), -a
        single, unsigned = ops.cast(a, DType.float32), ops.cast(i, DType.uint64)
        casts = [ops.cast(x, DType.float64) for x in (single, i, unsigned)]
        casts += [single, *(ops.cast(a, x) for x in (DType.int64, DType.uint64, DType.int8))]
        return *arithmetic, *roundings, *casts, a < b, a >= b, ops.equal(a, b), ops.is_nan(a)

    args = *(given := operands()), given[0].view(np.int64) >> np.arange(given.shape[1]) % 64
    assert_same_bits(*(dsl.graph(every_op, device=x)(*args) for x in (narrow, "cpu")))


def test_a_multiply_add_rounds_once(narrow):
    loop = Loop.new(0, (args := operands()).shape[1])
    *inputs, output = (Memory(DType.float64, (loop.extent,)) for _ in range(4))
    value = scalar.apply("math.fma", *(scalar.load(x, [loop.dim]) for x in inputs))
    kernel = Kernel(inputs, [output], [Stage("map", output, (loop,), loop.dim, value)])
    assert_same_bits(*([launched(kernel, [*args], x)] for x in (narrow, "cpu")))


@pytest.mark.parametrize(
    "name", ["argmax", "matmul_batched", "scatter_add_f64"][:: 1 if LONG else 2]
)
def test_a_schedule(name, narrow):
    PROGRAMS[name].check(narrow)


@pytest.mark.parametrize(
    "case", CASES if LONG else [x for x in CASES if "rope" in x.id][:1], ids=lambda case: case.id
)
def test_an_op(case, narrow):
    checks.check_values(case, narrow)
