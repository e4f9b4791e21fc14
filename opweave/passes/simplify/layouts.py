"""Cancels the changes of layout in a network that is written with its channels first.

A convolution or a pool works with the channels last, between two permutes. The second is moved
down through the ops that do not care about layout, until it meets the first of the next layer.
"""

from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.graph import Function, producer
from opweave.dialect.core.nodes import Op, Value
from opweave.passes.analysis.traits import REDUCTIONS
from opweave.passes.registry import function_pass
from opweave.passes.simplify.folds import folded
from opweave.passes.simplify.rewriting import OutsideKernels


def _to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _is_pending(x: Value) -> bool:
    """Whether `x` is a tensor with its channels last that was permuted to have them first."""
    op = producer(x, ops.permute)
    return op is not None and x.rank > 2 and op.dims == _to_first(x.rank)


def _permuted(x: Value, order: Sequence[int]) -> Value:
    """`permute(x, order)`, done on what `x` is made of wherever that is smaller or cancels."""
    shape = [x.shape[axis] for axis in order]
    if list(order) == sorted(order):
        return x
    if op := producer(x, ops.permute):
        return _permuted(op.operands[0], [op.dims[axis] for axis in order])
    if producer(x, ops.empty):
        return ops.empty(x.type.with_shape(shape))
    if op := producer(x, ops.broadcast_op):
        (small,) = op.operands
        if small.rank and small.rank < x.rank:
            small = ops.reshape(small, [*[1] * (x.rank - small.rank), *small.shape])
        return ops.broadcast_to(_permuted(small, order) if small.rank else small, shape)
    long = [axis for axis in order if x.shape[axis] != 1]
    return ops.reshape(x, shape) if long == sorted(long) else ops.permute(x, order)


def laid_out(x: Value, order: Sequence[int]) -> Value:
    """A copy of `x` with its axes in `order`. Axes that are mirrored are copied as they lie."""
    view = producer(x, ops.slice_op)
    if view and view.operands[0].shape == x.shape and set(view.steps) <= {1, -1}:
        box = (tuple(each[axis] for axis in order) for each in (view.starts, view.steps, x.shape))
        return ops.slice_op(laid_out(view.operands[0], order), *box)
    return ops.barrier(ops.permute(x, order), [])


def _with_channels_last(op: Op, operands: Sequence[Value]) -> Value | None:
    """What `op` computes, with its channels last, if it can work on them so."""
    definition, rank, x = op.definition, op.result.rank, operands[0]
    if definition is ops.reshape_op:
        if rank < 3 or op.shape[:2] != x.shape[:2]:
            return None
        shape = [op.shape[axis] for axis in _to_last(rank)]
        return ops.reshape(_permuted(x, _to_last(x.rank)), shape)
    order = _to_last(rank)

    def moved(per_axis: Sequence[object]) -> tuple[object, ...]:
        return tuple(per_axis[axis] for axis in order)

    if isinstance(definition, Elementwise):
        return op.again(*(_permuted(x, order) for x in operands))
    if definition in REDUCTIONS:
        return op.again(_permuted(x, order), axis=tuple(sorted(map(order.index, op.axis))))
    if definition is ops.concat:
        return ops.concat([_permuted(x, order) for x in operands], order.index(op.axis))
    if definition is ops.pad:
        paddings = [side for axis in order for side in op.paddings[2 * axis : 2 * axis + 2]]
        return ops.pad(_permuted(x, order), paddings, value=op.value)
    if definition is ops.slice_op:
        return ops.slice_op(_permuted(x, order), *map(moved, (op.starts, op.steps, op.shape)))
    if definition is ops.rebind_op:
        return ops.rebind_op(_permuted(x, order), moved(op.shape), op.message)
    # The pieces of a concat. An update of anything else may be in place, and must stay so.
    if definition is ops.update_slice and (producer(x, ops.empty) or _is_pending(x)):
        tensors = (_permuted(x, order) for x in operands[:2])
        return ops.update_slice(*tensors, moved(operands[2:]), moved(op.steps))
    return None


class _Sinker(OutsideKernels):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if len(op.results) == 1 and not op.regions and any(map(_is_pending, operands)):
            if op.definition is ops.permute:
                return [_permuted(operands[0], op.dims)]
            if (found := _with_channels_last(op, operands)) is not None:
                return [ops.permute(found, _to_first(found.rank))]
        return super().visit(op, operands)


@function_pass("cancel-layouts")
def cancel_layouts(function: Function) -> Function:
    """Keep the channels last between the convolutions and pools of a decomposed function."""
    every = list(function.body.walk())
    has_windows = any(op.definition in (ops.windows, ops.spread_windows) for op in every)
    if not (has_windows and any(_is_pending(x) for op in every for x in op.results)):
        return function
    return folded(_Sinker().function(function))
