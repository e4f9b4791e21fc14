"""Pools and fold beyond the op table: symbolic and empty sizes, dtypes and errors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import OpweaveError


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_one_compile_serves_every_image_size():
    def pools(x):
        return (
            ops.max_pool2d(x, (3, 3), 2, padding=1, ceil_mode=True),
            ops.avg_pool2d(x, (3, 3), 2, padding=1, count_boundary=False),
            ops.avg_pool2d(x, x.shape[1:3]),
        )

    graph = dsl.graph(pools, inputs=["f32[n, h, w, 3]"])
    for shape in [(2, 8, 11, 3), (1, 1, 1, 3), (0, 4, 4, 3)]:
        x = torch.tensor(normal(*shape)).movedim(-1, 1)
        wanted = [
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            x.mean((2, 3), keepdim=True),
        ]
        for got, want in zip(graph(normal(*shape)), wanted, strict=True):
            assert_allclose(np.asarray(got), want.movedim(1, -1).numpy(), atol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "bfloat16", "float64"])
def test_the_padding_never_wins(name):
    x = np.array([-3, 0]).astype(DType[name].to_numpy()).reshape(1, 1, 1, 2)
    assert_array_equal(np.asarray(dsl.graph(lambda x: ops.max_pool2d(x, (3, 3), padding=1))(x)), x)


def test_nan_wins():
    x = np.array([1, np.nan, 2, np.inf], np.float32).reshape(1, 1, 4, 1)
    got = dsl.graph(lambda x: ops.max_pool2d(x, (1, 2)))(x)
    assert_array_equal(np.ravel(got), [np.nan, np.nan, np.inf])


@pytest.mark.parametrize(
    ("dtype", "pair", "mean"), [(np.int8, [-128, -127], -127), (np.float16, [6e4, 6e4], 6e4)]
)
def test_a_mean_does_not_overflow(dtype, pair, mean):
    got = dsl.graph(lambda x: ops.avg_pool2d(x, (1, 2)))(np.array(pair, dtype).reshape(1, 1, 2, 1))
    assert_array_equal(np.ravel(got), np.array([mean], dtype), strict=True)


def test_fold_to_a_symbolic_size():
    graph = dsl.graph(
        lambda x, like: ops.fold(x, like.shape, (2, 3), (3, 2), padding=1),
        inputs=["f32[n, 12, blocks]", "f32[h, w]"],
    )
    for size, blocks in [((5, 8), 8), ((1, 1), 1)]:
        x = normal(2, 12, blocks)
        want = functional.fold(torch.tensor(x), size, (2, 3), 1, 1, (3, 2))
        assert_allclose(graph(x, normal(*size)), want, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.max_pool2d(x[0], (2, 2)), "rank 4"),
        (lambda x: ops.max_pool2d(x, (2, 2, 2)), "height, width"),
        (lambda x: ops.max_pool2d(x, (0, 2)), "kernel_size must be at least 1"),
        (lambda x: ops.avg_pool2d(x, (2, 2), padding=-1), "padding must be at least 0"),
        (lambda x: ops.avg_pool2d(x > 0, (2, 2)), "must hold numbers"),
        (lambda x: ops.fold(x[0], (3, 3), (3, 1)), "no multiple"),
        (lambda x: ops.fold(x[0], (4, 4), (2, 2)), "3 x 3 blocks"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, message):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(build).mlir(normal(1, 4, 4, 3), stage="traced")
