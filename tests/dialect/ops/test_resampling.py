"""resize beyond the op table: symbolic and empty sizes, dtypes and errors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import OpweaveError


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_one_compile_serves_every_pair_of_sizes(mode):
    graph = dsl.graph(
        lambda x, like: ops.resize(x, [*x.shape[:2], *like.shape], mode),
        inputs=["f64[n, 2, h, w]", "f64[rows, columns]"],
    )
    twin = mode.replace("nearest", "nearest-exact")
    for shape, size in [((2, 2, 5, 19), (12, 7)), ((1, 2, 1, 1), (3, 4)), ((0, 2, 3, 3), (1, 1))]:
        x = np.random.default_rng(0).standard_normal(shape)
        want = functional.interpolate(torch.tensor(x), size, mode=twin).numpy()
        assert_allclose(np.asarray(graph(x, np.zeros(size))), want, atol=1e-12, strict=True)
    assert graph(np.ones((1, 2, 3, 3)), np.zeros((0, 4))).shape == (1, 2, 0, 4)


def test_integers_round_and_saturate():
    x = np.array([0, 0, 255, 255], np.uint8).reshape(1, 1, 1, 4)
    got = dsl.graph(lambda x: ops.resize(x, [1, 1, 1, 9], dsl.InterpolationMode.BICUBIC))(x)
    want = functional.interpolate(torch.tensor(x).float(), (1, 9), mode="bicubic").clamp(0, 255)
    assert np.asarray(got).dtype == np.uint8
    assert_allclose(got, want, atol=0.501)


def test_the_same_size_keeps_special_values():
    x = np.array([1, np.inf, np.nan, 2], np.float16).reshape(1, 1, 2, 2)
    assert_array_equal(np.asarray(dsl.graph(lambda x: ops.resize(x, x.shape))(x)), x, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(4, 4)], "batch, channels, height, width"),
        ([(1, 3, 4, 4)], "keep the batch and channels"),
        ([(1, 2, 4, -1)], "negative"),
        ([(1, 2, 4, 4)], "nothing to interpolate"),
        ([(1, 2, 4, 4), "area"], "interpolation must be one of"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(arguments, message):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(lambda x: ops.resize(x, *arguments)).mlir(np.ones((1, 2, 0, 3)), stage="traced")
