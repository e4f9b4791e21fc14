"""Recurrences, routed products and patches beyond the op table: sizes, dtypes and errors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from table import cases_sequence as reference

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import OpweaveError

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def test_a_sequence_can_be_fed_in_pieces_of_any_length():
    def mix(x, state):
        return ops.gated_linear_attention(x, x, x[..., :3], ops.sigmoid(x), state)

    graph = dsl.graph(mix, inputs=["f32[n, 2, 5]", "f32[2, 5, 3]"])
    x, state, pieces = normal(300, 2, 5), np.zeros((2, 5, 3), np.float32), []
    for piece in np.split(x, [0, 1, 40]):
        y, state = graph(piece, state)
        pieces.append(np.asarray(y))
    x = torch.tensor(x)
    want, last = reference.gated_linear_attention(x, x, x[..., :3], x.sigmoid())
    assert_allclose(np.concatenate(pieces), want, rtol=1e-4, atol=1e-4)
    assert_allclose(np.asarray(state), last, rtol=1e-4, atol=1e-4)
    assert graph.cache_info().misses == 1


def test_the_number_of_kernels_does_not_grow_with_the_length():
    graph = dsl.graph(lambda x: ops.rwkv7(x, x, x, x, x, x))
    short, long = (graph.compile(normal(length, 2, 4)).kernels for length in (3, 3000))
    assert len(short) == len(long)


def test_a_narrow_state_is_kept_in_f32():
    """In bf16, a sum of ones would stop at 256."""
    ones = np.ones((1000, 1, 1), DType.bfloat16.to_numpy())
    y, state = dsl.graph(lambda x: ops.rwkv6(x, x, x, x, x[0]))(ones)
    assert np.asarray(y).dtype == np.asarray(state).dtype == ones.dtype
    assert np.asarray(y)[-1].item() == np.asarray(state).item() == 1000


def test_a_causal_convolution_with_symbolic_taps():
    graph = dsl.graph(ops.causal_conv1d, inputs=["f32[n, 3]", "f32[3, taps]"])
    for length, taps in [(5, 1), (4, 11)]:
        x, weight = normal(length, 3), normal(3, taps)
        wanted = reference.causal_conv1d(torch.tensor(x), torch.tensor(weight))
        for got, want in zip(graph(x, weight), wanted, strict=True):
            assert_allclose(np.asarray(got), want.numpy(), atol=1e-5, strict=True)
    assert [np.shape(y) for y in graph(normal(0, 3), normal(3, 4))] == [(0, 3), (3, 3)]


@pytest.fixture(scope="module")
def routed():
    return dsl.graph(ops.routed_matmul, inputs=["f32[n, 5]", "f16[e, 5, 3]", "i64[n]"])


@pytest.mark.parametrize(
    "ids", [[], [2], [-1, 0, -4], [1] * 300, [0] * 97 + [3] * 2, rng.integers(0, 4, 500)]
)
def test_any_routing(routed, ids):
    ids, experts = np.array(ids, np.int64), normal(4, 5, 3).astype(np.float16)
    x = normal(len(ids), 5)
    want = np.einsum("nk,nkm->nm", x, experts[ids])
    assert_allclose(np.asarray(routed(x, experts, ids)), want, atol=1e-5, strict=True)


@pytest.mark.parametrize(("count", "id"), [(4, 4), (4, -5), (0, 0)])
def test_an_unknown_expert_is_an_index_error(routed, count, id):
    with pytest.raises(IndexError):
        routed(normal(2, 5), np.ones((count, 5, 3), np.float16), np.array([0, id]))


def test_nan_stays_with_its_row_and_expert():
    x, experts, ids = normal(8, 2), normal(3, 2, 2), np.array([0, 1, 1, 1, 1, 1, 0, 1])
    x[1] = experts[2] = np.nan
    slopes = dsl.grad(lambda x, w: ops.sum(ops.routed_matmul(x, w, ids), None)[0, 0], (0, 1))
    dx, dw = map(np.asarray, slopes(x, experts))
    assert_allclose(dx, experts[ids].sum(-1), atol=1e-6)
    assert_allclose(dw[0], np.outer(x[ids == 0].sum(0), [1, 1]), atol=1e-6)
    assert_array_equal(dw[2], 0)


def test_lanes_can_share_their_experts():
    x, experts, ids = normal(3, 1, 4), normal(5, 4, 2), rng.integers(0, 5, (3, 1))
    got = dsl.vmap(ops.routed_matmul, (0, None, 0))(x, experts, ids)
    assert_allclose(np.asarray(got), np.einsum("lnk,lnkm->lnm", x, experts[ids]), atol=1e-5)


def test_windows_of_any_image_go_back_together():
    def both(x):
        windows = ops.window_partition(x, (2, 3))
        return windows, ops.window_unpartition(windows, *x.shape[1:3])

    graph = dsl.graph(both, inputs=["f32[n, h, w, 2]"])
    for shape, count in [((2, 5, 7), 18), ((3, 4, 3), 6), ((1, 1, 1), 1), ((0, 4, 4), 0)]:
        windows, image = graph(x := normal(*shape, 2))
        assert np.shape(windows) == (count, 2, 3, 2)
        assert_array_equal(np.asarray(image), x, strict=True)


def test_relative_positions_of_any_length():
    graph = dsl.graph(
        lambda table, x: ops.relative_positions(table, x.shape[0], x.shape[0]),
        inputs=["f32[m]", "f32[n]"],
    )
    for length in (0, 1, 4):
        table, at = normal(max(2 * length - 1, 0)), np.arange(length)
        want = table[at[:, None] - at + length - 1]
        assert_array_equal(np.asarray(graph(table, normal(length))), want, strict=True)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        (r"gate is f32\[4, 6, 2\]", lambda x: ops.gated_linear_attention(x, x, x, x[..., :2])),
        (r"state .* must be \[6, 3, 3\]", lambda x: ops.rwkv6(x, x, x, x, x[0], x)),
        (r"k is f32\[6, 3\], but must be \[\.\.\., length", lambda x: ops.rwkv7(*[x[0]] * 6)),
        ("4 groups do not", lambda x: ops.selective_scan(x, x[..., 0], x[0], *[x[:, :4]] * 2)),
        (r"weight is f32\[6, 3\]", lambda x: ops.causal_conv1d(x, x[0])),
        ("by the experts", lambda x: ops.routed_matmul(x, x, 0)),
        ("must hold integers", lambda x: ops.routed_matmul(x, x.T, 0.5)),
        ("does not fit", lambda x: ops.im2col(x, (2, 2))),
        ("no whole number of images", lambda x: ops.window_unpartition(x[..., None], 7, 7)),
        ("each of 5 distances", lambda x: ops.relative_positions(x, 3, 3)),
        ("do not fit the scores", lambda x: ops.add_relative_positions(x, x, x)),
        ("max_period must be positive", lambda x: ops.timestep_embedding(x, 4, 0)),
        ("heads must be", lambda x: ops.alibi_slopes(0)),
        ("softcap must be positive", lambda x: ops.attention(x, x, x, softcap=0)),
    ],
)
def test_errors(message, function):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(function)(normal(4, 6, 3))
