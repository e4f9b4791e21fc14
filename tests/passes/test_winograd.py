"""Convolutions that run as Winograd's F(2x2, 3x3), against PyTorch's in f64."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ConvInputLayout, FilterLayout, ops


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def whole(*shape):
    """Small integers. The transforms only add and halve, so every result is exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def reference(x, w, padding=(0, 0, 0, 0)):
    image = functional.pad(torch.tensor(x).double().movedim(-1, 1), (*padding[2:], *padding[:2]))
    y = functional.conv2d(image, torch.tensor(w).double().permute(3, 2, 0, 1))
    return y.movedim(1, -1).numpy()


def by_winograd(function, *args, **options):
    graph = dsl.graph(function, **options)
    assert "nhwzc,z" in graph.mlir(*args, stage="fused")
    return graph


@pytest.mark.parametrize(
    ("image", "features", "padding"),
    [
        ((1, 8, 10, 32), 32, (1, 1, 1, 1)),
        ((2, 9, 11, 33), 70, (0, 0, 0, 0)),
        ((3, 1, 9, 37), 35, (2, 0, 0, 1)),
    ],
)
def test_even_and_odd_sizes_are_exact_on_integers(image, features, padding):
    x, w, bias = whole(*image), whole(3, 3, image[-1], features), whole(features)
    graph = by_winograd(lambda x: ops.relu(ops.conv2d(x, w, padding=padding, bias=bias)), x)
    assert_array_equal(graph(x), np.maximum(reference(x, w, padding) + bias, 0))


def test_a_scaled_filter_in_pytorchs_layout_stays_accurate_for_any_batch():
    w, scale = normal(40, 64, 3, 3), normal(40, 1, 1, 1)
    layouts = {"input_layout": ConvInputLayout.NCHW, "filter_layout": FilterLayout.FCRS}
    graph = by_winograd(
        lambda x: ops.conv2d(x, ops.mul(w, scale), **layouts), inputs=["f32[n, 64, 7, 6]"]
    )
    for batch in (3, 1, 0):
        x = normal(batch, 64, 7, 6)
        want = reference(x.transpose(0, 2, 3, 1), (w * scale).transpose(2, 3, 1, 0))
        assert_allclose(graph(x), want, rtol=0, atol=2e-6 * np.abs(want).max(initial=0))


def test_a_filter_that_is_an_argument_and_both_gradients():
    x, w, seed = whole(2, 20, 19, 32), whole(3, 3, 32, 33), whole(2, 20, 19, 33)
    both = dsl.grad(
        lambda x, w: (ops.conv2d(x, w, padding=(1,) * 4) * seed).sum(None).reshape([]), (0, 1)
    )
    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, w)]
    y = functional.conv2d(leaves[0].movedim(-1, 1), leaves[1].permute(3, 2, 0, 1), padding=1)
    expected = torch.autograd.grad(y.movedim(1, -1), leaves, torch.tensor(seed).double())
    for found, wanted in zip(by_winograd(both, x, w)(x, w), expected, strict=True):
        assert_array_equal(found, wanted)


def test_nan_and_infinity_reach_only_their_own_windows():
    x, w = whole(1, 12, 13, 32), np.abs(whole(3, 3, 32, 32)) + 1
    x[0, 2, 3, 5], x[0, 7, 8, 1], x[0, 11, 0, 0] = np.nan, np.inf, -np.inf
    got, want = np.asarray(by_winograd(lambda x: ops.conv2d(x, w), x)(x)), reference(x, w)
    assert_array_equal(np.isfinite(got), np.isfinite(want))
    assert np.isnan(got[np.isnan(want)]).all()
    assert_array_equal(got[~np.isnan(got)], want[~np.isnan(got)])
