"""Products on the matrix unit. A CPU without one runs the same schedule on its vector unit."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.schedules.matrix_tiles import MatrixTiles
from opweave.lowering.schedules import forcing
from opweave.runtime.cpu.machine import Machine

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    if not Machine.host().is_x86:
        pytest.skip("only x86 has these instructions")
    if not Machine.host().has_matrix_unit:
        monkeypatch.setattr(Code, "request_matrix_unit", lambda code: code.word(0, "i1"))
        monkeypatch.setattr(Machine, "has_matrix_unit", property(lambda _: True))
    chosen = []

    def choose(kernel, found):
        if not any(isinstance(x, MatrixTiles) for x in found):
            return found[0]
        chosen.append(kernel)
        return MatrixTiles(rows=64, panels=2, depth=128)

    with forcing(choose):
        yield
    assert chosen


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_any_sizes_are_exact_on_whole_numbers():
    graph = dsl.graph(lambda a, b: ops.relu(a @ b) + 1, inputs=["f32[n, k]", "f32[k, m]"])
    for n, k, m in [(0, 3, 3), (3, 0, 3), (1, 1, 1), (33, 31, 65), (131, 277, 200), (64, 256, 128)]:
        a, b = (RNG.integers(-300, 300, shape).astype("f4") for shape in ((n, k), (k, m)))
        assert_array_equal(graph(a, b), np.maximum(a.astype("f8") @ b, 0) + 1)


def test_no_bit_of_an_f32_is_lost():
    x, identity = (
        normal(70, 70) * 10.0 ** RNG.integers(-8, 8, 70).astype("f4"),
        np.eye(70, dtype="f4"),
    )
    graph = dsl.graph(lambda a, b: a @ b)
    assert_array_equal(graph(x, identity), x)
    assert_array_equal(graph(identity, x), x)


@pytest.mark.parametrize("odd", [np.inf, np.nan, 3.4e38, 1e-36, 1e-42])
def test_numbers_that_cannot_be_split_keep_their_meaning(odd):
    a, b = normal(70, 150), RNG.random((150, 70), np.float32)
    a[40], a[40, 140] = 0, odd
    graph = dsl.graph(lambda a, b: (a @ b, b.T @ a.T))
    found, turned = map(np.asarray, graph(a, b))
    assert_array_equal([found[40], turned[:, 40]], [np.float32(odd) * b[140]] * 2)
    assert_allclose([found[:40], turned.T[:40]], [a[:40].astype("f8") @ b] * 2, 0, 2e-5)


def test_products_that_are_subnormal_are_kept():
    a = np.full((70, 70), 2.0**-70, np.float32)
    assert_array_equal(dsl.graph(lambda a: a @ a)(a), np.full((70, 70), 70 * 2.0**-140))


@pytest.mark.parametrize("dtypes", ["i1 i1", "u1 i1", "i1 u1", "u1 u1"])
def test_bytes_of_either_sign(dtypes):
    a, b = (RNG.integers(0, 256, (75, 300)).astype(dtype) for dtype in dtypes.split())
    found = dsl.graph(lambda a, b: a.cast(DType.int32) @ b.cast(DType.int32).T)(a, b)
    assert_array_equal(found, a.astype("i4") @ b.astype("i4").T)


@pytest.mark.parametrize("left", ["f4", "f2", ml_dtypes.bfloat16])
@pytest.mark.parametrize("right", ["f2", "i1", ml_dtypes.bfloat16])
def test_narrow_numbers_need_fewer_pieces(left, right):
    a, b = normal(45, 141).astype(left), (normal(141, 70) * 30).astype(right)
    found = dsl.graph(lambda a: a.cast(DType.float32) @ ops.constant(b).cast(DType.float32))(a)
    assert_allclose(found, a.astype("f8") @ b.astype("f8"), 0, 1e-3)


@pytest.mark.parametrize("is_checked", [False, True], ids=["plain", "checked"])
def test_a_convolution_and_its_gradients(is_checked, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", str(int(is_checked)))
    x, w = normal(2, 9, 11, 50), normal(3, 3, 50, 70)

    def ours(x, w):
        result, pull = dsl.vjp(lambda x, w: ops.conv2d(x, w, (2, 1), padding=(1,) * 4), x, w)
        return result, *pull(result)

    image, filters = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w))
    result = torch.conv2d(image.movedim(3, 1), filters.permute(3, 2, 0, 1), None, (2, 1), 1)
    wanted = result.movedim(1, 3), *torch.autograd.grad(result, (image, filters), result)
    for found, want in zip(dsl.graph(ours)(x, w), wanted, strict=True):
        assert_allclose(found, want.detach(), 0, 2e-6 * float(want.detach().abs().max()))
