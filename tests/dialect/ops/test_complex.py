"""Complex numbers: values against NumPy, derivatives against PyTorch, and their way in and out."""

import contextlib
import re

import numpy as np
import pytest
import torch
from effort import LONG, long
from internals import traced
from numpy.testing import assert_allclose
from table import CASES
from table.harness import as_list
from torch.autograd import functional

from opweave import dsl, runtime
from opweave.compiler.pipeline import run_passes
from opweave.dsl import DType, ops
from opweave.errors import DerivativeError, DTypeError, IRError
from opweave.passes.module import Module

FUNCTIONS = """exp expm1 exp2 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan
asinh acosh atanh abs angle conj square reciprocal""".split()


def numbers(*shape, dtype=np.complex128, seed=0):
    rng = np.random.default_rng(seed)
    return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)


Z, W = numbers(3, 4), numbers(3, 4, seed=1)
NARROW = Z.astype(np.complex64)


def close(found, expected, tolerance=1e-12):
    for a, b in zip(as_list(found), as_list(expected), strict=True):
        assert_allclose(np.asarray(a), b, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128][: 1 + LONG])
def test_functions_on_both_sides_of_their_cuts(dtype):
    parts = [0.0, -0.0, 1e-3, 0.5, -0.5, 2, -2, 30, -30]
    z = np.array([complex(x, y) for x in parts for y in parts if x or y], dtype)
    found = dsl.graph(lambda z: [getattr(ops, name)(z) for name in FUNCTIONS])(z)
    for name, y in zip(FUNCTIONS, found, strict=True):
        exact = getattr(np, re.sub("^a(?=sin|cos|tan)", "arc", name))(z.astype(np.clongdouble))
        assert_allclose(np.asarray(y), exact, 100 * np.finfo(dtype).eps, err_msg=name)


def test_nothing_overflows_on_the_way():
    z = np.array([3e38 + 3e38j, 1e-30 - 1e-30j, -1e20 + 1j], np.complex64)
    found = dsl.graph(lambda z: [ops.log(z), ops.sqrt(z), ops.sign(z), z / 4 / (z / 2)])(z)
    wide = z.astype(complex)
    expected = [np.log(wide), np.sqrt(wide), wide / abs(wide), wide / wide / 2]
    for y, exact in zip(found, expected, strict=True):
        assert_allclose(np.asarray(y), exact, 1e-6)


def test_python_numbers_take_the_precision_of_tensors():
    def f(x, z, c):
        return x * 2j, z * 0.1j, z * c, ops.where(x > 0, z, 1j), z**-2, 2**z

    x = NARROW.real
    expected = x * 2j, Z * 0.1j, Z * 0.1, np.where(x > 0, Z, 1j), Z**-2, 2**Z
    close(dsl.graph(f)(x, Z, 0.1), expected)
    declared = dsl.graph(lambda z: z * 2, inputs=["c64[]"])
    close(declared(1 + 2j), np.complex64(2 + 4j))
    with pytest.raises(DTypeError, match="does not fit f32"):
        dsl.graph(ops.negate, inputs=["f32[]"])(1j)


def test_symbolic_and_empty_sizes():
    @dsl.graph(inputs=["c128[n, 4]"])
    def f(z):
        return ops.sum(z, 0), ops.prod(z, 0), ops.cumsum(z, 0), z.T @ z, ops.pad(z, [1, 0, 0, 0])

    for z in (numbers(n, 4) for n in (0, 1, 5)):
        totals = z.sum(0, keepdims=True), z.prod(0, keepdims=True)
        close(f(z), (*totals, z.cumsum(0), z.T @ z, np.pad(z, [(1, 0), (0, 0)])))


def smooth(m, z):
    return m.acosh(z) * m.conj(z) / (z + 3) + m.abs(z) * m.exp(z) @ z.T[:, :1]


def test_a_cotangent_is_not_conjugated():
    """So it is the conjugate of what PyTorch gives for the conjugate seed."""

    def both_modes(z, w):
        y, pullback = dsl.vjp(lambda z: smooth(ops, z), z)
        return y, dsl.jvp(lambda z: smooth(ops, z), (z,), (w,))[1], *pullback(w)

    z, w = torch.tensor(Z), torch.tensor(W)
    y, pushed = functional.jvp(lambda z: smooth(torch, z), z, w)
    _, pulled = functional.vjp(lambda z: smooth(torch, z), z, w.conj())
    close(dsl.graph(both_modes)(Z, W), [x.numpy(force=True) for x in (y, pushed, pulled.conj())])


def test_derivatives_through_control_flow_and_windows():
    def cubed(z):
        return ops.scan(lambda c, _: (c * z, None), z, None, length=2)[0]

    def f(z):
        chosen = ops.cond(z[0, 0] != 0, None, lambda: dsl.checkpoint(cubed)(z), lambda: z)[0]
        return ops.reshape(ops.sum(ops.im2col(chosen[None, None], [1, 1]), None), []).real

    close(dsl.grad(f)(Z), 3 * Z**2)


def test_lanes_leave_a_loop_on_their_own():
    def escape_time(c):
        def step(i, z):
            return [i + 1, z * z + c]

        return ops.while_loop([0, c], lambda i, z: (abs(z) < 2) & (i < 9), step)[0]

    assert np.asarray(dsl.vmap(escape_time)(np.array([0, 1j, 0.5 + 0.5j]))).tolist() == [9, 9, 4]


def test_buffers_callbacks_and_pytorch():
    dsl.register_callback("test.quarter_turn")(lambda z: z * 1j)

    def f(state, z):
        before = ops.buffer_load(state)
        ops.buffer_store(state, before * z)
        return before, ops.custom("test.quarter_turn", None, [z * 2], [z.type])[0]

    before, turned = dsl.graph(f)(state := dsl.Buffer(Z), torch.tensor(W.T.copy()).T)
    close([before, state, torch.from_dlpack(turned).numpy()], [Z, Z * W, W * 2j])


def test_weights_are_saved_and_the_ir_is_read_back(tmp_path):
    weight = numbers(4, 300)
    graph = dsl.graph(lambda z: z @ weight)
    graph.compile(Z).save(tmp_path / "z.opweave")
    close(runtime.load(tmp_path / "z.opweave")(Z), Z @ weight)
    for stage in ("traced", "fused", "linalg")[: 3 if LONG else 2]:
        close(dsl.from_mlir(dsl.graph(lambda z: z * z).mlir(Z, stage=stage))(Z), Z * Z)


def test_upstream_dialects_get_only_the_parts():
    function = traced(dsl.graph(lambda z: z * z), Z)
    with pytest.raises(IRError, match="real and imaginary parts"):
        run_passes(["fuse", "to-upstream"], Module([function]))


@pytest.mark.parametrize("n", [1, 12, *([37, 64, 1000, 4099] if LONG else [])])
def test_fourier_transforms(n):
    z = numbers(2, n)
    found = dsl.graph(lambda z: (ops.fft(z), ops.ifft(z), ops.fft(z.real)))(z)
    close(found, (np.fft.fft(z), np.fft.ifft(z), np.fft.fft(z.real)), 1e-11)


@long
def test_fourier_transforms_of_a_symbolic_length():
    transform = dsl.graph(ops.fft, inputs=["c128[2, n]"])
    for z in (numbers(2, n) for n in [*range(1, 40), 127, 1024]):
        close(transform(z), np.fft.fft(z), 1e-11)


REFUSED = {
    "greater": lambda z: z > 0,
    "max": ops.max,
    "sort": ops.sort,
    "floor": ops.floor,
    "softmax": ops.softmax,
    "max_pool2d": lambda z: ops.max_pool2d(z[None, ..., None], (2, 2)),
    "max_pool": lambda z: ops.max_pool(z[None, None], [2, 2]),
    "cast": lambda z: ops.cast(z, DType.float64),
    "full_like": lambda z: ops.full_like(z.real, 1j),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_real_numbers_says_so(name):
    with pytest.raises(DTypeError):
        dsl.graph(REFUSED[name]).mlir(Z)


def test_a_gradient_needs_a_real_loss():
    with pytest.raises(DerivativeError, match="scalar float loss"):
        dsl.grad(lambda z: z[0, 0])(Z)


@pytest.mark.parametrize("case", CASES if LONG else CASES[::100], ids=lambda case: case.id)
def test_every_op_compiles_or_refuses(case):
    arrays = [
        x.astype(np.result_type(x, 1j)) if x.dtype.kind == "f" else x for x in case.samples()[0]
    ]
    args = [
        dsl.Buffer(x) if spec.mutable else x for x, spec in zip(arrays, case.inputs, strict=True)
    ]
    with contextlib.suppress(DTypeError):
        dsl.graph(case.build, weights=case.weights)(*args)


@pytest.mark.parametrize("name", ["asin", "acos"])
def test_an_inverse_does_not_overflow_near_the_largest_number(name):
    z = np.complex64([3e38 + 3e38j, -3e38 + 1j, 1 - 3e38j, 1e10 - 1e10j])
    np.testing.assert_allclose(dsl.graph(getattr(ops, name))(z), getattr(np, name)(z), rtol=1e-6)
