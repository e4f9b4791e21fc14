"""The CUDA runtime's host logic, against a stand-in driver that checks every launch."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from opweave import dsl
from opweave.dsl import ops

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def two_kernels(x):
    return ops.sum(ops.softmax(x) @ np.ones((4, 4), np.float32), 0)


def test_a_record_holds_the_tensors_and_then_the_dims(driver):
    seen, given = [], dsl.Array(X, "cuda")
    driver.on_launch = lambda launch: seen.extend(itertools.islice(launch.words, 2, 5))
    result = dsl.graph(ops.exp, inputs=["f32[n, 4]"], device="cuda")(given)
    assert seen == [given._data.address, result._data.address, 3]


def test_later_calls_replay_one_graph(driver):
    graph, given = dsl.graph(two_kernels, device="cuda"), dsl.Array(X, "cuda")
    graph(given)
    first = [launch.name for launch in driver.launches]
    graph(given)
    driver.calls.clear(), driver.launches.clear()
    graph(given)
    assert [launch.name for launch in driver.launches] == first and len(first) > 1
    # The one small copy is the table of addresses.
    assert [x for x in driver.calls if "Ctx" not in x and "Async" not in x] == ["cuGraphLaunch"]


def test_a_sort_has_a_round_for_each_doubling(driver):
    graph = dsl.graph(ops.argsort, inputs=["f32[n]"], device="cuda")
    graph(np.zeros(128 * 5, np.float32))
    assert [x.turn for x in driver.launches if x.name.endswith("_1")] == [0, 1, 2]


def test_nothing_is_launched_for_an_empty_tensor(driver):
    assert dsl.graph(ops.exp, inputs=["f32[n, 4]"], device="cuda")(X[:0]).shape == (0, 4)
    assert not driver.launches


def test_a_status_word_becomes_the_users_error_and_is_cleared(driver):
    def fail(launch):
        ctypes.c_int64.from_address(launch.status).value = next(launch.words)

    graph = dsl.graph(lambda x, i: ops.gather(x, i, 0), device="cuda")
    driver.on_launch = fail
    with pytest.raises(IndexError, match="out of range"):
        graph(X, np.array([1]))
    driver.on_launch = lambda launch: None
    assert graph(X, np.array([1])).shape == (1, 4)


def test_unused_memory_is_given_back_before_an_allocation_fails(driver):
    for megabytes in (100, 120, 140):
        dsl.Buffer(np.zeros(megabytes << 20, np.uint8), "cuda")
    assert "cuMemFree" in driver.calls
    with pytest.raises(MemoryError, match=r"cuda:0 \(Stand-in\) cannot allocate"):
        dsl.Buffer(np.zeros(300 << 20, np.uint8), "cuda")


def test_dlpack_shares_memory_and_orders_the_consumers_stream(driver):
    given = dsl.Array(X, "cuda")

    class Foreign:
        __dlpack_device__ = given.__dlpack_device__

        def __dlpack__(self, stream):
            return given.__dlpack__(stream=77)

    seen = []
    driver.on_launch = lambda launch: seen.extend(itertools.islice(launch.words, 2, 3))
    dsl.graph(ops.exp, device="cuda")(Foreign())
    assert given.__dlpack_device__() == (2, 0) and seen == [given._data.address]
    assert "cuStreamWaitEvent" in driver.calls


def test_a_tensor_that_needs_a_gradient_is_detached_and_made_contiguous(driver):
    given, seen = dsl.Array(X, "cuda"), []

    class Tracked:
        __dlpack_device__ = given.__dlpack_device__

        def __dlpack__(self, stream):
            raise BufferError("it needs a gradient")

        def detach(self):
            return SimpleNamespace(contiguous=lambda: given)

    driver.on_launch = lambda launch: seen.extend(itertools.islice(launch.words, 2, 3))
    dsl.graph(ops.exp, device="cuda")(Tracked())
    assert seen == [given._data.address]
