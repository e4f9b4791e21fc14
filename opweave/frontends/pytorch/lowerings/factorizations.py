"""Cholesky, LU, QR, eigenvalues and singular values, and the determinant and pseudo-inverse."""

import operator
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opweave.dsl import DType, Value, ops
from opweave.frontends.pytorch import linalg_errors
from opweave.frontends.pytorch.lowerings.matrices import (
    adjoint,
    diagonal,
    first_zero,
    identity,
    permutation_of,
    square,
    turned,
)
from opweave.frontends.pytorch.lowerings.registry import Call, aten, lowers
from opweave.frontends.pytorch.lowerings.shaping import as_dtype
from opweave.frontends.pytorch.reports import UnsupportedError
from opweave.frontends.pytorch.sizes import maximum
from opweave.frontends.shared.shapes import aligned, narrow, positions


def _has_failed(factor: Value) -> Value:
    """For each matrix, with its two axes kept."""
    corner = narrow(narrow(factor, -1, 0, 1), -2, 0, 1)
    return corner != corner


def _first_bad_minor(a: Value, fails: Value) -> Value:
    """Its order, or 0. The search bisects, and takes no step if every matrix has a factor."""
    n = a.shape[-1]
    reach = ops.max(positions(n, 0, 2), positions(n, 1, 2))

    def is_open(good: Value, bad: Value) -> Value:
        return ops.reshape(ops.max(bad - good > 1, axis=[*range(a.rank)]), [])

    def halved(good: Value, bad: Value) -> list[Value]:
        middle = (good + bad) >> 1
        minor = ops.where(reach < middle, a, identity(a.shape, a.dtype))
        is_bad = _has_failed(ops.cholesky(minor))
        return [ops.where(is_bad, good, middle), ops.where(is_bad, middle, bad)]

    state = [ops.full(fails.shape, 0, DType.int64), as_dtype(fails, DType.int64) * n]
    return ops.while_loop(state, is_open, halved)[1]


def _reads_info(call: Call) -> bool:
    """Whether more is asked of `info` than a check asks, which is if it is 0."""
    infos = (x for x in call.node.users if x.target is not operator.getitem or x.args[1] == 1)
    return any(user.target is not linalg_errors.CHECK for info in infos for user in info.users)


def _cholesky(a: Value, upper: bool) -> tuple[Value, Value]:
    """The factor, and whether it has failed."""
    factor = ops.cholesky(adjoint(a) if upper else a)
    return adjoint(factor) if upper else factor, _has_failed(factor)


@lowers(aten.linalg_cholesky_ex, takes_complex=True)
def _cholesky_ex(call: Call, a: Value, upper: bool = False, check_errors: bool = False) -> Any:
    if 0 in a.shape:
        return None
    factor, fails = _cholesky(a := square(a), upper)
    if check_errors:
        linalg_errors.check(~fails, "linalg.cholesky_ex")
    if check_errors or not _reads_info(call):
        return factor, fails
    return factor, _first_bad_minor(adjoint(a) if upper else a, fails)


@lowers(*[aten.cholesky] if hasattr(aten, "cholesky") else [], takes_complex=True)
def _checked_cholesky(call: Call, a: Value, upper: bool = False) -> Value | None:
    if 0 in a.shape:
        return None
    factor, fails = _cholesky(square(a), upper)
    linalg_errors.check(~fails, "cholesky")
    return factor


def _pivoted(a: Value, pivot: bool) -> tuple[Value, Value, Value]:
    if not pivot:
        raise UnsupportedError("it has no lowering without pivoting")
    return ops.lu(a)


@lowers(aten.linalg_lu_factor_ex, takes_complex=True)
def _lu_factor(call: Call, a: Value, pivot: bool = True, check_errors: bool = False) -> Any:
    packed, pivots, _ = _pivoted(a, pivot)
    if 0 in a.shape:
        return None
    info = first_zero(packed, pivots.shape[-1])
    if check_errors:
        linalg_errors.check(info == 0, "torch.linalg.lu_factor_ex")
    return packed, pivots + 1, info


def _permutation_matrix(order: Value) -> Value:
    return positions(order.shape[-1], 0, 2) == ops.unsqueeze(order, -2)


def _triangles(call: Call, packed: Value) -> list[Value]:
    count = call.tracer.shape(call.examples[1])[-1]
    lower = ops.tril(narrow(packed, -1, 0, count), -1)
    return [lower + identity(lower.shape, lower.dtype), ops.triu(narrow(packed, -2, 0, count))]


@lowers(aten.linalg_lu, takes_complex=True)
def _lu(call: Call, a: Value, pivot: bool = True) -> list[Value]:
    packed, _, order = _pivoted(a, pivot)
    return [_permutation_matrix(order), *_triangles(call, packed)]


@lowers(aten.lu_unpack, takes_complex=True)
def _lu_unpack(
    call: Call, packed: Value, pivots: Value, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[Value | None]:
    return [
        _permutation_matrix(permutation_of(pivots, packed.shape[-2])) if unpack_pivots else None,
        *(_triangles(call, packed) if unpack_data else (None, None)),
    ]


def _is_contiguous(example: Any) -> bool:
    """PyTorch has guarded on it wherever it matters, so the example's answer holds."""
    shape, strides = ([*map(optimization_hint, each)] for each in (example.shape, example.stride()))
    return bool(torch.empty_strided(shape, strides, device="meta").is_contiguous())


def _determinant_parts(call: Call, a: Value) -> tuple[Value, Value, Value]:
    """The factors of the determinant, and the LU and pivots that its backward pass reads.

    That pass takes them for those of the transpose, if the matrix is real and contiguous.
    """
    is_turned = not a.dtype.is_complex() and _is_contiguous(call.argument(0))
    packed, pivots, _ = ops.lu(square(turned(a) if is_turned else a))
    factors = diagonal(packed, count := pivots.shape[-1])
    return ops.where(pivots == positions(count), factors, -factors), packed, pivots + 1


@lowers(aten._linalg_det, takes_complex=True)
def _det(call: Call, a: Value) -> list[Value | None]:
    if 0 in a.shape:
        return [call.fitted(1), None, None]
    factors, *saved = _determinant_parts(call, a)
    return [ops.prod(factors, -1), *saved]


@lowers(aten._linalg_slogdet, takes_complex=True)
def _slogdet(call: Call, a: Value) -> list[Value | None]:
    if 0 in a.shape:
        return [call.fitted(1), None, None, None]
    factors, *saved = _determinant_parts(call, a)
    signs = ops.sign(factors if a.dtype.is_complex() else ops.where(factors != factors, 0, factors))
    return [ops.prod(signs, -1), ops.sum(ops.log(ops.abs(factors)), -1), *saved]


@lowers(aten.linalg_qr, takes_complex=True)
def _qr(call: Call, a: Value, mode: str = "reduced") -> list[Value | None]:
    if 0 in a.shape:
        return [identity(call.shape, a.dtype) if mode == "complete" else None, None]
    q, r = ops.qr(a, "complete" if mode == "complete" else "reduced")
    return [None if mode == "r" else q, r]


def _checked_eigh(a: Value) -> tuple[Value, Value]:
    values, vectors = ops.eigh(square(a))
    linalg_errors.check(values == values, "linalg.eigh")
    return values, vectors


def _checked_svd(a: Value, full_matrices: bool) -> tuple[Value, Value, Value]:
    """An infinity gives NaN, but only a NaN is always an error in eager mode."""
    linalg_errors.check(a == a, "linalg.svd")
    return ops.svd(a, full_matrices)


@lowers(aten._linalg_eigh, takes_complex=True)
def _eigh(call: Call, a: Value, triangle: str = "L", compute_v: bool = True) -> Any:
    if 0 in a.shape:
        return None
    values, vectors = _checked_eigh(adjoint(a) if triangle.upper() == "U" else a)
    return values, vectors if compute_v else None


@lowers(aten._linalg_svd, takes_complex=True)
def _svd(
    call: Call, a: Value, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None
) -> list[Value | None]:
    if driver is not None:
        raise UnsupportedError("it has no lowering for a driver of cuSOLVER")
    if 0 in a.shape:
        shapes = map(call.tracer.shape, call.examples[::2])
        u, vh = (identity(shape, a.dtype) if compute_uv else None for shape in shapes)
        return [u, None, vh]
    u, values, vh = _checked_svd(a, full_matrices and compute_uv)
    return [u, values, vh] if compute_uv else [None, values, None]


def _cutoff(a: Value, sizes: Value, atol: Value | None, rtol: Value | None) -> Value:
    """For each matrix, the size up to which a singular value counts as zero."""

    def for_each(tolerance: Any) -> Value:
        return ops.unsqueeze(aligned(as_dtype(tolerance, sizes.dtype), a.shape[:-2]), -1)

    least = for_each(0 if atol is None else atol)
    usual = for_each(maximum(*a.shape[-2:])) * float(np.finfo(a.dtype.to_numpy()).eps)
    share = ops.where(least > 0, 0, usual) if rtol is None else for_each(rtol)
    return ops.max(least, share * ops.max(sizes, axis=-1))


@lowers(aten.linalg_pinv.atol_rtol_tensor, takes_complex=True)
def _pinv(
    call: Call,
    a: Value,
    atol: Value | None = None,
    rtol: Value | None = None,
    hermitian: bool = False,
) -> Value | None:
    if 0 in a.shape:
        return None
    if any(x is not None and x.rank > a.rank - 2 for x in (atol, rtol)):
        raise UnsupportedError("it has no lowering for tolerances with more axes than the batch")
    if hermitian:
        values, u = _checked_eigh(a)
        vh = adjoint(u)
    else:
        u, values, vh = _checked_svd(a, full_matrices=False)
    sizes = ops.abs(values)
    inverses = ops.where(sizes > _cutoff(a, sizes, atol, rtol), 1 / values, 0)
    return (adjoint(vh) * ops.unsqueeze(inverses, -2)) @ adjoint(u)
