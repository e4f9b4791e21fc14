"""Random ops. Each call draws one seed from PyTorch's generator, and each op hashes it."""

import math
from collections.abc import Callable
from typing import Any

from opweave.dsl import DType, Value, ops
from opweave.dtypes import real_dtype
from opweave.frontends.pytorch.lowerings.registry import Call, aten, lowers, prims
from opweave.frontends.pytorch.lowerings.scalars import limits
from opweave.frontends.pytorch.lowerings.shaping import as_dtype, wide
from opweave.frontends.pytorch.reports import UnsupportedError


def _key(call: Call, generator: Any) -> Value:
    if generator is not None:
        raise UnsupportedError("it has no lowering for a generator of its own")
    return call.tracer.key()


def _complex(call: Call, draw: Callable[..., Value], generator: Any) -> Value:
    parts = (draw(_key(call, generator), call.shape, real_dtype(call.dtype)) for _ in range(2))
    return ops.complex(*parts)


@lowers(aten.rand, aten.rand_like, takes_complex=True)
def _rand(call: Call, like: Any, generator: Any = None) -> Value:
    if call.dtype.is_complex():
        return _complex(call, ops.random_uniform, generator)
    return ops.random_uniform(_key(call, generator), call.shape, call.dtype)


@lowers(aten.randn, aten.randn_like, takes_complex=True)
def _randn(call: Call, like: Any, generator: Any = None) -> Value:
    if call.dtype.is_complex():  # The two parts share a variance of 1.
        return _complex(call, ops.random_normal, generator) * math.sqrt(0.5)
    return ops.random_normal(_key(call, generator), call.shape, wide(call.dtype))


@lowers(aten.uniform)
def _uniform(call: Call, x: Value, low: Any = 0, high: Any = 1, generator: Any = None) -> Value:
    low, high = call.computed(low), call.computed(high)
    return ops.add(low, (high - low) * call.computed(_rand(call, x, generator)))


@lowers(aten.normal_functional)
def _normal(call: Call, like: Any, mean: Any = 0, std: Any = 1, generator: Any = None) -> Value:
    return call.computed(mean) + call.computed(std) * _randn(call, like, generator)


@lowers(prims.normal)
def _prims_normal(call: Call, shape: Any, requires_grad: bool, **options: Any) -> Value:
    return _normal(call, shape, **options)


@lowers(aten.randint)
def _randint(call: Call, *args: Any, generator: Any = None) -> Value:
    low, high = (0, *args[:-1])[-2:]
    if call.dtype is not DType.int64:
        least, most = (0, 1) if call.dtype is DType.bool else limits(call.dtype)
        fits = (as_dtype(low, DType.float64) >= least) & (as_dtype(high - 1, DType.float64) <= most)
        ops.check(fits, f"the bounds of randint are out of range for {call.dtype}")
    return ops.random_int(_key(call, generator), call.shape, low, high)


lowers(aten.randint_like)(lambda call, x, *bounds, **options: _randint(call, *bounds, x, **options))


@lowers(aten.randperm)
def _randperm(call: Call, count: Any, generator: Any = None) -> Value:
    return ops.argsort(ops.random_bits(_key(call, generator), call.shape, DType.int64))


@lowers(aten.bernoulli)
def _bernoulli(call: Call, x: Value, p: Any = None, generator: Any = None) -> Value:
    draws = ops.random_uniform(_key(call, generator), call.shape, DType.float32)
    return draws < as_dtype(x if p is None else p, DType.float32)


@lowers(aten.native_dropout)
def _dropout(call: Call, x: Value, p: Any, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, ops.full(x.shape, True, DType.bool)
    kept, p = _bernoulli(call, x, 1 - p), call.computed(p)
    return call.computed(x) * ops.where(kept, 1 / (1 - p), 0), kept
