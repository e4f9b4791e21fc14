"""Makes two reductions of one that would leave threads, or the lanes of vectors, idle."""

from collections.abc import Sequence
from typing import TypeAlias

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core.graph import Function, producer
from opweave.dialect.core.nodes import Op, Value
from opweave.dims import Size
from opweave.kernel.steps import is_long
from opweave.passes.analysis.traits import REDUCTIONS
from opweave.passes.registry import function_pass
from opweave.passes.simplify.folds import folded
from opweave.passes.simplify.rewriting import OutsideKernels

PARTS = {"cpu": 16, "gpu": 256}
LONG_REDUCTION = 2**16  # The elements that one task would read.
UNCACHED = 2**18  # With so many, fusing a task's passes over them gains nothing.
SHORT_RUN, COLUMNS = 32, 64  # Of the elements that lie side by side.

Limits: TypeAlias = dict[Size, int]  # For symbolic sizes, the static axes that they were cut from.


def _size(x: Value, axes: Sequence[int]) -> Size:
    return dims.product(x.shape[axis] for axis in axes)


def _has_few_tasks(x: Value, axes: Sequence[int], limits: Limits) -> bool:
    """On a CPU, a task has a run of the columns that follow the reduced axes."""
    length, count = _size(x, axes), PARTS[x.device.device_type]
    if x.device.is_cpu():  # There a pass that is wasted on a short reduction costs more than it.
        length = dims.product(limits.get(x.shape[axis], x.shape[axis]) for axis in axes)
    kept = _size(x, [axis for axis in range(x.rank) if axis not in axes])
    columns = _size(x, range(axes[-1] + 1, x.rank)) if x.device.is_cpu() else 1
    if not isinstance(columns, int) or columns == 0 or kept == 0:
        return False
    tasks, width = kept // columns * -(-columns // COLUMNS), min(columns, COLUMNS)
    if not isinstance(tasks, int):
        return x.device.is_cpu() and isinstance(length, int) and length * width >= UNCACHED
    if not isinstance(length, int):
        return kept == columns and tasks < count // 2
    return tasks < (count if columns == 1 else count // 2) and length * width >= LONG_REDUCTION


def _by_axes(op: Op, x: Value, first: Sequence[int], limits: Limits) -> Value:
    rest = tuple(axis for axis in op.axis if axis not in first)
    return op.again(_in_parts(op, x, tuple(first), limits), axis=rest)


def _by_chunks(op: Op, x: Value, axes: Sequence[int], axis: int) -> Value:
    count = PARTS[x.device.device_type]
    chunk = dims.ceil_divide(x.shape[axis], count)
    paddings = [
        chunk * count - x.shape[axis] if i == 2 * axis + 1 else 0 for i in range(2 * x.rank)
    ]
    neutral = REDUCTIONS[op.definition].neutral(x.dtype)
    parts = ops.reshape(ops.pad(x, paddings, value=neutral), x.shape.replace(axis, count, chunk))
    partial = op.again(parts, axis=tuple(a + (a >= axis) for a in axes))
    shape = [1 if a in axes else size for a, size in enumerate(x.shape)]
    return ops.reshape(op.again(partial, axis=(axis,)), shape)


def _in_parts(op: Op, x: Value, axes: tuple[int, ...], limits: Limits) -> Value:
    """What the reduction `op` makes of `x`, along its own axes or some of them."""
    long, count = [axis for axis in sorted(axes) if x.shape[axis] != 1], PARTS[x.device.device_type]
    if not long:
        return op.again(x, axis=axes)
    # As for groups of channels: a short last axis waits until the far ones are done.
    others = [axis for axis in range(x.rank) if axis not in axes and x.shape[axis] != 1]
    near = [axis for axis in long if others and axis > others[-1]]
    far = long[: len(long) - len(near)]
    if x.device.is_cpu() and near and not is_long(_size(x, near), SHORT_RUN):
        if is_long(_size(x, far), SHORT_RUN) and not producer(x, ops.windows):
            return _by_axes(op, x, far, limits)
    if not _has_few_tasks(x, long, limits):
        return op.again(x, axis=axes)
    for cut in range(1, len(long)) if x.device.is_cpu() else ():
        sizes = [x.shape[axis] for axis in long[:cut]]
        # A symbolic batch may be 1, so the parts need another axis beside it.
        parts = dims.product(size if isinstance(size, int) else 4 for size in sizes)
        if is_long(parts, count - 1) and is_long(_size(x, long[cut:]), SHORT_RUN):
            return op.again(op.again(x, axis=tuple(long[cut:])), axis=axes)
    axis = next((axis for axis in long if is_long(x.shape[axis], count - 1)), None)
    return op.again(x, axis=axes) if axis is None else _by_chunks(op, x, axes, axis)


class _Splitter(OutsideKernels):
    def __init__(self) -> None:
        super().__init__()
        self.limits: Limits = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.definition in REDUCTIONS:
            return [_in_parts(op, operands[0], op.axis, self.limits)]
        if op.definition is ops.slice_op:
            for whole, part in zip(operands[0].shape, op.result.shape, strict=True):
                limit = self.limits.get(whole, whole)
                if isinstance(limit, int) and not isinstance(part, int):
                    self.limits[part] = min(limit, self.limits.get(part, limit))
        if op.definition is ops.while_op and op.independent and operands[0].device.is_cpu():
            return self.copy_whole(op, operands)  # Its trips keep the threads busy.
        return super().visit(op, operands)


@function_pass("split-reductions")
def split_reductions(function: Function) -> Function:
    """Make two reductions of each decomposed one that would leave threads or lanes idle."""
    return folded(_Splitter().function(function))
