"""MAX's `ShardingStrategy`: which part of a weight each device takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import normalize_axis
from opweave.errors import ArgumentError, ShapeError

Cut = Callable[[Any, int, int], Value]  # Takes the weight, a device's position and their count.


@functools.cache  # So that strategies that are made alike are equal.
def _along(axis: int, stacked: int = 1, heads: int | None = None, width: int = 1) -> Cut:
    """Deals out each of the `stacked` parts of an axis, in whole heads of `width` if it has any."""

    def cut(weight: Any, index: int, count: int) -> Value:
        x = promotion.as_value(weight)
        at = normalize_axis(axis, x.rank)
        length, rest = divmod(int(x.shape[at]), stacked)
        units = length if heads is None else heads
        if rest or units * width != length:
            parts = f"{stacked} equal parts" if heads is None else f"{stacked} x {heads} x {width}"
            raise ShapeError(f"the axis {axis} of {x.type} does not divide into {parts}")
        # The first devices take one more, if the units do not divide evenly.
        start, stop = (
            width * (i * (units // count) + min(i, units % count)) for i in (index, index + 1)
        )
        spans = (slice(i * length + start, i * length + stop) for i in range(stacked))
        return ops.concat([x[(*[slice(None)] * at, span)] for span in spans], at)

    return cut


def _whole(weight: Any, index: int, count: int) -> Value:
    return promotion.as_value(weight)


def _left_to_layers(weight: Any, index: int, count: int) -> Value:
    raise ArgumentError(
        "this strategy is for a layer, and does not say how to cut one weight",
        "Give the weight another, such as ShardingStrategy.rowwise.",
    )


def _is(kind: str) -> property:
    return property(lambda strategy: strategy.kind == kind)


@dataclass(frozen=True)
class ShardingStrategy:
    """`shard(weight, i, num_devices)` gives the part of the device at position `i`."""

    num_devices: int
    shard: Cut
    kind: str = field(default="custom", kw_only=True)

    is_replicate, is_rowwise, is_colwise = _is("replicate"), _is("rowwise"), _is("columnwise")
    is_head_aware_colwise, is_stacked_qkv = _is("head_aware_columnwise"), _is("stacked_qkv")
    is_tensor_parallel, is_expert_parallel = _is("tensor_parallel"), _is("expert_parallel")
    is_gate_up = _is("gate_up")

    def __call__(self, weight: Any, i: int) -> Value:
        return self.shard(weight, i, self.num_devices)

    @classmethod
    def replicate(cls, num_devices: int) -> ShardingStrategy:
        return cls(num_devices, _whole, kind="replicate")

    @classmethod
    def rowwise(cls, num_devices: int) -> ShardingStrategy:
        return cls(num_devices, _along(0), kind="rowwise")

    @classmethod
    def columnwise(cls, num_devices: int) -> ShardingStrategy:
        return cls(num_devices, _along(1), kind="columnwise")

    @classmethod
    def axiswise(cls, axis: int, num_devices: int) -> ShardingStrategy:
        return cls(num_devices, _along(axis), kind="axiswise")

    @classmethod
    def head_aware_columnwise(
        cls, num_devices: int, num_heads: int, head_dim: int
    ) -> ShardingStrategy:
        return cls(num_devices, _along(1, 1, num_heads, head_dim), kind="head_aware_columnwise")

    @classmethod
    def stacked_qkv(cls, num_devices: int, num_heads: int, head_dim: int) -> ShardingStrategy:
        return cls(num_devices, _along(0, 3, num_heads, head_dim), kind="stacked_qkv")

    @classmethod
    def gate_up(cls, num_devices: int, axis: int = 2) -> ShardingStrategy:
        return cls(num_devices, _along(axis, 2), kind="gate_up")

    @classmethod
    def tensor_parallel(cls, num_devices: int) -> ShardingStrategy:
        return cls(num_devices, _left_to_layers, kind="tensor_parallel")

    @classmethod
    def expert_parallel(cls, num_devices: int) -> ShardingStrategy:
        return cls(num_devices, _left_to_layers, kind="expert_parallel")
