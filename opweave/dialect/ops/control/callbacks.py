"""Ops that call back into Python while the graph runs."""

import json
from collections.abc import Sequence
from typing import Any

from opweave.dialect.core.definition import composite, primitive, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import AnyValue
from opweave.dialect.core.types import TensorType, Type
from opweave.errors import ArgumentError

__all__ = ["callback", "inplace_callback", "print"]


def _check_parameters(parameters: str) -> None:
    try:
        if not isinstance(json.loads(parameters), dict):
            raise ValueError
    except ValueError:
        raise ArgumentError(f"parameters must be a JSON object, not {parameters!r}") from None


@primitive()
def callback(
    values: Sequence[Value], name: str, types: Sequence[TensorType], parameters: str = "{}"
) -> list[Type]:
    """Calls the host function registered as `name`. It is skipped if its results are unused."""
    _check_parameters(parameters)
    return list(types)


@primitive(effect="write")
def inplace_callback(
    values: Sequence[AnyValue], name: str, types: Sequence[TensorType], parameters: str = "{}"
) -> list[Type]:
    """Calls a host function that has effects, in program order. It may write to buffers."""
    _check_parameters(parameters)
    return list(types)


@composite(name="print", effect="write")
def _print(value: AnyValue | None = None, label: str = "debug_tensor", text: str = "") -> None:
    """Prints a tensor, or else `text`."""
    values = [] if value is None else [value]
    inplace_callback(values, "opweave.print", [], json.dumps({"label": label, "text": text}))


@wrapper
def print(value: Any, label: str = "debug_tensor") -> None:
    """Prints a tensor, a buffer or a string each time the graph runs, in program order."""
    if isinstance(value, str):
        _print(None, label, value)
    else:
        _print(value, label)
