"""The plain-loop meaning of a kernel, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from internals import launches
from numpy.testing import assert_allclose, assert_array_equal
from sample_kernels import KERNELS, arguments
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import BoundsError
from opweave.kernel.reference import run_kernel

X = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)


def reference(name):
    args = arguments(KERNELS[name])
    return args, run_kernel(KERNELS[name], args, {})[0].reshape(args[0].shape)


def test_a_sequence_reads_what_it_has_stored():
    (x,), factors = reference("elimination")
    assert_allclose((np.tril(factors, -1) + np.eye(4)) @ np.triu(factors), x, 1e-5)


def test_scans_combine():
    (x,), found = reference("scan.mul")
    assert_array_equal(found, np.cumprod(x, 0, np.int32))
    assert_array_equal(reference("scan.max")[1][:, 1:], np.maximum.accumulate(x, 1)[:, :-1])
    assert_array_equal(reference("scan.xor")[1][:, ::-1], np.bitwise_xor.accumulate(x[:, ::-1], 1))


def test_a_scatter_combines():
    (x, updates), found = reference("scatter.min")
    np.minimum.at(x, np.arange(8) % 3, updates)
    assert_array_equal(found, x)


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (ops.softmax, lambda x: x.softmax(-1)),
        (lambda x: ops.relu(x @ x.T), lambda x: (x @ x.T).relu()),
        (
            lambda x: ops.pad(ops.gelu(x), [1, 0, 0, 2]),
            lambda x: functional.pad(functional.gelu(x), [0, 2, 1, 0]),
        ),
        (lambda x: ops.argsort(x[1]), lambda x: x[1].argsort()),
    ],
)
def test_a_kernel_of_a_graph_means_what_its_ops_do(build, wanted):
    (kernel,) = launches(dsl.graph(build, inputs=["f32[n, 5]"])).kernels.values()
    (found,) = run_kernel(kernel, [X] * len(kernel.inputs), {"n": 3})
    assert_allclose(found, wanted(torch.tensor(X)).ravel(), 1e-5)


def test_a_check_that_fails_raises():
    graph = dsl.graph(lambda x, at: ops.gather(x, at, 0), inputs=["i64[2]", "i64[2]"])
    (kernel,) = launches(graph).kernels.values()
    with pytest.raises(BoundsError):
        run_kernel(kernel, [np.array([0, 2])] * 2, {})
