"""Folds of a body's terms into a result: contractions, reductions, and scatters that combine."""

import math
import string
from collections.abc import Sequence
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Value
from opweave.dtypes import DType
from opweave.passes.importing import accesses
from opweave.passes.importing.lanes import Item, Lanes
from opweave.passes.importing.reader import reinterpreted
from opweave.passes.importing.scalars import as_signed, as_unsigned, compute
from opweave.passes.simplify.matching import unbroadcast

COMBINERS = {
    combiner.instruction(dtype): combiner
    for combiner in Combiner
    for dtype in (DType.float32, DType.int32, DType.uint32)
    if dtype in combiner.dtypes
} | {"arith.maxnumf": Combiner.MAX, "arith.minnumf": Combiner.MIN}


def instruction_of(op: Any, total: Any) -> str | None:
    """The associative op by which `op` takes a term into `total`, if there is one."""
    if op.name in ("arith.subf", "arith.subi") and op.operands[0] == total:
        return None if str(total.type) == "i1" else str(op.name).replace("sub", "add")
    if op.name == "math.fma" and op.operands[2] == total:
        return "arith.addf"
    return str(op.name) if op.name in COMBINERS else None


def as_operand(instruction: str, x: Value) -> Value:
    """`x` in a dtype for which its combiner means `instruction`."""
    return as_unsigned(x) if instruction.endswith("ui") else as_signed(x)


def as_result(x: Value, dtype: DType) -> Value:
    return (x & 1) != 0 if dtype is DType.bool else reinterpreted(x, dtype)


def fold(lanes: Lanes, index: Sequence[Item], instruction: str, x: Value, term: Value) -> Value:
    """`x` with the term of each point combined into the element at its index."""
    if instruction.endswith("numf"):
        return _fold_without_nans(lanes, index, instruction, x, term)
    combiner, axes = COMBINERS[instruction], accesses.walked_axes(lanes, x, index)
    term = as_operand(instruction, term)
    if axes is None:
        found = accesses.write(lanes, as_operand(instruction, x), index, term, combiner)
        return as_result(found, x.dtype)
    reduced = [axis for axis, extent in enumerate(lanes.shape) if extent != 1 and axis not in axes]
    total = _contraction(lanes, term, reduced, axes) if combiner is Combiner.ADD else None
    if total is None:
        own = term.shape if term.rank else [1] * len(lanes.shape)
        shape = [lanes.shape[axis] if axis in reduced else n for axis, n in enumerate(own)]
        folded = ops.reduce_by(promotion.conform(term, shape), combiner, reduced)
        total = accesses.arranged(lanes, x, axes, folded)
    total = as_result(ops.reshape(total, x.shape), x.dtype)
    is_plain = x.dtype is not DType.bool and not instruction.endswith("ui")
    if is_plain and ops.splat_value(x) == combiner.neutral(x.dtype):
        return total
    combined: Value = compute(instruction, x, total)
    return combined


def _fold_without_nans(
    lanes: Lanes, index: Sequence[Item], instruction: str, x: Value, term: Value
) -> Value:
    """A NaN counts only where there is nothing else."""
    combiner = COMBINERS[instruction]
    start, each = (ops.where(v != v, combiner.neutral(v.dtype), v) for v in (x, term))
    best = fold(lanes, index, combiner.instruction(x.dtype), start, each)
    if (first := ops.splat_value(x)) is not None and not math.isnan(first):
        return best
    return ops.where(fold(lanes, index, "arith.ori", x == x, term == term), best, math.nan)


def _contraction(
    lanes: Lanes, term: Value, reduced: Sequence[int], order: Sequence[int]
) -> Value | None:
    """The sum as an `ow.contract`, if it is of a product whose factors both have every loop."""
    product = producer(term, ops.mul)
    factors = [*map(unbroadcast, product.operands)] if product else []
    if not factors or any(x.rank != len(lanes.shape) for x in factors):
        return None
    axes = [[axis for axis, size in enumerate(x.shape) if size != 1] for x in factors]
    if not all(set(reduced) <= set(own) for own in axes):
        return None
    kept = [axis for axis in order if axis in axes[0] or axis in axes[1]]
    left, right, out = (
        "".join(string.ascii_letters[axis] for axis in own) for own in (*axes, kept)
    )
    a, b = (ops.reshape(x, [size for size in x.shape if size != 1]) for x in factors)
    total = ops.contract(
        a, b, f"{left},{right}->{out}", DType.float32 if a.dtype.is_half() else None
    )
    shape = [lanes.shape[axis] if axis in kept else 1 for axis in order]
    laid_out = ops.reshape(ops.convert(total, term.dtype), shape)
    return promotion.conform(laid_out, [lanes.shape[axis] for axis in order])
