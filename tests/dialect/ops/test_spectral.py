"""rfft and irfft against NumPy, for each way that a length is transformed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import OpweaveError


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def paired(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize("n", [1, 2, 31, 400, 2 * 37, 4096])
def test_static_lengths(n):
    x = normal(3, n)
    assert_allclose(dsl.graph(lambda x: ops.rfft(x))(x), paired(np.fft.rfft(x)), atol=1e-11)


def test_one_compile_serves_every_length():
    graph = dsl.graph(lambda x: ops.rfft(x, normalization="ortho"), inputs=["f32[rows, n]"])
    for shape in [(2, 1), (1, 2), (3, 5), (0, 8), (2, 64), (1, 100_003)]:
        x = normal(*shape).astype(np.float32)
        assert_allclose(graph(x), paired(np.fft.rfft(x, norm="ortho")), atol=1e-5)


def test_an_inverse_of_symbolic_length_ignores_imaginary_parts_of_real_bins():
    graph = dsl.graph(
        lambda z: ops.irfft(z, axis=0, input_is_complex=True), inputs=["f64[m, 3, 2]"]
    )
    for count in (2, 7, 33):
        z = normal(count, 3, 2)
        want = np.fft.irfft(z[..., 0] + 1j * z[..., 1], axis=0)
        z[[0, -1], :, 1] = np.nan
        assert_allclose(graph(z), want, atol=1e-13)


@pytest.mark.parametrize("n", [4, 9])
def test_a_half_signal_is_cut_or_padded_along_its_axis(n):
    x = normal(2, 6, 3).astype(np.float16)
    got = np.asarray(dsl.graph(lambda x: ops.rfft(x, n, 1, ops.Normalization.FORWARD))(x))
    assert got.dtype == np.float16
    assert_allclose(got, paired(np.fft.rfft(x.astype(float), n, 1, "forward")), 1e-3, 1e-6)


def test_no_coefficients_give_silence():
    assert_allclose(dsl.graph(lambda x: ops.irfft(x, 3))(normal(2, 0)), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.rfft(x, 0), "at least 1"),
        (lambda x: ops.rfft(x > 0), "must hold floats"),
        (lambda x: ops.irfft(x, input_is_complex=True), "re, im"),
        (lambda x: ops.irfft(x, axis=2), "out of range"),
        (lambda x: ops.irfft(x, normalization="none"), "normalization must be one of"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, message):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(build).mlir(normal(2, 3), stage="traced")
