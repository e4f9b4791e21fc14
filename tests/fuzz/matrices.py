"""Factorisations and solves, of matrices that a heavy diagonal keeps far from singular."""

import numpy as np
import torch

from fuzz.reference import COMPUTED
from fuzz.rounding import computed, require

DTYPES = ["f32", "f64", "c64", "c128"]
ORDERS = [2, 3, 1, 4, 5, 9, 35]  # Each method has its own range of them.
LARGEST = 8


def _solve_triangular(a, b, lower):
    return torch.linalg.solve_triangular(a, b, upper=not lower)


def _op(function):
    return computed(function, errs="largest", finite=True)


def _only_result(index, function):
    """Of several results, the one that a statement may read."""
    part = _op(lambda a: function(a)[index])
    return lambda ops, a: {index: part(ops, a)}


COMPUTED |= {name: _op(getattr(torch.linalg, name)) for name in ("cholesky", "det", "inv")}
COMPUTED |= {
    "solve": _op(lambda a, b: torch.linalg.inv(a) @ b),
    "solve_triangular": _op(_solve_triangular),
    "qr": _only_result(1, torch.linalg.qr),
    "eigh": _only_result(0, torch.linalg.eigh),
}


def _square(w):
    x = w.find(lambda x: x.dtype in DTYPES and x.rank > 1 and x.shape[-1] == x.shape[-2])
    if not x or np.max(x.shape[-1]) > max(ORDERS):
        order = w.choose(ORDERS)
        x = w.new(w.dtype(DTYPES), [w.length()] * w.chance(0.6) + [order, order], "normal")
    require(x.dtype in DTYPES and np.min(x.shape[-1]))
    require(w.holds(x, lambda x: np.abs(x) < LARGEST))
    return x


def factorize(w):
    x = _square(w)
    diagonal = f"ops.tril(ops.triu(ops.full({x}.shape[-2:], 2, {x.dtype})))"
    a = w.let(f"ops.add(ops.div({x}, {LARGEST * np.max(x.shape[-1])}), {diagonal})")
    hermitian = f"ops.add({a}, ops.conj(ops.transpose({a}, -1, -2)))"
    match w.integer(0, 4):
        case 0 | 1:
            b = w.like(x.dtype, [*x.shape[:-1], w.choose([1, 3, 17])])
            lower = w.chance(0.5)
            call = w.choose([f"solve({a}, {b})", f"solve_triangular({a}, {b}, {lower})"])
        case 2:
            call = w.choose([f"inv({a})", f"det({a})"])
        case _:  # The sign of a row of QR's triangle is open.
            triangle = f"abs(ops.qr({a})[1])"
            call = w.choose([f"cholesky({hermitian})", f"eigh({hermitian})[0]", triangle])
    w.let(f"ops.{call}")
