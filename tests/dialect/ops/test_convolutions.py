"""Convolutions beyond the op table: symbolic and empty sizes, dtypes, layouts and errors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import OpweaveError, ShapeError


def whole(*shape):
    """Small integers, whose products add up exactly in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def reference(x, w, **options):
    y = functional.conv2d(
        torch.tensor(x).movedim(-1, 1), torch.tensor(w).permute(3, 2, 0, 1), **options
    )
    return y.movedim(1, -1).numpy()


def test_one_compile_serves_every_image_size():
    w = whole(3, 2, 2, 6)
    graph = dsl.graph(
        lambda x: ops.conv2d(x, w, (2, 3), (1, 2), (1, 1, 1, 1), 2), inputs=["f32[n, h, w, c]"]
    )
    for shape in [(2, 8, 11, 4), (1, 1, 1, 4), (0, 5, 5, 4)]:
        want = reference(whole(*shape), w, stride=(2, 3), dilation=(1, 2), padding=1, groups=2)
        assert_array_equal(graph(whole(*shape)), want, strict=True)
    with pytest.raises(ShapeError, match="channels"):
        graph(whole(1, 5, 5, 6))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float64", "int8", "int64"])
def test_a_result_is_rounded_or_wrapped_once(name):
    x, w, dtype = whole(1, 5, 6, 40), whole(3, 3, 40, 5), DType[name].to_numpy()
    got = dsl.graph(lambda x, w: ops.conv2d(x, w))(x.astype(dtype), w.astype(dtype))
    assert_array_equal(np.asarray(got), reference(x, w).astype(np.int64).astype(dtype), strict=True)


def test_no_input_channels_leave_the_bias():
    got = dsl.graph(lambda x, w: ops.conv2d(x, w, bias=whole(3)))(
        whole(1, 3, 3, 0), whole(2, 2, 0, 3)
    )
    assert_array_equal(got, np.broadcast_to(whole(3), (1, 2, 2, 3)))


def test_a_volume_with_channels_first():
    x, w = whole(2, 4, 3, 5, 6), whole(6, 2, 2, 3, 1)
    layouts = {"input_layout": dsl.ConvInputLayout.NCHW, "filter_layout": dsl.FilterLayout.FCQRS}
    got = dsl.graph(lambda x: ops.conv3d(x, w, groups=2, **layouts))(x)
    assert_allclose(
        got, functional.conv3d(torch.tensor(x), torch.tensor(w), groups=2).movedim(1, -1)
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_of_any_size(groups):
    w = whole(4, 3, 3, 2)
    layouts = {"input_layout": "NCHW", "filter_layout": "CFRS", "groups": groups}
    graph = dsl.graph(
        lambda x: ops.conv2d_transpose(x, w, (2, 4), (2, 1), (1, 1, 0, 0), (1, 3), **layouts),
        inputs=["f32[n, 4, h, w]"],
    )
    for shape in [(2, 4, 3, 5), (1, 4, 1, 1), (0, 4, 2, 2)]:
        x, filter = torch.tensor(whole(*shape)), torch.tensor(w)
        want = functional.conv_transpose2d(x, filter, None, (2, 4), (1, 0), (1, 3), groups, (2, 1))
        assert_array_equal(graph(whole(*shape)), want.numpy(), strict=True)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (ops.conv2d, {"stride": (0, 1)}, "stride must be at least 1"),
        (ops.conv2d, {"stride": 1.5}, "expected an integer"),
        (ops.conv2d, {"dilation": (9, 1)}, "does not fit"),
        (ops.conv2d, {"padding": (1, 1)}, "needs 4 entries"),
        (ops.conv2d, {"padding": (0, 0, -1, 0)}, "negative"),
        (ops.conv2d, {"groups": 3}, "3 groups do not divide"),
        (ops.conv2d, {"groups": 2}, "filter expects 8"),
        (ops.conv2d, {"bias": whole(3)}, "4 output channels"),
        (ops.conv2d, {"filter_layout": dsl.FilterLayout.QRSCF}, "layout QRSCF"),
        (ops.conv3d, {}, "rank 5"),
        (ops.conv2d_transpose, {"output_paddings": (1, 0)}, "below the stride"),
        (ops.conv2d_transpose, {"padding": (5, 5, 0, 0)}, "crops more"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(op, options, message):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(lambda x: op(x, whole(3, 3, 4, 4), **options)).mlir(
            whole(1, 5, 5, 4), stage="traced"
        )
