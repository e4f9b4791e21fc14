"""Rewrites that keep every bit of every result."""

from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner, expansion_of
from opweave.dialect.core.definition import DEFINITIONS
from opweave.dialect.core.graph import Function, producer
from opweave.dialect.core.nodes import Op, Value
from opweave.passes.simplify.rewriting import Rules, rewrite

folds = Rules()


def folded(function: Function) -> Function:
    with graph.isolated():
        return Function(function.name, rewrite(function.body, folds), function.weights)


@folds.rule(ops.call_op)
def inline_call(op: Op) -> Sequence[Value]:
    """A subgraph becomes part of its caller, so that fusion sees through it."""
    return Cloner().inline(op.regions[0])


@folds.rule(ops.cond_op)
def take_known_branch(op: Op) -> Sequence[Value] | None:
    """cond(true, a, b) -> a."""
    known = ops.splat_value(op.operands[0])
    if known is None or any(inner.binds for region in op.regions for inner in region.ops):
        return None
    return Cloner().inline(op.regions[0 if known else 1])


@folds.rule(ops.transpose, ops.squeeze, ops.unsqueeze, ops.flatten, DEFINITIONS["range"])
def spell_as_primitive(op: Op) -> Sequence[Value]:
    """Each view has one spelling, so that the other rules need to know only that one."""
    return Cloner().inline(expansion_of(op), op.operands)


@folds.rule(ops.reshape_op, ops.broadcast_op, ops.rebind_op, ops.cast, ops.transfer_to)
def drop_conversion_to_same_type(op: Op) -> Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


@folds.rule(ops.reshape_op, ops.broadcast_op)
def skip_same_view(outer: Op) -> Value | None:
    """reshape(reshape(x)) -> reshape(x), and the same for broadcasts.

    Not if the inner one has a size that is checked at run time.
    """
    inner = producer(outer.operands[0], outer.definition)
    if inner is None or inner.definition.requirements(inner):
        return None
    return outer.again(inner.operands[0])


@folds.rule(ops.permute)
def merge_permutes(outer: Op) -> Value | None:
    """permute(permute(x, p), q) -> permute(x, [p[i] for i in q]), or x if that is sorted."""
    (x,) = outer.operands
    if list(outer.dims) == sorted(outer.dims):
        return x
    inner = producer(x, ops.permute)
    return ops.permute(inner.operands[0], [inner.dims[i] for i in outer.dims]) if inner else None


@folds.rule(ops.permute)
def turn_routed_outer(op: Op) -> Value | None:
    """The gradient of the experts is made in the order in which they are stored."""
    outer = producer(op.operands[0], DEFINITIONS["routed_outer"])
    if outer is None or tuple(op.dims) != (0, 2, 1):
        return None
    x, y, ids = outer.operands
    return outer.again(y, x, ids)


@folds.rule(ops.slice_op)
def drop_whole_slice(op: Op) -> Value | None:
    (x,) = op.operands
    whole = x.shape == op.shape and set(op.starts) <= {0} and set(op.steps) <= {1}
    return x if whole else None


@folds.rule(ops.slice_op)
def crop_before_adding_windows(op: Op) -> Value | None:
    """slice(overlap_add(x)), once that is a sum, adds up only the positions that it keeps."""
    view = producer(op.operands[0], ops.reshape_op)
    total = view and producer(view.operands[0], ops.sum)
    if not (total and (spread := producer(total.operands[0], ops.spread_windows))):
        return None
    rank, shape = op.result.rank, spread.result.shape
    if shape[:rank] != op.operands[0].shape or total.axis != tuple(range(rank, len(shape))):
        return None
    box = (*op.starts, *[0] * len(total.axis)), (*op.steps, *[1] * len(total.axis))
    kept = ops.slice_op(spread.result, *box, [*op.shape, *shape[rank:]])
    return ops.reshape(total.again(kept), op.shape)


@folds.rule(ops.pad)
def drop_empty_padding(op: Op) -> Value | None:
    return op.operands[0] if set(op.paddings) <= {0} else None


@folds.rule(ops.pad)
def merge_paddings(outer: Op) -> Value | None:
    inner = producer(outer.operands[0], ops.pad)
    if inner is None or inner.key()[2:] != outer.key()[2:] or not inner.result.type.is_static:
        return None
    paddings = [a + b for a, b in zip(inner.paddings, outer.paddings, strict=True)]
    return ops.pad(inner.operands[0], paddings, value=outer.value)


@folds.rule(ops.concat)
def drop_lone_concat(op: Op) -> Value | None:
    return op.operands[0] if len(op.operands) == 1 else None


@folds.rule(ops.mul, ops.div)
def drop_factor_of_one(op: Op) -> Value | None:
    """x * 1 -> x. There is no rule for x * 0 or x + 0, which NaN and -0.0 would break."""
    lhs, rhs = op.operands
    if ops.splat_value(rhs) == 1:
        return lhs
    return rhs if op.definition is ops.mul and ops.splat_value(lhs) == 1 else None


@folds.rule(ops.negate, ops.logical_not)
def cancel_negations(outer: Op) -> Value | None:
    inner = producer(outer.operands[0], outer.definition)
    return inner.operands[0] if inner else None


@folds.rule(ops.cast)
def cast_before_permuting(op: Op) -> Value | None:
    """cast(permute(x)) -> permute(cast(x)), which lets a contraction absorb the permute."""
    inner = producer(op.operands[0], ops.permute)
    if inner is None or not op.operands[0].dtype.is_half():
        return None
    return inner.again(op.again(inner.operands[0]))


@folds.rule(ops.contract)
def absorb_permute(op: Op) -> Value | None:
    """contract(a, permute(b)) -> contract(a, b), with the letters of `b` reordered.

    Not for windows: there the permute puts the summed letters in the order of memory.
    """
    *parts, out = ops.letters_of(op.subscripts)
    for side, operand in enumerate(op.operands):
        inner = producer(operand, ops.permute)
        if inner and not producer(inner.operands[0], ops.windows):
            operands = list(op.operands)
            operands[side] = inner.operands[0]
            parts[side] = "".join(parts[side][inner.dims.index(i)] for i in range(operand.rank))
            return op.again(*operands, subscripts=f"{parts[0]},{parts[1]}->{out}")
    return None


@folds.rule(ops.while_op)
def capture_unchanged_state(op: Op) -> Sequence[Value] | None:
    """State that the body passes on as it is becomes a capture, which needs no tape."""
    test, body = op.regions
    pairs = enumerate(zip(body.args, body.outputs, strict=True))
    moving = [i for i, (before, after) in pairs if before is not after]
    if len(moving) == len(op.operands):
        return None

    def merged(state: Sequence[Value]) -> list[Value]:
        by_position = dict(zip(moving, state, strict=True))
        return [by_position.get(i, initial) for i, initial in enumerate(op.operands)]

    def step(*state: Value) -> list[Value]:
        outputs = Cloner().inline(body, merged(state))
        return [outputs[i] for i in moving]

    initial, types = [op.operands[i] for i in moving], [op.operands[i].type for i in moving]
    predicate = graph.build(types, lambda *state: Cloner().inline(test, merged(state)))
    return merged(ops.while_op(initial, predicate, graph.build(types, step), **op.attrs))
