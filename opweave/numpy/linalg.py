"""Linear algebra, on matrices in the last two axes. One that fails gives NaN throughout."""

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opweave.dialect.ops import least_squares
from opweave.dsl import Value, ops
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.numpy import elementwise, indexing, products, reductions
from opweave.numpy.arguments import (
    Axes,
    as_axes,
    as_inexact,
    broadcast_shapes,
    common_dtype,
    differ,
    operand,
    real_dtype,
)  # fmt: skip
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import eye, tril, triu
from opweave.numpy.data_types import cast, finfo
from opweave.numpy.eager import as_one_op, run, run_for_all
from opweave.numpy.elementwise import abs, conj, sqrt, where
from opweave.numpy.products import matmul, tensordot, vecdot
from opweave.numpy.reductions import sum
from opweave.numpy.views import broadcast_to, expand_dims, matrix_transpose, moveaxis, reshaped

__all__ = [
    "LinAlgError", "cho_solve", "cholesky", "cond", "cross", "det", "diagonal", "eigh", "eigvalsh",
    "inv", "lstsq", "lu", "lu_factor", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


_TRIANGULAR_SOLVERS = {
    (lower, unit): functools.partial(ops.solve_triangular, lower=lower, unit_diagonal=unit)
    for lower in (False, True)
    for unit in (False, True)
}


class LinAlgError(ShapeError, np.linalg.LinAlgError):
    """An array is not a matrix of the shape that is needed."""


class EighResult(NamedTuple):
    eigenvalues: ndarray
    eigenvectors: ndarray


class QRResult(NamedTuple):
    Q: ndarray
    R: ndarray


class SlogdetResult(NamedTuple):
    sign: ndarray
    logabsdet: ndarray


class SVDResult(NamedTuple):
    U: ndarray
    S: ndarray
    Vh: ndarray


def _matrices(x: Any, square: bool = False) -> ndarray:
    if (x := operand(x)).ndim < 2:
        raise LinAlgError(
            f"{x.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and differ(*x.shape[-2:]):
        raise LinAlgError(f"last 2 dimensions of the array must be square, unlike {x.shape}")
    if (dtype := as_inexact(x.dtype)).itemsize == 2:
        raise DTypeError(f"array type {dtype} is unsupported in linalg")
    return cast(x, dtype)


def _parts(
    function: Callable[..., Sequence[Value]], arrays: Sequence[ndarray], cores: Sequence[str]
) -> list[ndarray]:
    """`function` of arrays with one batch shape, which becomes one axis if there is any."""
    batch = arrays[0].shape[:-2]
    flat = [math.prod(batch)] * bool(batch)
    stacks = [reshaped(x, [*flat, *x.shape[len(batch) :]]) for x in arrays]
    found = run_for_all(function, *stacks, axes=lambda: ["b" * bool(batch) + x for x in cores])
    return [reshaped(x, [*batch, *x.shape[len(flat) :]]) for x in found]


def _each(op: Callable[..., Value], arrays: Sequence[ndarray], cores: Sequence[str]) -> ndarray:
    return _parts(lambda *values: [op(*values)], arrays, cores)[0]


def _adjoint(x: ndarray) -> ndarray:
    return (conj(x) if x.dtype.kind == "c" else x).mT


def cholesky(x: Any, /, *, upper: bool = False) -> ndarray:
    """The lower factor, from the lower triangle, or the `upper` one from the upper."""
    x = _matrices(x, square=True)
    return cholesky(x.mT).mT if upper else _each(ops.cholesky, [x], ["nn"])


def _solved(solver: Callable[..., Value], x1: Any, x2: Any) -> ndarray:
    a, b = _matrices(x1, square=True), operand(x2)
    if b.ndim == 1:
        found = _solved(solver, a, reshaped(b, [*b.shape, 1]))
        return reshaped(found, found.shape[:-1])
    if not b.ndim or differ(a.shape[-1], b.shape[-2]):
        raise ShapeError(
            f"a right side of shape {b.shape} does not fit a matrix of shape {a.shape}"
        )
    if a.ndim == b.ndim == 2 and a.dtype == b.dtype:
        return run(solver, a, b, axes=lambda: ["nn", "nk"])
    dtype, batch = as_inexact(common_dtype((a, b))), broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if a.ndim == 2 and batch:  # One factorisation serves them all.
        columns = moveaxis(b, -2, 0)
        found = _solved(solver, a, reshaped(columns, [a.shape[0], math.prod(columns.shape[1:])]))
        return moveaxis(reshaped(found, columns.shape), 0, -2)
    arrays = [broadcast_to(cast(x, dtype), (*batch, *x.shape[-2:])) for x in (a, b)]
    return _each(solver, arrays, ["nn", "nk"])


def solve(x1: Any, x2: Any, /) -> ndarray:
    """The `x` with `x1 @ x == x2`. Only an `x2` with one axis is a vector."""
    return _solved(ops.solve, x1, x2)


def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False
) -> ndarray:
    """As SciPy's: `trans` is 0 or "N", 1 or "T" for the transpose, or 2 or "C" for the adjoint."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ArgumentError(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}')
    if trans not in (0, "N"):
        a, lower = _matrices(a).mT if trans in (1, "T") else _adjoint(_matrices(a)), not lower
    return _solved(_TRIANGULAR_SOLVERS[bool(lower), bool(unit_diagonal)], a, b)


def cho_solve(c_and_lower: tuple[Any, bool], b: Any) -> ndarray:
    """As SciPy's: solves with a Cholesky factor, given with whether it is the lower one."""
    factor = _matrices(c_and_lower[0]) if c_and_lower[1] else _adjoint(_matrices(c_and_lower[0]))
    columns = operand(b)[:, None] if operand(b).ndim == 1 else b
    found = solve_triangular(factor, solve_triangular(factor, columns, lower=True), "C", lower=True)
    return found[..., 0] if operand(b).ndim == 1 else found


def inv(x: Any, /) -> ndarray:
    return _each(ops.inv, [_matrices(x, square=True)], ["nn"])


def det(x: Any, /) -> ndarray:
    return _each(ops.det, [_matrices(x, square=True)], ["nn"])


def slogdet(x: Any, /) -> SlogdetResult:
    return SlogdetResult(*_parts(ops.slogdet, [_matrices(x, square=True)], ["nn"]))


def lu_factor(a: Any) -> tuple[ndarray, ndarray]:
    """As SciPy's: both factors in one matrix, and the row that each step swapped in."""
    packed, pivots, _ = _parts(ops.lu, [_matrices(a)], ["mn"])
    return packed, pivots


def lu(a: Any) -> tuple[ndarray, ndarray, ndarray]:
    """As SciPy's: `(p, l, u)` with `p @ l @ u == a`."""
    packed, _, permutation = _parts(ops.lu, [_matrices(a)], ["mn"])
    rows, count = packed.shape[-2], min(packed.shape[-2:])
    lower = tril(packed[..., :count], -1) + eye(rows, count, dtype=packed.dtype)
    return (
        eye(rows, dtype=real_dtype(packed.dtype))[permutation].mT,
        lower,
        triu(packed[..., :count, :]),
    )


def qr(x: Any, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"unrecognized mode {mode!r}")
    if mode == "r":
        return _parts(lambda x: ops.qr(x)[1:], [_matrices(x)], ["mn"])[0]
    return QRResult(*_parts(lambda x: ops.qr(x, mode), [_matrices(x)], ["mn"]))


def _from_lower(x: Any, triangle: str) -> ndarray:
    if triangle not in ("L", "U", "l", "u"):
        raise ArgumentError("UPLO argument must be 'L' or 'U'")
    x = _matrices(x, square=True)
    return x if triangle in "Ll" else _adjoint(x)


def eigh(x: Any, /, UPLO: str = "L") -> EighResult:  # noqa: N803
    return EighResult(*_parts(ops.eigh, [_from_lower(x, UPLO)], ["nn"]))


def eigvalsh(x: Any, /, UPLO: str = "L") -> ndarray:  # noqa: N803
    return _parts(lambda x: ops.eigh(x)[:1], [_from_lower(x, UPLO)], ["nn"])[0]


def svd(
    x: Any, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if not compute_uv:
        return svdvals(x)
    return SVDResult(*_parts(lambda x: ops.svd(x, bool(full_matrices)), [_matrices(x)], ["mn"]))


def svdvals(x: Any, /) -> ndarray:
    return _parts(lambda x: ops.svd(x)[1:2], [_matrices(x)], ["mn"])[0]


def _cutoff(x: ndarray, rtol: Any) -> ndarray:
    rtol = elementwise.maximum(*x.shape[-2:]) * finfo(x).eps if rtol is None else rtol
    return broadcast_to(cast(rtol, real_dtype(x.dtype)), x.shape[:-2])


def pinv(x: Any, /, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> ndarray:
    """Singular values up to `rtol` times the largest count as 0. By default, as in the array API,
    that is epsilon times the longer side.
    """
    x = _matrices(x)
    return _each(ops.pinv, [x, _cutoff(x, rcond if rtol is None else rtol)], ["mn", ""])


def matrix_rank(
    x: Any, /, tol: Any = None, hermitian: bool = False, *, rtol: Any = None
) -> ndarray:
    if (x := operand(x)).ndim < 2:
        return reductions.any(x).astype(int)
    values = svdvals(x := _matrices(x))
    tol = reductions.max(values, -1, initial=0) * _cutoff(x, rtol) if tol is None else tol
    return sum(values > expand_dims(tol, -1), -1)


def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The solution, each column's squared residual, the rank and the singular values.

    As in JAX, there are residuals whatever the rank is, so that their shape is fixed.
    """
    a, b = _matrices(a), operand(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or differ(a.shape[0], b.shape[0]):
        raise LinAlgError(f"incompatible dimensions {a.shape} and {b.shape}")
    dtype = as_inexact(common_dtype((a, b)))
    a, columns = cast(a, dtype), cast(b if b.ndim == 2 else b[:, None], dtype)
    cutoff = _cutoff(a, finfo(a).eps if isinstance(rcond, int | float) and rcond < 0 else rcond)
    x, _, _, values, _ = _parts(least_squares, [a, columns, cutoff], ["mn", "mk", ""])
    rank = sum(values > cutoff * reductions.max(values, initial=0))
    return x if b.ndim == 2 else x[:, 0], sum(abs(columns - a @ x) ** 2, 0), rank, values


def matrix_power(x: Any, n: int, /) -> ndarray:
    _matrices(x := operand(x), square=True)
    if (n := operator.index(n)) <= 0:
        return (
            matrix_power(inv(x), -n)
            if n
            else broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape)
        )
    if n == 1:
        return operand(x).copy()
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


def multi_dot(arrays: Sequence[Any]) -> ndarray:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    parts = [*map(operand, arrays)]
    if not 2 <= len(parts) < len(string.ascii_letters):
        raise ArgumentError("expecting from 2 to 51 arrays")
    terms = [string.ascii_letters[i : i + 2] for i in range(len(parts))]
    terms[0], terms[-1] = terms[0][-parts[0].ndim :], terms[-1][: parts[-1].ndim]
    return products.einsum(f"{','.join(terms)}->{terms[0][:-1]}{terms[-1][1:]}", *parts)


@as_one_op
def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> ndarray:
    x = cast(x, as_inexact(operand(x).dtype))
    if isinstance(ord, str):
        raise ArgumentError(f"invalid norm order {ord!r} for vectors")
    if ord in (2, None):
        return sqrt(
            sum(x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2, axis, keepdims=keepdims)
        )
    sizes = abs(x)
    if ord in (math.inf, -math.inf):
        if ord > 0:
            return reductions.max(sizes, axis, keepdims=keepdims, initial=0)
        return reductions.min(sizes, axis, keepdims=keepdims)
    if ord in (0, 1):
        return sum(sizes if ord else sizes != 0, axis, sizes.dtype, keepdims=keepdims)
    return elementwise.pow(sum(sizes**ord, axis, keepdims=keepdims), 1 / ord)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> ndarray:
    x = _matrices(x)
    if ord in ("fro", "f", None):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ArgumentError(f"invalid norm order {ord!r} for matrices")
    sizes = svdvals(x) if ord in ("nuc", 2, -2) else sum(abs(x), -2 if ord in (1, -1) else -1)
    found = vector_norm(sizes, axis=-1, ord=1 if ord == "nuc" else math.inf * ord)
    return reshaped(found, [*found.shape, 1, 1]) if keepdims else found


@as_one_op
def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> ndarray:
    axes = as_axes(axis, (x := operand(x)).ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError("improper number of dimensions to norm")
    found = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(found, axes) if keepdims else found


def cond(x: Any, p: Any = None) -> ndarray:
    if p in (None, 2, -2):
        values = svdvals(x)
        found = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        found = matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    is_singular = elementwise.isnan(found) & ~reductions.any(elementwise.isnan(x), (-2, -1))
    return where(is_singular, math.inf, found)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> ndarray:
    return products.cross(x1, x2, axis=axis)


def outer(x1: Any, x2: Any, /) -> ndarray:
    if operand(x1).ndim != 1 or operand(x2).ndim != 1:
        raise ShapeError("input arrays must be one-dimensional")
    return products.outer(x1, x2)


def diagonal(x: Any, /, *, offset: int = 0) -> ndarray:
    return indexing.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> ndarray:
    return products.trace(x, offset, -2, -1, dtype)
