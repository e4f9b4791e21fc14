"""What is particular to OpenCL. With OPWEAVE_LONG_TESTS=1, all the GPU tests run on it too."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from programs import PROGRAMS

from opweave import dsl, runtime
from opweave.dsl import ops
from opweave.runtime.gpu.discovery import open_gpu

X = np.arange(14, dtype=np.float32).reshape(7, 2)


@pytest.mark.parametrize("name", ["tail", "softmax", "scatter", "scatter_add_f64", "matmul"])
def test_a_schedule(name, opencl):
    PROGRAMS[name].check(opencl)


def test_a_recording_follows_its_tensors_to_other_buffers(opencl, tmp_path):
    dsl.graph(ops.negate, inputs=["f32[200000]"], device=opencl).compile().save(tmp_path / "saved")
    loaded = runtime.load(tmp_path / "saved")
    arrays = [dsl.Array(np.full(200_000, i, np.float32), opencl) for i in range(3)]
    assert [np.asarray(y)[-1] for y in [*map(loaded, arrays)]] == [0, -1, -2]


def test_a_checked_reduction_is_stored_by_its_one_thread(opencl):
    """PoCL 3.1 drops the store, unless a barrier ends the branch."""
    at = np.array([[6, 1], [2, 0]])
    total = dsl.graph(lambda x, at: ops.sum(ops.gather_nd(x, at), 0), device=opencl)
    assert_array_equal(total(X, at), [17])
    with pytest.raises(IndexError, match="out of range"):
        total(X, at + 1)


def test_a_kernel_has_no_more_arguments_than_a_device_takes(opencl):
    def powers(x):
        return [*itertools.accumulate(range(130), lambda y, _: y * x, initial=x)]

    assert_allclose(dsl.graph(powers, device=opencl)(np.array(1.5))[-1], 1.5**131)


def test_too_much_memory_is_refused(opencl):
    with (gpu := open_gpu(opencl)), pytest.raises(MemoryError, match="cannot allocate"):
        gpu.allocate(2**45)
