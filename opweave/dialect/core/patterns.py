"""Patterns of ops, which `passes.match` looks for, and constants seen through views."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opweave.dialect.core.nodes import OpKind, Value, library


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    return lambda *args: getattr(library, name)(*(args[::-1] if swap else args))


@dataclass(frozen=True, eq=False)
class Pattern:
    """An op with patterns or numbers for its arguments. Without an op, it stands for anything."""

    definition: OpKind | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __gt__, __lt__ = _operator("greater"), _operator("greater", True)
    __ge__, __le__ = _operator("greater_equal"), _operator("greater_equal", True)
    __matmul__, __neg__, __abs__ = _operator("matmul"), _operator("negate"), _operator("abs")


def splat_value(x: Value) -> Any:
    """The number in every element of `x`, if it is a constant that has just one."""
    while x.op and x.op.definition.keeps_splats:
        x = x.op.operands[0]
    if not x.op or x.op.definition.name != "constant" or not (array := x.op.value).size:
        return None
    return array.item(0) if array.tobytes() == array.flat[:1].tobytes() * array.size else None
