"""Folds a batch norm, or any scale and shift by weights, into the convolution before it.

`(conv(x, w) - mean) * scale + bias` becomes `conv(x, w * scale) + (bias - mean * scale)`, whose
two new weights `prepare-weights` then computes once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opweave.dialect import ops
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.graph import Function, producer
from opweave.dialect.core.nodes import Op, Value
from opweave.passes.registry import function_pass
from opweave.passes.simplify.folds import folded


@dataclass(frozen=True)
class _Affine:
    """`product * scale + shift`, with a vector for the last axis in each place or None."""

    product: Op
    scale: Value | None = None
    shift: Value | None = None


def _is_over_windows(x: Value) -> bool:
    while op := producer(x, ops.permute, ops.reshape_op):
        x = op.operands[0]
    return producer(x, ops.windows) is not None


class _Folder(Cloner):
    def __init__(self, function: Function) -> None:
        super().__init__()
        body = function.body
        self.uses = Counter([*(x for op in body.walk() for x in op.operands), *body.outputs])
        self.constant = set(body.args[len(function.inputs) :])
        self.affine: dict[Value, _Affine] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if len(op.results) != 1 or op.regions or op.effects:
            return self.copy(op, operands)
        if all(x in self.constant for x in op.operands) and not op.symbols():
            self.constant.add(op.result)
        elif found := self._affine(op):
            self.affine[op.result] = found
            if found.scale is not None:  # The copies of the ops before it are then dead.
                return [self._emit(found, op.result)]
        return self.copy(op, operands)

    def _vector(self, x: Value) -> Value | None:
        """The weight that `x` repeats, if it has one element for each position of the last axis."""
        op = producer(x, ops.broadcast_op)
        small = op.operands[0] if op else x
        fits = small in self.constant and small.shape[-1:] == (small.type.size,) == x.shape[-1:]
        return ops.reshape(self[small], x.shape[-1:]) if fits else None

    def _affine(self, op: Op) -> _Affine | None:
        if op.definition is ops.contract:
            patches, weight = op.operands
            is_own = weight in self.constant and self.uses[weight] == 1 and weight.dtype.is_float()
            _, letters, out = ops.letters_of(op.subscripts)
            return (
                _Affine(op) if is_own and _is_over_windows(patches) and out[-1] in letters else None
            )
        x, other = op.operands[0] if op.operands else None, op.operands[-1:]
        if op.definition in (ops.add, ops.mul) and x not in self.affine:
            x, other = other[0], op.operands[:1]
        if x not in self.affine or self.uses[x] > 1:
            return None
        before = self.affine[x]
        if op.definition is ops.reshape_op:  # A grouped convolution merges its last two axes.
            _, letters, out = ops.letters_of(before.product.subscripts)
            merges = x is before.product.result and op.shape[:-1] == x.shape[:-2]
            return before if merges and out[-2] in letters else None
        if op.definition not in (ops.add, ops.sub, ops.mul):
            return None
        if (vector := self._vector(other[0])) is None:
            return None
        scale, shift = before.scale, before.shift
        if op.definition is ops.mul:
            scale = vector if scale is None else scale * vector
            return replace(before, scale=scale, shift=None if shift is None else shift * vector)
        vector = -vector if op.definition is ops.sub else vector
        return replace(before, shift=vector if shift is None else shift + vector)

    def _emit(self, affine: _Affine, like: Value) -> Value:
        product = affine.product
        patches, weight = (self[x] for x in product.operands)
        _, letters, out = ops.letters_of(product.subscripts)
        channels = out[like.rank - 1 :]
        scale = ops.reshape(affine.scale, product.result.shape[like.rank - 1 :])
        scale = ops.permute(scale, [channels.index(c) for c in letters if c in channels])
        sizes = [n if c in channels else 1 for c, n in zip(letters, weight.shape, strict=True)]
        y = ops.reshape(product.again(patches, weight * ops.reshape(scale, sizes)), like.shape)
        return y if affine.shift is None else y + affine.shift


@function_pass("fold-scales")
def fold_scales(function: Function) -> Function:
    """Fold each batch norm of a decomposed function into the weights of its convolution."""
    if not function.weights or not any(op.definition is ops.windows for op in function.body.walk()):
        return function
    folder = _Folder(function)
    result = folder.function(function)
    return folded(result) if any(a.scale is not None for a in folder.affine.values()) else function
