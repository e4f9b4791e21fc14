"""`ops.einsum` against NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError, ShapeError

EQUATIONS = [
    ("ji", [(2, 3)]),
    ("Ba,aA", [(2, 3), (3, 4)]),
    ("iji,jk->ki", [(2, 3, 2), (3, 4)]),
    ("i...i", [(2, 3, 2)]),
    (",i", [(), (3,)]),
    ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
    ("ij,jk", [(2, 1), (3, 4)]),
    ("ij,ij->", [(1, 3), (2, 1)]),
    ("ij,jk", [(2, 0), (0, 4)]),
    ("ij, jk, kl, li", [(2, 3), (3, 4), (4, 5), (5, 2)]),
]
X = np.random.default_rng(0).standard_normal((3, 3))


@pytest.mark.parametrize(("subscripts", "shapes"), EQUATIONS)
def test_equations(subscripts, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in shapes]
    found = dsl.graph(lambda *xs: ops.einsum(subscripts, *xs))(*arrays)
    assert_allclose(np.asarray(found), np.einsum(subscripts, *arrays), 1e-12, strict=True)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.complex64])
def test_the_dtype_is_kept(dtype):
    x = np.array([[0, 90, 0], [3, 0, 0], [0, 7, 50]]).astype(dtype)
    found = dsl.graph(lambda x: ops.einsum("ij,jk,kl", x, x, x))(x)
    assert_array_equal(np.asarray(found), np.einsum("ij,jk,kl", x, x, x), strict=True)


def test_symbolic_sizes_and_a_python_number():
    f = dsl.graph(
        lambda a, b: ops.einsum(",ii,ij->j", 0.1, a, b), inputs=["f64[n, n]", "f64[n, m]"]
    )
    for a, b in [(X, X[:, :2]), (X[:1, :1], X[:1]), (X[:0, :0], X[:0])]:
        assert_allclose(np.asarray(f(a, b)), 0.1 * np.diag(a) @ b, 1e-12, strict=True)


def test_the_order_keeps_intermediates_small():
    def chain(order):
        graph = dsl.graph(lambda a, v: ops.einsum("ij,jk,k", a, a, v, order=order))
        return graph.mlir(X, X[0], stage="traced").count("-> tensor<3x3xf64>")

    assert chain(None) == chain(np.einsum_path("ij,jk,k", X, X, X[0])[0]) == 0
    assert chain([(0, 1), (0, 1)]) == 1


MISTAKES = [
    (lambda x: ops.einsum("i..j", x), ArgumentError, "subscripts look like"),
    (lambda x: ops.einsum("ij,jk", x), ArgumentError, "for 2 operands, not 1"),
    (lambda x: ops.einsum("ij,jk", [x, x]), ArgumentError, "Unpack"),
    (lambda x: ops.einsum("ij->ii", x), ArgumentError, "repeated"),
    (lambda x: ops.einsum("i", x), ShapeError, "rank 2"),
    (lambda x: ops.einsum("ii", x[:1]), ShapeError, "'i' has the sizes 1 and 3"),
    (lambda x: ops.einsum("...i,...i", x, x[:2]), ShapeError, r"axis of \.\.\. has"),
    (lambda x: ops.einsum("...i->i", x), ShapeError, "needs a"),
    (lambda x: ops.einsum("ij,jk", x, x, order=[(0, 0)]), ArgumentError, "does not fit"),
    (lambda x: ops.einsum("ij,jk", x, x, order=[0, 1]), ArgumentError, "tuple of positions"),
    (lambda x: ops.einsum("ij,jk", x, x, order=[]), ArgumentError, "leaves 2"),
]


@pytest.mark.parametrize(("function", "error", "message"), MISTAKES)
def test_mistakes(function, error, message):
    with pytest.raises(error, match=message):
        dsl.graph(function).mlir(X)
