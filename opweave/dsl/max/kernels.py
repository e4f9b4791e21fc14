"""The kernels that MAX has built in, and that its layers call by name through `ops.custom`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import assert_same_device
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dialect.ops.nn.normalization import row_weight
from opweave.dsl.max.constants import contents
from opweave.dtypes import INTEGERS
from opweave.errors import ArgumentError, DeviceError, DTypeError, ShapeError


def _scalar(x: Value, name: str) -> Any:
    """A Python number if `x` is a constant. MAX keeps it on the host, wherever the kernel runs."""
    promotion.check_rank(x, 0, name)
    known = contents(x)
    return promotion.moved(x, scope.device) if known is None else known.item()


def _unit(x: Value, epsilon: Value) -> Value:
    """Our norms take `epsilon` as an attribute, so one that is traced needs their formula."""
    return x * ops.rsqrt(ops.mean(x * x) + convert(epsilon, x.dtype))


def rms_norm(
    x: Value,
    weight: Value,
    epsilon: Value,
    weight_offset: Value,
    *,
    multiply_before_cast: bool = True,
) -> Value:
    """Rows at a root mean square of 1, times `weight + weight_offset`.

    Without `multiply_before_cast`, both factors are first rounded to the dtype of `x`.
    """
    assert_same_device(x, weight)
    small, offset = _scalar(epsilon, "epsilon"), _scalar(weight_offset, "weight_offset")
    scale = row_weight(x, weight, "weight")
    if isinstance(offset, Value):
        scale = scale + convert(offset, scale.dtype)
    elif offset:
        scale = scale + offset

    def scaled(by: Value) -> Value:
        if isinstance(small, Value):
            return convert(_unit(widen(x), small) * by, x.dtype)
        return ops.rms_norm(x, by, small)

    if multiply_before_cast or not x.dtype.is_half():
        return scaled(scale)
    return scaled(ops.ones_like(scale)) * convert(scale, x.dtype)


def group_norm(x: Value, gamma: Value, beta: Value, epsilon: Value, num_groups: Value) -> Value:
    """`ops.group_norm`, with the channels on axis 1."""
    promotion.check_dtype(num_groups, INTEGERS, "num_groups")
    small, groups = _scalar(epsilon, "epsilon"), _scalar(num_groups, "num_groups")
    if isinstance(small, Value) or isinstance(groups, Value):
        raise ArgumentError(
            "group_norm needs constants for epsilon and num_groups", "Make them with ops.constant."
        )
    return ops.group_norm(x, groups, gamma, beta, small, axis=1)


BUILT_IN: dict[str, Callable[..., Value]] = {"rms_norm": rms_norm, "group_norm": group_norm}


def call_built_in(
    name: str, operands: Sequence[Value], types: Sequence[TensorType], parameters: Mapping[str, Any]
) -> list[Value]:
    """Emits a kernel's ops, and checks that they give what the caller declared."""
    kernel = BUILT_IN[name]
    try:
        inspect.signature(kernel).bind(*operands, **parameters)
    except TypeError as error:
        raise ArgumentError(f"MAX's {name} cannot take these arguments: {error}") from None
    if (device := operands[0].device) != scope.device:
        raise DeviceError(f"{name} runs on {scope.device}, but its input is on {device}")
    result = kernel(*operands, **parameters)
    if [*types] != [result.type]:
        is_dtype = [type_.shape for type_ in types] == [result.shape]
        raise (DTypeError if is_dtype else ShapeError)(
            f"{name} gives one {result.type}, but out_types is {[*types]}"
        )
    return [result]
