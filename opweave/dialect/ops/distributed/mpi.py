"""The primitive that moves tensors between the processes of an MPI job.

Derivatives treat the job as one program, whose loss is the sum of every rank's.
"""

from typing import Literal

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import primitive
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import normalize_axis
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.views import move_axis, reshape
from opweave.dtypes import FLOATS, INTEGERS, DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["collective", "gather_across_ranks", "sum_across_ranks"]

Kind = Literal["allreduce", "allgather", "reducescatter", "broadcast", "reduce"]

MOST_ELEMENTS = 2**31 - 1  # MPI counts in a C int.
_SUMMABLE = [dtype for dtype in FLOATS | INTEGERS if dtype.bits >= 32]
_TRANSPOSES = {
    "allreduce": "allreduce",
    "allgather": "reducescatter",
    "reducescatter": "allgather",
    "broadcast": "reduce",
    "reduce": "broadcast",
}


@primitive(effect="communicate")
def collective(x: Value, kind: Kind, ranks: int) -> TensorType:
    """One MPI collective. Every rank runs it, in program order, even if its result is unused.

    `allgather` adds a first axis with a row from each rank, and `reducescatter` removes one.
    `broadcast` is from rank 0. `reduce` gives rank 0 the sum, and the others zeros.
    """
    if ranks < 2:
        raise ArgumentError(f"needs at least 2 ranks, not {ranks}")
    if "reduce" in kind:
        promotion.check_dtype(x, _SUMMABLE)
    if kind == "reducescatter" and x.shape[:1] != (ranks,):
        raise ShapeError(f"{x.type} needs a first axis of {ranks}, with a row for each rank")
    part = x.tensor_type.with_shape(x.shape[kind == "reducescatter" :])
    require(MOST_ELEMENTS - part.size, f"{part} has over 2**31 - 1 elements, MPI's limit")
    return part.with_shape([ranks, *part.shape]) if kind == "allgather" else part


@collective.transpose
def _(op: Op, g: Value) -> list[Value]:
    kind = _TRANSPOSES[op.kind]
    return [(_summed if "reduce" in kind else collective)(g, kind, op.ranks)]


@collective.batch
def _(op: Op, x: Value) -> Value:
    result: Value = op.again(move_axis(x, 1, 0) if op.kind == "reducescatter" else x)
    return move_axis(result, 1, 0) if op.kind == "allgather" else result


def _summed(x: Value, kind: str, ranks: int) -> Value:
    """MPI has no 16-bit floats, and some of its libraries saturate narrow integers."""
    wide = x.dtype if x.dtype.bits >= 32 else DType.float32 if x.dtype.is_float() else DType.int32
    return convert(collective(convert(x, wide), kind, ranks), x.dtype)


def sum_across_ranks(x: Value, ranks: int, axis: int | None = None) -> Value:
    """The sum of every rank's `x`, or with an axis, this rank's equal share of that sum."""
    if axis is None:
        return _summed(x, "allreduce", ranks)
    size = x.shape[axis := normalize_axis(axis, x.rank)]
    require(-(size % ranks), f"{ranks} ranks do not divide axis {axis} of {x.type}")
    rows = move_axis(reshape(x, x.shape.replace(axis, ranks, size // ranks)), axis, 0)
    return _summed(rows, "reducescatter", ranks)


def gather_across_ranks(x: Value, ranks: int, axis: int) -> Value:
    """Every rank's `x`, joined along an axis."""
    axis = normalize_axis(axis, x.rank)
    rows = move_axis(collective(x, "allgather", ranks), 0, axis)
    return reshape(rows, x.shape.replace(axis, ranks * x.shape[axis]))
