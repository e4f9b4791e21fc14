"""Patterns of ops, which `passes.match` looks for, and constants seen through views."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from opweave.dialect.core.nodes import OpKind, Value, op_method


@dataclass(frozen=True, eq=False)
class Pattern:
    """An op with patterns or numbers for its arguments. Without an op, it stands for anything."""

    definition: OpKind | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    __add__, __radd__ = op_method("add"), op_method("add", True)
    __sub__, __rsub__ = op_method("sub"), op_method("sub", True)
    __mul__, __rmul__ = op_method("mul"), op_method("mul", True)
    __truediv__, __rtruediv__ = op_method("div"), op_method("div", True)
    __pow__, __rpow__ = op_method("pow"), op_method("pow", True)
    __gt__, __lt__ = op_method("greater"), op_method("greater", True)
    __ge__, __le__ = op_method("greater_equal"), op_method("greater_equal", True)
    __matmul__, __neg__, __abs__ = op_method("matmul"), op_method("negate"), op_method("abs")


def splat_value(x: Value) -> Any:
    """The number in every element of `x`, if it is a constant that has just one."""
    while x.op and x.op.definition.keeps_splats:
        x = x.op.operands[0]
    if not x.op or x.op.definition.name != "constant" or not (array := x.op.value).size:
        return None
    return array.item(0) if array.tobytes() == array.flat[:1].tobytes() * array.size else None
