"""Corners in which an op has eager mode's values, or raises as eager mode does."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from opweave.errors import OpweaveError

NAN = float("nan")


def like_eager(function, *calls, **settings):
    torch._dynamo.reset()
    ours = torch.compile(function, backend="opweave", options={"fallback": False}, **settings)
    for args in calls:
        try:
            expected = function(*args)
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, OpweaveError)):
                ours(*args)
        else:
            assert_close(ours(*args), expected, equal_nan=True)


SCALARS = {
    "add": lambda x, n: x + n,
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "compare": lambda x, n: x < n,
    "clamp": lambda x, n: x.clamp(0, n),
    "clamp_min": lambda x, n: x.clamp(200 - n, 50),
    "hardtanh": lambda x, n: functional.hardtanh(x, 0, n),
    "fill": lambda x, n: torch.full_like(x, n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "index_fill": lambda x, n: x.index_fill(0, torch.tensor([1]), n),
    "scatter": lambda x, n: x.scatter(0, torch.tensor([1]), n),
    "pad": lambda x, n: functional.pad(x, [1, 0], value=n),
    "threshold": lambda x, n: functional.threshold(x, 2, n),
    "where": lambda x, n: torch.where(x > 1, x, n),
    "power": lambda x, n: x**n,
    "remainder": lambda x, n: x % n,
}


@pytest.mark.parametrize("function", SCALARS.values(), ids=SCALARS)
def test_a_scalar_beside_a_narrow_dtype(function):
    x = torch.tensor([0, 3, 100], dtype=torch.uint8)
    like_eager(function, (x, 256), (x, 200), (x, 300))  # The later ones are symbolic.


@pytest.mark.parametrize(
    "divide",
    [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")],
)
def test_integer_division_by_zero(divide):
    a = torch.tensor([5, -7])
    like_eager(divide, (a, torch.tensor([2, -3])), (a, torch.tensor([2, 0])))


@pytest.mark.parametrize(
    ("limits", "dtype"),
    [
        ((0, 1, 0.1), torch.float32),
        ((1, 1.3, 0.1), torch.float64),
        ((5, -2.5, -0.7), torch.float16),
        ((0, 300, 0.9), torch.bfloat16),
        ((0.5, 9.5, 1.5), torch.int32),
        ((0.5, 9.5, 1.5), torch.int64),
        ((-2.5, 3, 1.25), torch.int64),
    ],
)
def test_arange_with_a_fractional_step(limits, dtype):
    like_eager(lambda x: torch.arange(*limits, dtype=dtype) * x, (torch.ones(1, dtype=dtype),))


AMONG_NANS = {
    "argmax": lambda x: (x.argmax(-1), x.argmin(-1), x.argmax()),
    "max": lambda x: (x.max(-1), x.min(-1)),
    "cummax": lambda x: (x.cummax(-1), x.cummin(-1)),
    "sort": lambda x: (x.sort(stable=True), x.sort(descending=True, stable=True)),
    "median": lambda x: x.median(-1),
    "pool": lambda x: functional.max_pool1d(x, 3, 1, return_indices=True),
    "adaptive pool": lambda x: functional.adaptive_max_pool1d(x, 2, return_indices=True),
    "searchsorted": lambda x: (torch.searchsorted(x, x), torch.bucketize(x, x[0], right=True)),
}


@pytest.mark.parametrize("function", AMONG_NANS.values(), ids=AMONG_NANS)
def test_indices_among_nans(function):
    like_eager(function, (torch.tensor([[1, NAN, 3, NAN, 2], [NAN, NAN, 0, 5, 4.0]]),))


@pytest.mark.parametrize("factor", [0.7, 1.1, 2.1])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bicubic"},
        {"mode": "bilinear", "antialias": True},
    ],
    ids=str,
)
def test_interpolation_and_its_gradient(options, factor):
    def resized(x):
        return functional.interpolate(x, scale_factor=factor, **options)

    torch._dynamo.reset()
    x = torch.rand(1, 2, 4, 13, generator=torch.Generator().manual_seed(0), requires_grad=True)
    found, expected = torch.compile(resized, backend="opweave")(x), resized(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, x, expected) for y in (found, expected)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_interpolation_of_bytes(mode):
    image = (torch.arange(3 * 9 * 7) * 37).reshape(1, 3, 9, 7).to(torch.uint8)
    like_eager(lambda x: functional.interpolate(x, size=(5, 12), mode=mode), (image,))
