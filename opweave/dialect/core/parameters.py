"""How an op's annotations say which parameters are operands, and how the rest are checked.

`Value` and `Scalar` mark a tensor operand, `BufferValue` a buffer, `Sequence[Value]` any number
of operands and `Block` a region. Every other parameter is an attribute, and is converted by its
annotation, whether it comes from a user or from parsed IR.
"""

import enum
import inspect
import numbers
import operator
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from opweave import dims
from opweave.devices import DeviceRef
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.scalar import Scalar
from opweave.dialect.core.types import BufferType, Shape
from opweave.dtypes import DType, as_dtype
from opweave.errors import ArgumentError, OpweaveError, ShapeError

Converter: TypeAlias = Callable[[Any, int], Any]  # Takes the value and the first operand's rank.


def normalize_axis(axis: Any, rank: int) -> int:
    """An axis counted from the front."""
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ArgumentError(f"an axis is an integer, not {axis!r}")
    if not -rank <= int(axis) < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def _distinct_axes(axes: Any, rank: int) -> tuple[int, ...]:
    listed = axes if isinstance(axes, Sequence | np.ndarray) else [axes]
    found = tuple(normalize_axis(axis, rank) for axis in listed)
    if len(set(found)) < len(found):
        raise ShapeError(f"an axis is repeated in {list(listed)}")
    return found


def _axis_set(axes: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank) if axes is None else sorted(_distinct_axes(axes, rank)))


def _instance(kind: Any, convert: Callable[[Any], Any]) -> Converter:
    def check(value: Any, rank: int) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return convert(value)

    return check


def _number(value: Any) -> float:
    is_whole = isinstance(value, numbers.Integral | np.bool_)
    return int(value) if is_whole and -(2**63) <= int(value) < 2**64 else float(value)


def _each(convert: Converter) -> Converter:
    return lambda values, rank: tuple(convert(value, rank) for value in values)


BufferValue = Annotated[Value, "buffer"]
AnyValue = Annotated[Value, "any"]  # A tensor or a buffer.
Axis = Annotated[int, normalize_axis]
AxisOrder = Annotated[Sequence[int], _distinct_axes]
Axes = Annotated[Any, _axis_set]  # An axis, several, or None for all; the op sees a sorted tuple.
DimParameter = Annotated[int | dims.Dim, lambda size, rank: dims.as_size(size)]
Number = Annotated[float, _instance(numbers.Real | np.bool_, _number)]  # Integers stay exact.

_CONVERTERS: dict[Any, Converter] = {
    int: lambda value, rank: operator.index(value),
    float: _instance(numbers.Real, float),
    bool: _instance(int | np.bool_, bool),
    str: _instance(str, str),
    Shape: lambda shape, rank: Shape(shape),
    DType: lambda dtype, rank: as_dtype(dtype),
    DeviceRef: lambda device, rank: DeviceRef.from_device(device),
    BufferType: _instance(BufferType, lambda kind: kind._placed(scope.device)),
    Any: lambda value, rank: value,
}


def _converter(hint: Any) -> Converter:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return typing.cast(Converter, arguments[1])
    if origin is Sequence:
        return _each(_converter(arguments[0]))
    if origin is Literal:
        return lambda value, rank: arguments[arguments.index(value)]
    if isinstance(hint, type) and issubclass(hint, enum.Enum) and hint is not DType:
        return lambda value, rank: hint(value)
    return _CONVERTERS.get(hint) or _instance(hint, lambda value: value)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if origin is Sequence:
        return f"a sequence, each {_describe(arguments[0])}"
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return f"one of {', '.join(map(str, hint))}"
    return _describe(arguments[0]) if origin is Annotated else f"of type {hint.__name__}"


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Literal["tensor", "buffer", "any", "region", "attribute"]
    hint: Any
    default: Any
    optional: bool
    many: bool
    converter: Converter

    @property
    def is_operand(self) -> bool:
        return self.role in ("tensor", "buffer", "any")

    def convert(self, value: Any, rank: int) -> Any:
        if value is None and self.optional:
            return None
        try:
            return self.converter(value, rank)
        except OpweaveError:
            raise
        except (OverflowError, TypeError, ValueError):
            expected = _describe(self.hint)
            raise ArgumentError(f"{self.name} must be {expected}, not {value!r}") from None


_ROLES: dict[Any, Any] = {
    Value: "tensor",
    Scalar: "tensor",
    BufferValue: "buffer",
    AnyValue: "any",
    Block: "region",
}


def check_positional(parameters: Sequence[Parameter], args: Sequence[Any]) -> None:
    """Refuses a flag in the place of a number or the reverse, as in `argsort(x, 0)`.

    Other libraries order their parameters differently, and Python takes one for the other.
    """
    for parameter, value in zip(parameters, args, strict=False):
        if isinstance(value, numbers.Integral) and parameter.hint in (bool, int, float):
            if isinstance(value, bool) != (parameter.hint is bool):
                kind = "True or False" if parameter.hint is bool else "a number"
                raise ArgumentError(
                    f"this argument is {parameter.name}, which is {kind}, not {value!r}",
                    "Pass options by keyword.",
                )


def parameters_of(signature: inspect.Signature) -> list[Parameter]:
    found = []
    for name, parameter in signature.parameters.items():
        hint = parameter.annotation
        optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
        if optional:
            (hint,) = (option for option in typing.get_args(hint) if option is not type(None))
        many = typing.get_origin(hint) is Sequence and typing.get_args(hint)[0] in _ROLES
        role = _ROLES.get(typing.get_args(hint)[0] if many else hint, "attribute")
        converter = _converter(hint if role == "attribute" else Any)
        found.append(Parameter(name, role, hint, parameter.default, optional, many, converter))
    return found
