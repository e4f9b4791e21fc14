"""Captured and named weights, and the store that holds each of them once."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.runtime.memory import weights
from opweave.runtime.memory.huge_pages import Slabs


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that products are exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def stored_bytes():
    """A function that tells how much the weight store has grown during the test."""
    gc.collect()
    before = dict(weights._forms)
    return lambda: sum(form.nbytes for key, form in weights._forms.items() if key not in before)


USES = {"added": lambda x, w: x[:, None] + w, "multiplied": lambda x, w: x @ w}


@pytest.mark.parametrize("size", [2, 100])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_editing_a_captured_array_changes_no_signature_of_its_graph(use, size):
    w, x = whole(size, size), whole(9, size, seed=1)
    f, expected = dsl.graph(lambda x: use(x, w)), use(x, w)
    f(x)
    w += 1
    assert_array_equal(f(x), expected)
    assert_array_equal(f(x[:1]), expected[:1])
    assert_array_equal(dsl.graph(lambda x: use(x, w))(x), use(x, w))


def test_graphs_and_signatures_share_one_copy_and_free_it(stored_bytes):
    w = whole(256, 256, seed=2)
    graphs = [dsl.graph(lambda x: x @ w), dsl.graph(lambda x: ops.relu(x @ w))]
    for rows in (1, 30):
        for graph in graphs:
            graph(whole(rows, 256))
    assert stored_bytes() == w.nbytes
    del graph, graphs
    gc.collect()
    assert stored_bytes() == 0


def test_a_tied_embedding_is_held_once(stored_bytes):
    table, ids = whole(640, 64, seed=3), np.array([5, 639, -1, 64])
    f = dsl.graph(lambda ids: ops.gather(table, ids, 0) @ ops.constant(table).T)
    assert_array_equal(f(ids), table[ids] @ table.T)
    assert stored_bytes() == table.nbytes


def test_the_padding_of_a_packed_weight_is_out_of_range():
    table = whole(70, 64)
    f = dsl.graph(lambda ids: ops.gather(table, ids, 0) @ ops.constant(table).T)
    assert_array_equal(f(np.array([-1])), table[-1:] @ table.T)
    with pytest.raises(IndexError):
        f(np.array([70]))


def test_a_mapped_array_is_a_snapshot(tmp_path):
    np.save(tmp_path / "w.npy", before := whole(500, 500, seed=4))
    w = np.load(tmp_path / "w.npy", mmap_mode="r")
    f = dsl.graph(lambda x: x + w)
    f(whole(500))
    np.save(tmp_path / "w.npy", before + 1)
    assert_array_equal(f(whole(500)), whole(500) + before)
    assert_array_equal(f(whole(1, 500)), whole(1, 500) + before)


def test_views_of_one_array_are_told_apart():
    w, x = whole(80, 80), whole(7, 80, seed=1)
    views = [w, w.T, w[::-1], w[:, ::2], w[:, 1::2], np.asfortranarray(w), w[:, :1].repeat(80, 1)]
    for got, view in zip(dsl.graph(lambda x: [x @ v for v in views])(x), views, strict=True):
        assert_array_equal(got, x @ view)


def test_an_array_that_is_refilled_while_tracing_counts_as_it_was_at_each_use():
    def f(x):
        scratch = np.empty((40, 40), np.float32)
        for seed in range(3):
            scratch[:] = whole(40, 40, seed=seed)
            x = x + scratch
        return x

    assert_array_equal(dsl.graph(f)(whole(40, 40)), f(whole(40, 40)))


@pytest.mark.parametrize("spot", [None, (0, 0), (17, 90), (98, 99), (99, 98)])
def test_an_array_that_nearly_has_a_structure_keeps_its_values(spot):
    ones, ramp = np.ones((100, 100), np.float32), np.arange(10**4, dtype="f4").reshape(100, 100)
    arrays = [ones, ramp, np.tril(ones), np.triu(ones * -np.inf, 1), np.eye(100), ones * -0.0]
    for array in arrays if spot else ():
        array[spot] = 0
    found = dsl.graph(lambda: [ops.constant(array) for array in arrays])()
    assert [np.asarray(y).tobytes() for y in found] == [array.tobytes() for array in arrays]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_weights_stay_half(dtype, stored_bytes):
    w, x = whole(128, 192, dtype=dtype), whole(5, 128)
    f = dsl.graph(lambda x: x @ w)
    assert_array_equal(f(x), x @ w.astype(np.float32))
    assert stored_bytes() == w.nbytes


def test_work_on_weights_alone_is_not_done_in_each_call():
    w, x = whole(64, 64), whole(9, 64, seed=1)
    f = dsl.graph(lambda x: x @ ops.tanh(ops.constant(w) @ w).T)
    assert_allclose(f(x), x @ np.tanh(w @ w).T, atol=1e-4)
    assert len(f.compile(x).kernels) == 1


def test_named_weights_are_supplied_and_checked():
    def f(x):
        return x @ ops.constant_external("w", dsl.TensorType(DType.float32, [4, 20]))

    w, x = whole(4, 20), whole(3, 4)
    assert_array_equal(dsl.graph(f, weights={"w": w})(x), x @ w)
    with pytest.raises(ValueError, match="'w' was not supplied"):
        dsl.graph(f)(x)
    with pytest.raises(ValueError, match=r"'w' is f32\[20, 4\]"):
        dsl.graph(f, weights={"w": w.T})(x)


def test_the_ir_does_not_depend_on_the_values_of_weights():
    def text(w):
        return dsl.graph(lambda x: x @ w).mlir(whole(64))

    assert text(whole(64, 64)) == text(whole(64, 64, seed=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pytorch_parameter_may_be_captured(dtype):
    x, weight = whole(2, 5), whole(7, 5, seed=1)
    parameter = torch.nn.Parameter(torch.tensor(weight, dtype=dtype))
    assert_array_equal(dsl.graph(lambda x: x @ parameter.T)(x), x @ weight.T)


def test_a_view_of_a_weight_in_a_slab_outlives_it_and_its_neighbours():
    slabs, arrays = Slabs(), [whole(101, 103, seed=seed) for seed in range(3)]
    copies = [slabs.holding(array) for array in arrays]
    assert copies[1].ctypes.data - copies[0].ctypes.data == -(-arrays[0].nbytes // 64) * 64
    view = copies[1].T
    del copies
    gc.collect()
    assert_array_equal(view, arrays[1].T)
