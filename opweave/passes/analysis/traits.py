"""The kinds of primitive that passes tell apart."""

from opweave.dialect import ops
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.nodes import Op, OpKind, Value

# These name their operand's memory anew, and so need no kernel even when they must be stored.
ALIASES = (
    ops.reshape_op,
    ops.rebind_op,
    ops.transfer_to,
    ops.barrier,
    ops.as_words,
    ops.as_pairs,
    ops.as_complex,
)
VIEWS = (*ALIASES[:3], ops.permute, ops.broadcast_op, ops.slice_op, ops.dynamic_slice, ops.windows)
IN_PLACE = (ops.update_slice, ops.put, ops.recurrence)  # They change their first operand.
CHECKED = (ops.take, ops.dynamic_slice, ops.update_slice, ops.put)  # An index may be out of range.
REDUCTIONS: dict[OpKind, Combiner] = {
    ops.sum: Combiner.ADD,
    ops.reduce_max: Combiner.MAX,
    ops.reduce_min: Combiner.MIN,
    ops.reduce_product: Combiner.MUL,
}
CUSTOM_RULES = (ops.custom_jvp, ops.custom_vjp)
FREE_COST = 24
MOST_SELECTED = 2  # Of the operands of a concat that other ops may fuse with.


def can_inline(op: Op) -> bool:
    if op.definition is ops.constant_op:
        return bool(op.value.size == 1)
    return op.definition.element_rule is not None


def _cost(x: Value, budget: int) -> int:
    """How much it costs to compute an element of `x` without memory, up to just over `budget`."""
    op = x.op
    if op is None or not can_inline(op) or op.definition in CHECKED:
        return budget + 1
    simple = op.definition in (ops.where, ops.cast) or not x.dtype.is_float()
    spent = 0 if not op.operands else 1 if simple or op.definition in VIEWS else 6
    for operand in op.operands:
        if spent <= budget:
            spent += _cost(operand, budget - spent)
    return spent


def is_free(x: Value) -> bool:
    """Whether `x` is a little arithmetic on constants and indices, cheaper than a load."""
    return _cost(x, FREE_COST) <= FREE_COST


def lane_side(op: Op) -> tuple[int, str] | None:
    """For a contraction, the operand that alone has the result's innermost axis, and its letter."""
    *parts, out = ops.letters_of(op.subscripts)
    long = [letter for letter, size in zip(out, op.result.shape, strict=True) if size != 1]
    sides = [side for side, letters in enumerate(parts) if long and long[-1] in letters]
    return (sides[0], long[-1]) if len(sides) == 1 else None


def lane_letters(op: Op) -> list[str]:
    """For a contraction in groups that are too narrow for register tiles, its innermost axes."""
    *parts, out = ops.letters_of(op.subscripts)
    long = {letter: size for letter, size in zip(out, op.result.shape, strict=True) if size != 1}
    letters, shared = list(long), set(parts[0]) & set(parts[1])
    if letters and letters[-1] in shared:
        return letters[-1:]
    is_narrow = len(letters) > 1 and letters[-2] in shared and long[letters[-1]] in (2, 4, 8)
    return letters[-2:] if is_narrow else []


def joins_many(op: Op) -> bool:
    """Whether it is a concat with code for each operand, which should repeat no consumer."""
    return op.definition is ops.concat and len(op.operands) > MOST_SELECTED
