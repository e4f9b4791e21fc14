"""Refusals of IR that opweave cannot compile, each at the place of an op."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from opweave.dialect.mlir import ir
from opweave.errors import IRError

UNNAMED = "-"  # What MLIR calls text that it was given as a string.
# The dialects of the target stage, which upstream passes convert.
_LOW_LEVEL = "arith builtin cf func gpu index llvm math memref nvvm scf spirv ub vector".split()


class Place(NamedTuple):
    file: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return ":".join(str(part) for part in self if part)


def place_of(location: Any, default: Place) -> Place:
    """The first line that an MLIR location names."""
    if isinstance(location, ir.FileLineColLoc):
        file = default.file if location.filename == UNNAMED else location.filename
        return Place(file, location.start_line or default.line, location.start_col)
    if isinstance(location, ir.NameLoc):
        return place_of(location.child_loc, default)
    if isinstance(location, ir.CallSiteLoc):
        return place_of(location.callee, place_of(location.caller, default))
    if isinstance(location, ir.FusedLoc):
        for part in reversed(location.locations):
            default = place_of(part, default)
    return default


def _place(op: Any) -> Place:
    """That of the op, or else of the nearest op around it that has one."""
    parent = op.operation.parent
    return place_of(op.location, Place(UNNAMED, 1) if parent is None else _place(parent))


def placed(op: Any, message: str) -> str:
    file, line, column = _place(op)
    return f"{file}:{line}:{column}: error: {message}"


def ops_in(op: Any) -> Iterator[Any]:
    """The ops inside `op` at any depth, in the order of the text."""
    for inner in (x.operation for region in op.regions for block in region for x in block):
        yield inner
        yield from ops_in(inner)


def _dialect(op: Any) -> str:
    return str(op.name).partition(".")[0]


def _has_tensors(op: Any) -> bool:
    types = [value.type for value in (*op.operands, *op.results)]
    if op.name == "func.func":
        signature = op.attributes["function_type"].value
        types += [*signature.inputs, *signature.results]
    return any(
        isinstance(x, ir.RankedTensorType | ir.UnrankedTensorType | ir.DynamicType) for x in types
    )


def culprit(op: Any) -> Any:
    """The op of another dialect that best shows what `op` is, or else `op` itself."""

    def rank(inner: Any) -> tuple[bool, bool]:
        return _dialect(inner) in (*_LOW_LEVEL, "tensor"), not _has_tensors(inner)

    others = (x for x in ops_in(op) if _dialect(x) != "ow" and x.name != "func.return")
    return min(others, key=rank, default=op.operation)


def _is_high_level(op: Any) -> bool:
    return _dialect(op) not in _LOW_LEVEL or _has_tensors(op)


def is_low_level(op: Any) -> bool:
    """Whether it is code on scalars, vectors and memory, as at the target stage."""
    return not any(map(_is_high_level, [op.operation, *ops_in(op)]))


def require_low_level(module: Any, doing: str) -> None:
    for op in (op.operation for op in module.body.operations if not is_low_level(op)):
        found = next(filter(_is_high_level, ops_in(op)), op)
        raise IRError(placed(found, f"{doing} takes no tensors, so it cannot convert {found.name}"))


def require_converted(module: Any, doing: str, kept: Collection[str]) -> None:
    """Refuses what a conversion has left. `kept` has the dialects and the ops that it makes."""
    for op in ops_in(module.operation):
        if op.name not in kept and _dialect(op) not in kept:
            raise IRError(placed(op, f"{doing} cannot convert {op.name}"))
