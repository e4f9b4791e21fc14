"""Factorisations of large, batched and awkward matrices, by their residuals and NumPy's values."""

import functools

import numpy as np
import pytest
from effort import LONG, long

from opweave import dsl
from opweave.dsl import ops

RNG = np.random.default_rng(0)
DTYPES = [np.float64, np.float32, np.complex128] if LONG else [np.float64]


def adjoint(x):
    return x.conj().mT


def normal(*shape, dtype=float):
    x = RNG.standard_normal(shape)
    return (x + 1j * RNG.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def with_spectrum(values):
    q = np.linalg.qr(normal(len(values), len(values)))[0]
    return q * values @ q.T


def tridiagonal(main, beside):
    return np.diag(main) + np.diag(beside, 1) + np.diag(beside, -1)


def awkward(n):
    """Symmetric matrices with clusters, repeats, grades and extreme scales."""
    at, ones = np.arange(n), np.ones(n - 1)
    glue = np.where(at[1:] % 21 == 0, 1e-9, 1)
    return {
        "zeros": np.zeros((n, n)),
        "identity": np.eye(n),
        "ones": np.ones((n, n)),
        "diagonal": np.diag(RNG.integers(-2, 3, n) * 1.0),
        "hilbert": 1 / (at + at[:, None] + 1),
        "laplacian": tridiagonal(np.full(n, 2.0), -ones),
        "wilkinson": tridiagonal(abs(at - n // 2) * 1.0, ones),
        "glued": tridiagonal(abs(at % 21 - 10) * 1.0, glue),
        "kernel": np.exp(-((at - at[:, None]) ** 2) / n) + 1e-6 * np.eye(n),
        "graded": with_spectrum(np.logspace(0, -20, n)),
        "clusters": with_spectrum(at % 3 + 1e-15 * at),
        "low rank": with_spectrum(1.0 * (at < 2)),
        "huge": with_spectrum(at - 2.5) * 1e30,
        "tiny": with_spectrum(at - 2.5) * 1e-30,
    }


@functools.cache
def compiled(name, dtype, shape, *options):
    """One graph for every size."""
    graph = dsl.graph(
        lambda a: getattr(ops, name)(a, *options), inputs=[dsl.TensorType(dtype, shape)]
    )
    return lambda a: dsl_results(graph(a))


def dsl_results(found):
    return [*map(np.asarray, found)] if isinstance(found, tuple) else np.asarray(found)


def assert_small(error, a, what="", slack=60):
    size = np.abs(np.asarray(a, np.clongdouble)).sum(-1).max(initial=0)
    assert np.abs(error).max(initial=0) <= slack * np.finfo(error.dtype).eps * size, what


def assert_orthonormal(q, what=""):
    eye = np.eye(q.shape[-1], dtype=q.dtype)
    assert_small(adjoint(q) @ q - eye, eye, what)


def check_cholesky(run, a):
    a = a @ adjoint(a) + np.eye(a.shape[-1], dtype=a.dtype)
    factor = run(np.tril(a) + np.triu(np.full_like(a, np.nan), 1))
    assert np.array_equal(factor, np.tril(factor))
    assert_small(factor @ adjoint(factor) - a, a)


def check_lu(run, a):
    packed, _, order = run(a)
    count = min(a.shape[-2:])
    lower = np.tril(packed, -1)[..., :count] + np.eye(a.shape[-2], count, dtype=a.dtype)
    assert abs(lower).max(initial=0) <= 1.5
    assert_small(
        lower @ np.triu(packed)[..., :count, :] - np.take_along_axis(a, order[..., None], -2), a
    )


def check_inv(run, a):
    inverse = run(a)
    assert_small(a @ inverse - np.eye(a.shape[-1], dtype=a.dtype), abs(a) @ abs(inverse))


def check_qr(run, a, what=""):
    q, r = run(a)
    assert np.array_equal(r, np.triu(r))
    assert_small(q @ r - a, a, what)
    assert_orthonormal(q, what)


def check_eigh(run, a, what=""):
    values, vectors = run(np.tril(a := a / 2 + adjoint(a) / 2))
    assert (np.diff(values) >= 0).all(), what
    assert_small(a @ vectors - vectors * values[..., None, :], a, what)
    assert_orthonormal(vectors, what)


def check_svd(run, a, what=""):
    u, values, vh = run(a)
    assert (np.diff(values) <= 0).all() and (values >= 0).all(), what
    assert_small(u * values[..., None, :] @ vh - a, a, what)
    assert_orthonormal(u, what)
    assert_orthonormal(adjoint(vh), what)


CHECKS = {name[6:]: check for name, check in globals().items() if name.startswith("check_")}
RECTANGULAR = ("lu", "qr", "svd")
NAMES = [pytest.param(x, marks=[long] * (x in ("svd", "inv"))) for x in CHECKS]


def lone(name, dtype):
    return compiled(name, dtype, ("m", "n") if name in RECTANGULAR else ("n", "n"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_one_matrix_of_any_size(name, dtype):
    shapes = [(n, n) for n in (0, 1, 2, 13, 32, 33, 64, 97, 150)]
    for shape in shapes + [(70, 3), (3, 70), (100, 45), (45, 100), (0, 3), (3, 0)] * (
        name in RECTANGULAR
    ):
        CHECKS[name](lone(name, dtype), normal(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", [x if LONG or x == "lu" else pytest.param(x, marks=long) for x in CHECKS]
)
def test_a_batch_of_any_size(name, dtype):
    for count, n in [(0, 3), (2, 0), (1, 1), (17, 2), (1000, 7), (5, 16), (3, 40)]:
        CHECKS[name](compiled(name, dtype, ("b", "n", "n")), normal(count, n, n, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["qr", "eigh", pytest.param("svd", marks=long)])
def test_awkward_matrices(name, dtype):
    for what, a in (item for n in (11, 130) for item in awkward(n).items()):
        CHECKS[name](lone(name, dtype), a.astype(dtype), what)


@pytest.mark.parametrize("name", ["eigh", *(pytest.param(x, marks=long) for x in ("qr", "svd"))])
def test_awkward_matrices_side_by_side(name):
    for n in (1, 2, 3, 12, 31) if LONG else (12,):
        matrices = [a for what, a in awkward(n).items() if what not in ("huge", "tiny")]
        CHECKS[name](
            compiled(name, np.float64, ("b", "n" if LONG else n, "n" if LONG else n)),
            np.stack(matrices * 3),
        )


@pytest.mark.parametrize("n", [3, 6, *[50] * LONG])
def test_a_failure_gives_nan_in_its_own_matrix_alone(n):
    good, twins, low_rank = np.eye(n) + 0.1, normal(n, n), np.arange(n * n * 1.0).reshape(n, n)
    twins[-1] = twins[0]
    batch = np.stack([good, twins, low_rank, np.zeros((n, n)), good])
    solved, factors = dsl.graph(lambda a: (ops.solve(a, a[..., :1]), ops.cholesky(a - 0.01)))(batch)
    for found in (np.asarray(solved), np.asarray(factors)):
        assert np.isfinite(found[::4]).all() and np.isnan(found[1:4]).all()


@pytest.mark.parametrize("name", ["eigh", pytest.param("svd", marks=long)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_element_that_is_not_finite_gives_nan(name, bad):
    a = normal(40, 40)
    a[7, 3] = bad
    assert all(np.isnan(x).all() for x in lone(name, np.float64)(a))


def test_a_badly_scaled_matrix_is_not_singular():
    a = np.diag([1e-100, 1.0, 1e100]) @ (np.eye(3) + 0.25)
    np.testing.assert_allclose(dsl.graph(ops.solve)(a, a.sum(1)), np.ones(3))


def test_a_small_factorisation_has_no_loop_and_fuses():
    graph = dsl.graph(lambda a: ops.cholesky(a * a + 1) * 2)
    assert "while_loop" not in graph.mlir(np.eye(3), stage="fused")
    assert len(graph.compile(np.eye(3)).kernels) <= 4
