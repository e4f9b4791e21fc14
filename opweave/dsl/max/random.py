"""MAX's `ops.random`: draws that take their keys from a seed which the graph has set."""

from dataclasses import dataclass
from typing import Any

from opweave.devices import CPU
from opweave.dialect import ops
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import named
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dtypes import INTEGERS, DType, compute_dtype
from opweave.errors import ArgumentError, TraceError

__all__ = ["SeedType", "gaussian", "normal", "set_seed", "uniform"]

SeedType = TensorType(DType.int64, [], CPU)


class _NoSeedError(TraceError, RuntimeError):
    """MAX raises a `RuntimeError` for it."""


@dataclass
class _Seed:
    value: Value
    block: Block  # It holds until the graph, branch or loop body that set it ends.
    draws: int = 0


def _scalar(x: Any, dtype: DType, name: str) -> Value:
    value = promotion.as_value(x, dtype)
    promotion.check_rank(value, 0, name)
    return promotion.moved(convert(value, dtype), scope.device)


def _placed(like: TensorType) -> Any:
    """A context in which ops go to the device of `like`."""
    if not isinstance(like, TensorType):
        raise ArgumentError(
            f"like must be a TensorType, not {like!r}", "For a tensor, pass x.type."
        )
    return graph.changed(device=like._placed(scope.device).device)


def _next_key() -> Value:
    """Hashes the seed with the draw's number, so that seeds 0 and 1 have no draw in common."""
    seeds = scope.recorder.seeds if scope.recorder else []
    seed = next((x for x in reversed(seeds) if x.block in scope.blocks), None)
    if seed is None:
        raise _NoSeedError("no seed is set in this graph", "Call ops.random.set_seed first.")
    seed.draws += 1
    return ops.fold_in(promotion.moved(seed.value, scope.device), seed.draws)


def set_seed(seed: Any = 0) -> None:
    """Seeds the draws that follow. For new numbers in each run, pass an input of `SeedType`."""
    with named("random.set_seed"):
        block, value = graph.current_block(), promotion.as_value(seed, DType.int64)
        promotion.check_dtype(value, INTEGERS, "the seed")
        if scope.recorder is None:
            raise TraceError("a kernel cannot set a seed", "Use ops.random_uniform with a key.")
        scope.recorder.seeds.append(_Seed(_scalar(value, DType.int64, "the seed"), block))


def gaussian(like: TensorType, mean: Any = 0, std: Any = 1) -> Value:
    """A normally distributed tensor of the type `like`. Integers are rounded to the nearest."""
    with named("random.gaussian"), _placed(like):
        wide = compute_dtype(like.dtype) if like.dtype.is_inexact() else DType.float32
        unit = ops.random_normal(_next_key(), like.shape, wide)
        drawn = unit * _scalar(std, wide, "std") + _scalar(mean, wide, "mean")
        return convert(drawn if like.dtype.is_float() else ops.round(drawn), like.dtype)


normal = gaussian


def uniform(like: TensorType, range: tuple[Any, Any] = (0, 1)) -> Value:
    """A tensor of the type `like`, spread evenly from `range[0]` up to but without `range[1]`."""
    with named("random.uniform"), _placed(like):
        if not isinstance(range, tuple | list) or len(range) != 2:
            raise ArgumentError(f"range must be a pair of bounds, not {range!r}")
        key, dtype = _next_key(), like.dtype
        if dtype.is_integral():
            low, high = (_scalar(x, DType.int64, "a bound") for x in range)
            return convert(ops.random_int(key, like.shape, low, high), dtype)
        low, high = (_scalar(x, dtype, "a bound") for x in range)
        unit = widen(ops.random_uniform(key, like.shape, dtype))
        drawn = convert(widen(low) + unit * (widen(high) - widen(low)), dtype)
        return ops.where(drawn == high, low, drawn)  # Rounding can reach the upper bound.
