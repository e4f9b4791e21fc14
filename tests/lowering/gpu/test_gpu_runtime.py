"""What stays on a GPU, what comes back, and how it fails."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dialect.ops import recurrence
from opweave.dsl import DeviceRef, ops
from opweave.errors import DeviceError
from opweave.runtime.gpu.discovery import open_gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def traffic(device, monkeypatch):
    """The size of each transfer to and from the device."""
    gpu, sizes = open_gpu(device), {"upload": [], "download": []}
    for name, log in sizes.items():

        def logged(address, data, log=log, move=getattr(gpu, name)):  # noqa: B008
            log.append(data.nbytes)
            move(address, data)

        monkeypatch.setattr(gpu, name, logged)
    return sizes


def test_weights_go_up_once_and_results_stay(device, traffic):
    weight = np.eye(64, dtype=np.float32) * 2
    graph, x = dsl.graph(lambda x: x @ weight, device=device), np.ones((1, 64), np.float32)
    y = graph(graph(graph(x)))
    other = dsl.graph(lambda x: x @ weight + 1, device=device)(y)
    assert y.device == DeviceRef.GPU() and traffic["upload"].count(weight.nbytes) == 1
    assert max(traffic["download"], default=0) <= 24
    assert_array_equal(other, x * 17)


def test_a_loop_reads_back_only_words(device, traffic):
    def halve(x):
        return ops.while_loop([x], lambda y: ops.max(y).reshape([]) > 1, lambda y: y / 2)[0]

    y = dsl.graph(halve, device=device)(np.arange(100, dtype=np.float32))
    assert max(traffic["download"]) <= 24
    assert_array_equal(y, np.arange(100) / 128)


def test_after_an_index_error_buffers_hold_the_earlier_stores_alone(device):
    def step(before, after, i):
        before[0] = before[0] + 1
        after[0] = ops.gather(ops.buffer_load(before), i, 0)[0]

    graph, (before, after) = dsl.graph(step, device=device), (dsl.Buffer(X, device) for _ in "ab")
    with pytest.raises(IndexError, match="test_gpu_runtime"):
        graph(before, after, np.array([3]))
    assert_array_equal(np.asarray(before)[0], X[0] + 1)
    assert_array_equal(after, X)
    graph(before, after, np.array([2]))
    assert_array_equal(np.asarray(after)[0], X[2])


def test_a_tensor_may_be_larger_than_a_binding(device):
    table = np.zeros((2**15 + 2**12, 1024), np.float32)  # Mesa's driver binds 2 ** 27 bytes.
    table[-1] = np.arange(1024)
    row = dsl.graph(lambda t, i: ops.gather(t, i, 0), device=device)(table, np.array([-1]))
    assert_array_equal(row, table[-1:])


def test_exhausted_memory_is_an_error_that_the_graph_survives(device):
    def outer(x):
        return x[:, None, None] * x[:, None] + x

    graph = dsl.graph(outer, inputs=["f32[n]"], device=device)
    with pytest.raises(MemoryError, match=device):
        graph(np.ones(2**14, np.float32))
    assert_array_equal(graph(np.ones(2, np.float32)), np.full((2, 2, 2), 2))


def test_a_buffer_on_the_wrong_device_is_refused(device):
    with pytest.raises(DeviceError):
        dsl.graph(ops.buffer_load, device=device)(dsl.Buffer(X))


def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(DeviceError, match=f"cannot run on {device}:99"):
        dsl.graph(ops.exp, device=f"{device}:99")(X)


def test_types_without_a_device_take_the_graphs(device):
    kind = dsl.TensorType(dsl.DType.float32, [3, 4])

    def add(x):
        total = ops.buffer_create(dsl.BufferType(dsl.DType.float32, [3, 4]))
        ops.buffer_store(total, x + ops.constant_external("w", kind))
        return ops.cond(x[0, 0] < 1, [kind], lambda: ops.buffer_load(total), lambda: x)[0]

    assert_array_equal(dsl.graph(add, inputs=[kind], weights={"w": X}, device=device)(X), 2 * X)


def test_threads_share_a_device(device):
    graph = dsl.graph(lambda x: ops.sum(x * 2), inputs=["f32[n]"], device=device)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: graph(np.ones(n, np.float32)).item(), range(40))
    assert list(sums) == [2 * n for n in range(40)]


def test_a_profile_times_each_kernel(device):
    assert "tanh_0" in str(dsl.graph(ops.tanh, device=device).profile(X))


def test_a_loop_that_a_software_driver_cuts_short_is_an_error(vulkan):
    if not open_gpu(vulkan).target.cuts_loops:
        pytest.skip("this driver runs loops to their end")
    graph = dsl.graph(lambda x: recurrence(x, x), device=vulkan)
    with pytest.raises(DeviceError, match="ended a kernel's loop early"):
        graph(np.zeros(2**18, np.float32))


def test_without_a_driver_nothing_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "absent.json")
    monkeypatch.setenv("VK_ICD_FILENAMES", "absent.json")
    program = "from opweave import dsl; dsl.graph(dsl.ops.exp, device='vulkan')(1.0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DeviceError: cannot run on vulkan" in done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorch_shares_memory_on_a_stream_of_its_own(cuda, dtype):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    graph = dsl.graph(lambda x: x + 1, device=cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        for turn in range(3):
            result = graph(torch.ones(2**26, dtype=dtype, device="cuda") * turn)
            shared = torch.from_dlpack(result)
            assert shared.data_ptr() == result._data.address
            assert_allclose([shared.min().item(), shared.max().item()], turn + 1)


def test_complex_tensors_are_copied_and_stored(device):
    def f(state, z):
        before = ops.buffer_load(state)
        ops.buffer_store(state, before * z)
        return before, z

    z = X + X[::-1] * 1j
    before, same = dsl.graph(f, device=device)(state := dsl.Buffer(z, device), z)
    assert_array_equal([*map(np.asarray, (before, same, state))], [z, z, z * z])
