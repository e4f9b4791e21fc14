"""Tells MLIR on tensors from the low-level code of the target stage."""

from collections.abc import Collection
from typing import Any

from opweave.dialect.core.types import is_mlir_buffer
from opweave.dialect.mlir import ir
from opweave.dialect.text.locations import ops_in, refusal

# The dialects of the target stage, which upstream passes convert.
_LOW_LEVEL = (
    "arith builtin cf emitc func gpu index llvm math memref nvvm scf spirv ub vector".split()
)


def _dialect(op: Any) -> str:
    return str(op.name).partition(".")[0]


def _has_tensors(op: Any) -> bool:
    types = [value.type for value in (*op.operands, *op.results)]
    if op.name == "func.func":
        signature = op.attributes["function_type"].value
        types += [*signature.inputs, *signature.results]
    return any(
        isinstance(x, ir.RankedTensorType | ir.UnrankedTensorType) or is_mlir_buffer(x)
        for x in types
    )


def _is_high_level(op: Any) -> bool:
    return _dialect(op) not in _LOW_LEVEL or _has_tensors(op)


def is_low_level(op: Any) -> bool:
    """Whether it is code on scalars, vectors and memory, as at the target stage."""
    return not any(map(_is_high_level, [op.operation, *ops_in(op)]))


def require_low_level(module: Any, doing: str) -> None:
    for op in (op.operation for op in module.body.operations if not is_low_level(op)):
        found = next(filter(_is_high_level, ops_in(op)), op)
        raise refusal(found, f"{doing} takes no tensors, so it cannot convert {found.name}")


def require_converted(module: Any, doing: str, kept: Collection[str]) -> None:
    """Refuses what a conversion has left. `kept` has the dialects and the ops that it makes."""
    for op in ops_in(module.operation):
        if op.name not in kept and _dialect(op) not in kept:
            raise refusal(op, f"{doing} cannot convert {op.name}")
