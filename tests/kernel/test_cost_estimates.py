"""A kernel's estimate of the bytes that it moves stays small enough to store."""

import numpy as np
from numpy.testing import assert_allclose

from opweave import dsl


def test_many_reads_of_one_symbolic_tensor():
    def smooth(x):
        return sum(x[i : x.shape[0] - 15 + i] for i in range(16))

    x = np.arange(40, dtype=np.float32)
    got = dsl.graph(smooth, inputs=["f32[n]"])(x)
    assert_allclose(np.asarray(got), np.convolve(x, np.ones(16), "valid"))


def test_many_symbolic_tensors():
    names = [f"rows_in_table_number_{i}" for i in range(30)]
    inputs = [f"f32[{name}, width_of_every_table]" for name in names]
    tables = [np.full((2, 3), i, np.float32) for i in range(30)]
    got = dsl.graph(lambda *xs: sum(x[0] for x in xs), inputs=inputs)(*tables)
    assert_allclose(np.asarray(got), [435] * 3)
