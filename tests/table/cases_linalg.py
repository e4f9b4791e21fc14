"""Complex numbers, einsum and the factorisations, all with real inputs and outputs.

A result is compared only in what does not depend on the signs that a method picks.
"""

import numpy as np
import torch
from effort import LONG
from torch import linalg

from opweave.dsl import ops
from table.harness import Input, Table, f32, f64, normal, op

case = Table()
PARTS = [normal(3, 5), normal(3, 5)]


def on_parts(function, library):
    def call(real, imag):
        z = function(library.complex(real, imag))
        return z.real, z.imag

    return call


def complex_case(id, build, ref, inputs=PARTS, **options):
    case(id, inputs, on_parts(build, ops), on_parts(ref, torch), **options)


complex_case("complex.square", lambda z: z * z, lambda z: z * z, [normal("n", 1), normal(5)])
complex_case("conj.product", lambda z: ops.conj(z) * 2j, lambda z: z.conj() * 2j, grad=LONG)
for name in ("real", "imag", "angle"):
    case(
        f"{name}.of_complex",
        PARTS,
        lambda x, y, name=name: getattr(ops, name)(ops.complex(x, y)[1:]),
        lambda x, y, name=name: getattr(torch, name)(torch.complex(x, y)[1:]),
        grad=LONG,
    )
complex_case("fft.padded", op("fft", 6), lambda z: torch.fft.fft(z, 6))
complex_case(
    "ifft.ortho",
    op("ifft", None, 0, "ortho"),
    lambda z: torch.fft.ifft(z, dim=0, norm="ortho"),
    slow=True,
)
case(
    "einsum.three_operands",
    [normal(2, "n", 3), normal(3, 3), normal(3, 4)],
    lambda *xs: ops.einsum("...j,jj,jk->...k", *xs),
    lambda *xs: torch.einsum("...j,jj,jk->...k", *xs),
)


def spread(*shape, dtype=f32):
    """Matrices whose singular values are well apart, and whose rows need pivoting."""

    def fill(rng, shape):
        u, values, vh = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
        return u * np.linspace(2, 1, values.shape[-1]) @ vh

    return Input(shape, dtype, fill)


def gram(a):
    return a @ a.transpose(-1, -2)


def unsigned_qr(q, r):
    return q * q, r * r, q @ r


def unsigned_eigh(values, vectors):
    return values, vectors * vectors


def unsigned_svd(u, values, vh):
    return values, u * u, u @ vh


def torch_lu(a):
    packed, pivots = linalg.lu_factor(a)
    return packed, pivots.long() - 1, linalg.lu(a)[0].argmax(-2)


def factorisations(variant, shape, rectangle, dtype, slow):
    def add(name, inputs, build, ref, slow=slow, **options):
        case(f"{name}.{variant}", inputs, build, ref, slow=slow, **options)

    square, other = spread(*shape, dtype=dtype), spread(*rectangle, dtype=dtype)
    sides = normal(shape[-1], 2, dtype=dtype)
    add("cholesky", [square], lambda a: ops.cholesky(gram(a)), lambda a: linalg.cholesky(gram(a)))
    add("solve", [square, sides], ops.solve, linalg.solve)
    add(
        "solve_triangular",
        [normal(*shape, scale=0.3, shift=1.5, dtype=dtype), sides],
        op("solve_triangular", True),
        lambda a, b: linalg.solve_triangular(a, b, upper=False),
    )
    add("lu", [other], ops.lu, torch_lu, slow=True)
    add(
        "qr",
        [other],
        lambda a: unsigned_qr(*ops.qr(a)),
        lambda a: unsigned_qr(*linalg.qr(a)),
        slow=True,
    )
    add("inv", [square], ops.inv, linalg.inv, slow=True)
    add("det", [square], ops.det, linalg.det)
    add("slogdet", [square], ops.slogdet, linalg.slogdet, slow=True)
    add(
        "eigh",
        [square],
        lambda a: unsigned_eigh(*ops.eigh(gram(a))),
        lambda a: unsigned_eigh(*linalg.eigh(gram(a))),
        slow=True,
    )
    add(
        "svd",
        [other],
        lambda a: unsigned_svd(*ops.svd(a)),
        lambda a: unsigned_svd(*linalg.svd(a, full_matrices=False)),
        slow=True,
    )
    add("pinv", [other], ops.pinv, linalg.pinv, slow=True)
    add(
        "lstsq",
        [other, normal(rectangle[-2], 2, dtype=dtype)],
        ops.lstsq,
        lambda a, b: linalg.pinv(a) @ b,
        slow=True,
    )


if LONG:
    factorisations("in_loops", (2, 6, 6), (2, 5, 7), f64, slow=True)
factorisations("small", (3, 3), (3, 2), f32, slow=False)
