"""Complex tensors and linear algebra, with fallback off. test_opinfo.py sweeps them op by op."""

import numpy as np
import pytest
import torch
from effort import long
from torch import fft, linalg, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from opweave.errors import CheckError
from opweave.frontends.pytorch import from_exported, reporting

pytestmark = pytest.mark.usefixtures("fresh")

REAL, COMPLEX = torch.float64, torch.complex128
DTYPES = [REAL, pytest.param(COMPLEX, marks=long)]


def strict(function, freeze=False, **settings):
    options = {"fallback": False, "freeze": freeze}
    return torch.compile(function, backend="opweave", fullgraph=True, options=options, **settings)


def normal(*shape, dtype=COMPLEX):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def definite(*shape, dtype=REAL):
    a = normal(*shape, dtype=dtype).detach()
    return (a @ a.mH + torch.eye(shape[-1])).requires_grad_()


def like_eager(function, *args, compiled=None):
    """In results, their strides, and the gradients of the arguments that ask for them."""
    found, expected = (tree_leaves(f(*args)) for f in (compiled or strict(function), function))
    assert_close(found, expected, check_stride=True)
    if inputs := [x for x in args if x.requires_grad]:
        pairs = [(x, y) for x, y in zip(found, expected, strict=True) if y.requires_grad]
        cotangents = [torch.randn_like(y) for _, y in pairs]
        sides = zip(*pairs, strict=True)
        assert_close(*(torch.autograd.grad(side, inputs, cotangents) for side in sides))


def test_complex_arithmetic():
    def mix(z, w, x):
        y = (z * w - 2j * x) / (w + 1.5) + z**2 + z.exp()
        return y, z.abs(), z.angle(), z.sgn(), torch.polar(x.abs(), x), torch.where(z == w, 1j, z)

    like_eager(mix, normal(2, 3), normal(3), normal(3, dtype=REAL))


def test_what_conjugates_an_operand():
    def mix(z, w):
        return torch.vdot(z[0], w), z.var(1), linalg.vector_norm(z), z.mH @ z, z.sum(0), z.prod()

    like_eager(mix, normal(2, 3).detach(), normal(3))


@long
def test_complex_functions_and_moves():
    def mix(z, w, index):
        padded = nn.functional.pad(torch.cat([z, z.flip(0)]), (1, 1), value=2.0).roll(1, 1)
        stored = z.index_put((index,), w), z.index_fill(1, index, 1j)
        return z.log(), z.sqrt(), z.tanh(), z**w, 2**z, z.cumsum(1), padded, z[:, index], stored

    like_eager(mix, normal(2, 3), normal(3), torch.tensor([1, 0]))


def test_the_conjugate_and_negative_bits():
    def mix(z, w):
        lazy = (w * 2).conj()
        return lazy, lazy.imag + 1, z.imag * 2, z @ w, z.resolve_conj(), w.conj_physical()

    args = normal(3, 3).detach().conj().requires_grad_(), normal(3, 3)
    like_eager(mix, *args, compiled=(compiled := strict(mix)))
    assert compiled(*args)[0].is_conj()


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_conversions():
    def mix(z, x):
        pairs = torch.view_as_real(z) * 2, torch.view_as_complex(x + 1), torch.complex(x, x * 2)
        return pairs, z.to(torch.complex64), z.float(), z.long(), z.bool(), x.to(COMPLEX)

    like_eager(mix, torch.tensor([2.5 + 1j, 3j, 0], dtype=COMPLEX), torch.randn(3, 2))


def test_updates_of_complex_arguments():
    def update(z, w):
        z.mul_(2j)
        w.imag.add_(1)
        w[0] = 1 - 1j
        return z + w

    ours = [normal(3).detach().conj(), normal(3).detach()]
    theirs = [x.clone() for x in ours]
    assert_close((strict(update)(*ours), ours), (update(*theirs), theirs))


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=long)])
def test_complex_parameters(freeze):
    layer, z = nn.Linear(3, 2, dtype=torch.complex64), torch.randn(4, 3, dtype=torch.complex64)
    losses = [f(z).abs().sum() for f in (strict(layer, freeze), layer)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, [*layer.parameters()]) for loss in losses))


def test_complex_random_numbers_have_a_variance_of_one():
    z = strict(torch.randn_like)(torch.zeros(20_000, dtype=torch.complex64))
    assert_close(torch.view_as_real(z).T.cov(), torch.eye(2) / 2, atol=0.03, rtol=0)


def test_an_op_that_is_only_right_for_real_numbers_falls_back():
    z = normal(3).detach()
    with reporting() as report:
        like_eager(f := lambda z: z.logsumexp(0), z, compiled=torch.compile(f, backend="opweave"))
    assert [fallback.op for fallback in report.fallbacks] == ["aten.logsumexp.default"]


def test_fourier_transforms():
    def filtered(x):
        spectrum = fft.rfft(x) * fft.rfftfreq(6, dtype=REAL)
        return fft.irfft(spectrum), fft.ifft(spectrum, norm="ortho"), fft.fftfreq(5, 0.5)

    like_eager(filtered, normal(2, 6, dtype=REAL))


@pytest.mark.parametrize("dtype", DTYPES)
def test_solves_and_determinants(dtype):
    def mix(a, b):
        return linalg.solve(a, b), linalg.solve(a, b.mT, left=False), linalg.det(a)

    like_eager(mix, normal(3, 3, dtype=dtype), normal(3, 2, dtype=dtype))


@long
@pytest.mark.parametrize("dtype", DTYPES)
def test_factors_are_lapacks(dtype):
    def mix(a, b):
        packed, pivots = linalg.lu_factor(a)
        solved = linalg.lu_solve(packed, pivots, b, adjoint=True)
        return pivots, solved, linalg.lu(b), linalg.qr(b), linalg.inv(a), linalg.slogdet(a.mT)

    like_eager(mix, normal(2, 3, 3, dtype=dtype), normal(3, 2, dtype=dtype))


def test_only_the_named_triangle_is_read():
    def mix(a):
        factor = linalg.cholesky(a, upper=True)
        return factor, torch.cholesky_solve(a, factor, upper=True), linalg.eigvalsh(a, UPLO="U")

    like_eager(mix, definite(3, 3).detach().triu() + torch.ones(3, 3).tril(-1))


@long
@pytest.mark.parametrize("dtype", DTYPES)
def test_spectra(dtype):
    def mix(a, b):
        values, vectors = linalg.eigh(a)
        root = vectors * values.sqrt() @ vectors.mH
        return root, linalg.svdvals(b), linalg.pinv(b), linalg.matrix_rank(b @ b.mH)

    like_eager(mix, definite(3, 3, dtype=dtype), normal(3, 2, dtype=dtype))


def test_info_tells_where_each_matrix_fails():
    def infos(a):
        return linalg.cholesky_ex(a).info, linalg.inv_ex(a).info, linalg.lu_factor_ex(a)[1:]

    diagonals = torch.tensor([[1.0, 2, 3], [0, 1, 1], [1, -1, 0], [1, 1, -1], [1, 0, 0]])
    like_eager(infos, torch.diag_embed(diagonals))


def test_a_pivot_that_is_lost_in_rounding_gives_numbers():
    like_eager(linalg.inv, torch.tensor([[1, 1], [1, 1 + 2**-52]], dtype=REAL))


def unused_inverse(a):
    linalg.inv(a)
    return a + 1


@pytest.mark.parametrize(
    ("function", "element", "message"),
    [
        (linalg.cholesky, 0, "not positive-definite"),
        (unused_inverse, 0, "singular"),
        pytest.param(lambda a: linalg.solve(a, a), 0, "singular", marks=long),
        pytest.param(lambda a: linalg.inv_ex(a, check_errors=True), 0, "singular", marks=long),
        pytest.param(torch.cholesky_inverse, 0, "singular", marks=long),
        pytest.param(linalg.svdvals, torch.nan, "non-finite", marks=long),
        pytest.param(linalg.eigvalsh, torch.nan, "failed to converge", marks=long),
    ],
)
def test_a_failure_raises_as_in_eager_mode(function, element, message):
    for run in (function, strict(lambda a: function(a))):
        run(torch.eye(3))
        with pytest.raises(linalg.LinAlgError, match=message):
            run(torch.full((3, 3), float(element)))


@long
def test_a_zero_pivot_of_lu_factor_is_a_plain_error():
    with pytest.raises(CheckError, match="division by zero"):
        strict(lambda a: linalg.lu_factor(a))(torch.zeros(3, 3))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=long)])
def test_a_multivariate_normal(dynamic):
    def density(mean, covariance, x):
        gaussian = torch.distributions.MultivariateNormal(mean, covariance, validate_args=False)
        return gaussian.log_prob(x), gaussian.entropy()

    compiled = strict(density, dynamic=dynamic)
    for n, count in [(3, 4), (5, 7)][: 1 + dynamic]:
        args = normal(n, dtype=REAL), definite(n, n), normal(count, n, dtype=REAL)
        like_eager(density, *args, compiled=compiled)


def test_one_compile_serves_every_batch():
    compiled = strict(f := lambda a, z: linalg.solve_triangular(a, z, upper=True), dynamic=True)
    with reporting() as report:
        for count, n in ((2, 3), (4, 5)):
            like_eager(f, normal(count, n, n).detach(), normal(n, 7).detach(), compiled=compiled)
    assert len(report.graphs) == 1


def test_an_exported_program_takes_complex_arrays_and_checks():
    class Inverse(nn.Module):
        def forward(self, z):
            return linalg.inv(z)

    z = normal(2, 2).detach()
    graph = from_exported(torch.export.export(Inverse(), (z,)))
    np.testing.assert_allclose(graph(z.numpy()), linalg.inv(z))
    with pytest.raises(CheckError, match="singular"):
        graph(np.zeros((2, 2), complex))
