"""Random numbers from keys, with the signatures of `jax.random`. A key is one int64.

The same key gives the same numbers, eagerly and in a graph. They are not JAX's numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.dsl import DType, Value, ops
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.numpy import linalg, special
from opweave.numpy.arguments import (
    FLOAT,
    INT,
    as_axis,
    as_dtype,
    as_shape,
    broadcast_shapes,
    operand,
)
from opweave.numpy.arrays import ndarray
from opweave.numpy.creation import positions
from opweave.numpy.data_types import cast, finfo
from opweave.numpy.eager import run
from opweave.numpy.elementwise import clip, log, where
from opweave.numpy.indexing import take
from opweave.numpy.products import matvec
from opweave.numpy.reductions import argmax, cumsum
from opweave.numpy.sorting import argsort, searchsorted
from opweave.numpy.views import broadcast_to, moveaxis, reshaped

__all__ = [
    "PRNGKey", "bernoulli", "bits", "categorical", "choice", "exponential", "fold_in", "gumbel",
    "key", "laplace", "multivariate_normal", "normal", "permutation", "randint", "split",
    "truncated_normal", "uniform",
]  # fmt: skip

_WORD = np.dtype(np.uint64)


def _as_key(key: Any) -> ndarray:
    if (found := operand(key)).ndim or found.dtype.kind not in "iu":
        raise DTypeError(
            f"a key is one integer, not {found.dtype} of shape {found.shape}",
            "Make one with random.key, and map over several with vmap.",
        )
    return cast(found, INT)


def key(seed: Any) -> ndarray:
    """The key for an integer."""
    return fold_in(-1, seed)


PRNGKey = key


def fold_in(key: Any, data: Any) -> ndarray:
    """A key that is independent of `key`, and differs for each integer `data`."""
    return run(ops.fold_in, _as_key(key), _as_key(data))


def split(key: Any, num: Any = 2) -> ndarray:
    """An array of new keys. They differ from those that `fold_in` gives for small numbers."""
    shape = as_shape(num)
    return reshaped(run(ops.fold_in, _as_key(key), positions(math.prod(shape)) + 2**62), shape)


def _drawn(op: Callable[..., Value], key: Any, shape: Any, dtype: Any) -> ndarray:
    sizes, wanted = as_shape(shape), DType.from_numpy(as_dtype(dtype))
    return reshaped(
        run(lambda key, n: op(key, [n], wanted), _as_key(key), sizes=[math.prod(sizes)]), sizes
    )


def bits(key: Any, shape: Any = (), dtype: Any = np.uint32) -> ndarray:
    return _drawn(ops.random_bits, key, shape, dtype)


def uniform(
    key: Any, shape: Any = (), dtype: Any = FLOAT, minval: Any = 0.0, maxval: Any = 1.0
) -> ndarray:
    fraction = _drawn(ops.random_uniform, key, shape, dtype)
    low, high = cast(minval, fraction.dtype), cast(maxval, fraction.dtype)
    return broadcast_to(low + fraction * (high - low), shape)


def normal(key: Any, shape: Any = (), dtype: Any = FLOAT) -> ndarray:
    return _drawn(ops.random_normal, key, shape, dtype)


def _open_uniform(key: Any, shape: Any, dtype: Any) -> ndarray:
    """Neither 0 nor 1."""
    return _drawn(ops.random_uniform, key, shape, dtype) + finfo(dtype).eps / 2


def exponential(key: Any, shape: Any = (), dtype: Any = FLOAT) -> ndarray:
    return -log(_open_uniform(key, shape, dtype))


def gumbel(key: Any, shape: Any = (), dtype: Any = FLOAT) -> ndarray:
    return -log(exponential(key, shape, dtype))


def laplace(key: Any, shape: Any = (), dtype: Any = FLOAT) -> ndarray:
    twice = 2 * _open_uniform(key, shape, dtype)
    return where(twice < 1, log(twice), -log(2 - twice))


def truncated_normal(
    key: Any, lower: Any, upper: Any, shape: Any = None, dtype: Any = FLOAT
) -> ndarray:
    low, high = cast(lower, FLOAT), cast(upper, FLOAT)
    shape = broadcast_shapes(low.shape, high.shape) if shape is None else shape
    first, last = (special.erf(end / math.sqrt(2)) for end in (low, high))
    found = math.sqrt(2) * special.erfinv(first + _open_uniform(key, shape, FLOAT) * (last - first))
    return cast(clip(found, low, high), as_dtype(dtype))


def multivariate_normal(
    key: Any, mean: Any, cov: Any, shape: Any = None, dtype: Any = None
) -> ndarray:
    center, factor = operand(mean), linalg.cholesky(cov)
    batch = (
        broadcast_shapes(center.shape[:-1], factor.shape[:-2]) if shape is None else as_shape(shape)
    )
    noise = normal(key, (*batch, factor.shape[-1]), factor.dtype)
    found = center + matvec(factor, noise)
    return found if dtype is None else cast(found, as_dtype(dtype))


def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = INT) -> ndarray:
    """From `minval` up to but without `maxval`. As in JAX, an empty range gives `minval`."""
    low, high = cast(minval, INT), cast(maxval, INT)
    span = cast(where(high > low, high - low, 1), _WORD)
    return cast(
        broadcast_to(low + cast(bits(key, shape, _WORD) % span, INT), shape), as_dtype(dtype)
    )


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> ndarray:
    return uniform(key, operand(p).shape if shape is None else shape) < operand(p)


def categorical(key: Any, logits: Any, axis: int = -1, shape: Any = None) -> ndarray:
    scores = moveaxis(logits, axis, -1)
    batch = scores.shape[:-1] if shape is None else as_shape(shape)
    return argmax(scores + gumbel(key, (*batch, scores.shape[-1])), -1)


def _population(x: Any) -> ndarray:
    return operand(x) if operand(x).ndim else positions(x)


def permutation(key: Any, x: Any, axis: int = 0) -> ndarray:
    """A shuffle along an axis. An integer stands for `arange` of it."""
    axis = as_axis(axis, (x := _population(x)).ndim)
    return take(x, argsort(bits(key, x.shape[axis], _WORD)), axis)


def choice(
    key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None, axis: int = 0
) -> ndarray:
    sizes, axis = as_shape(shape), as_axis(axis, (x := _population(a)).ndim)
    count, wanted = x.shape[axis], math.prod(sizes)
    if p is not None and operand(p).shape != (count,):
        raise ShapeError(f"p must have the shape {(count,)}, not {operand(p).shape}")
    if wanted > count and not (replace and count):
        raise ArgumentError(f"cannot take {wanted} samples of {count}")
    if not replace:
        waits = exponential(key, count)
        chosen = reshaped(argsort(waits if p is None else waits / p)[:wanted], sizes)
    elif p is None:
        chosen = randint(key, sizes, 0, count)
    else:
        totals = cumsum(cast(p, FLOAT))
        chosen = searchsorted(totals, totals[-1] * _open_uniform(key, sizes, FLOAT))
    return take(x, chosen, axis)
