"""PyTorch's functions of each element, at special values and in every dtype."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from effort import LONG, long
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops

UNARY = """
abs acos acosh asin asinh atan atanh ceil celu cos cosh digamma elu erf erfc erfinv exp exp2 expm1
floor frac hardsigmoid hardswish hardtanh i0 isfinite isinf isnan leaky_relu lgamma log log10 log1p
log2 logsigmoid mish neg reciprocal relu relu6 round rsqrt selu sigmoid silu sin sinh softplus
softsign sqrt square tan tanh trunc
""".split()
BINARY = """
add atan2 div eq floor_divide fmod ge gt hypot isclose le lt maximum minimum mul ne pow remainder
sub xlogy
""".split()
OF_INTEGERS = """
abs bitwise_not ceil floor hardtanh isfinite isinf isnan neg relu relu6 round sign square trunc
add bitwise_and bitwise_or bitwise_xor eq floor_divide fmod ge gt le lt maximum minimum mul ne
remainder sub
""".split()
SIZES = [0, 2.0**-12, 0.25, 0.5, 1, 1.5, 2, 3, 6, 21.5, 96, 3072, np.inf, np.nan]
POINTS = np.array([*SIZES, *(-size for size in SIZES)])
TOLERANCES = {np.float32: 2e-6, np.float64: 1e-13, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}
FLOATS = list(TOLERANCES)[: None if LONG else 1]
INTEGERS = [np.int8, np.uint8, np.int64][: None if LONG else 1]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def reference(name):
    return getattr(functional, name, None) or getattr(torch, name)


def operands(name, points):
    binary = name in BINARY or name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    return np.array([*itertools.product(points, repeat=1 + binary)], points.dtype).T


def assert_close(got, want, dtype, xs):
    got, want = np.asarray(got), want.detach().numpy()
    want = want.astype(dtype) if want.dtype.kind == "f" else want
    assert got.dtype == want.dtype
    got, want, tolerance = got.astype(float), want.astype(float), TOLERANCES[dtype]
    wrong = ~np.isclose(got, want, tolerance, tolerance / 2, equal_nan=True)
    assert not wrong.any(), f"at {xs.T[wrong].tolist()}: {got[wrong]}, not {want[wrong]}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_special_values(name, dtype):
    xs = operands(name, POINTS)
    got = dsl.graph(getattr(ops, name))(*xs.astype(dtype))
    assert_close(got, reference(name)(*torch.tensor(xs)), dtype, xs)


@long
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_derivatives_at_kinks_and_far_out(name):
    """Wherever the value and PyTorch's derivative are finite."""
    xs = operands(name, POINTS[np.isfinite(POINTS)])
    inputs = [torch.tensor(x, requires_grad=True) for x in xs]
    y = reference(name)(*inputs)
    if not y.requires_grad or name == "floor_divide":
        return
    slopes = torch.autograd.grad(y.sum(), inputs)
    total = dsl.grad(lambda *xs: ops.sum(getattr(ops, name)(*xs))[0], tuple(range(len(xs))))
    for got, want in zip(dsl.graph(total)(*xs.astype(np.float32)), slopes, strict=True):
        finite = (y.float().isfinite() & want.float().isfinite()).numpy()
        assert_close(np.asarray(got)[finite], want[finite], np.float32, xs[:, finite])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", OF_INTEGERS)
def test_integers_to_their_limits(name, dtype):
    if name == "hardtanh" and dtype is np.uint8:
        return  # PyTorch refuses a negative bound.
    limits = np.iinfo(dtype)
    xs = operands(name, np.array([limits.min + 1, -7, -1, 1, 2, 7, limits.max]).astype(dtype))
    got, want = dsl.graph(getattr(ops, name))(*xs), reference(name)(*torch.tensor(xs))
    np.testing.assert_array_equal(got, want.numpy(), strict=True)
