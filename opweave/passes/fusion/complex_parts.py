"""Computes with the real and imaginary parts of complex tensors, each as a tensor of its own.

In the new function, a complex value is the `ow.complex` of its parts, which its readers take
directly. The two are side by side only where the host sees them: in arguments, results and buffers.
"""

from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.graph import Function, producer
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dtypes import real_dtype
from opweave.passes.registry import function_pass
from opweave.passes.simplify.folds import folded

PARTS = (ops.complex_op, ops.real_op, ops.imag_op)
# Beside the ops that are marked as linear.
_ON_EACH_PART = (ops.put, ops.cumulative, ops.spread_windows, ops.barrier, ops.move)


def _parts(x: Value) -> Sequence[Value]:
    if not x.dtype.is_complex():
        return [x]
    if made := producer(x, ops.complex_op):
        return made.operands
    pairs = ops.as_pairs(x)
    return [ops.reshape(ops.narrow(pairs, -1, i, 1), x.shape) for i in (0, 1)]


def _all_parts(values: Sequence[Value]) -> list[Value]:
    return [part for x in values for part in _parts(x)]


def _joined(parts: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    rest = iter(parts)
    return [
        ops.complex_op(next(rest), next(rest)) if x.dtype.is_complex() else next(rest) for x in like
    ]


def _interleaved(x: Value) -> Value:
    if not (made := producer(x, ops.complex_op)):
        return x
    return ops.as_complex(ops.concat([ops.reshape(p, [*x.shape, 1]) for p in made.operands], -1))


def _has_complex(op: Op) -> bool:
    return any(x.dtype.is_complex() for x in (*op.operands, *op.results))


class _Splitter(Cloner):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        definition = op.definition
        if definition is ops.complex_op or not _has_complex(op):
            return self.copy(op, operands)
        if definition in (ops.real_op, ops.imag_op):
            return [_parts(operands[0])[definition is ops.imag_op]]
        if definition in (ops.while_op, ops.cond_op):
            regions = [*map(self._with_parts, op.regions)]
            return _joined(definition.emit(_all_parts(operands), op.attrs, regions), op.results)
        if definition is ops.empty:
            type_ = op.result.tensor_type.cast(real_dtype(op.result.dtype))
            return [ops.complex_op(ops.empty(type_), ops.empty(type_))]
        if isinstance(definition, Elementwise) and (rule := definition.complex_rule):
            given = _joined(_all_parts(operands), operands)
            return self.inline(graph.build([], lambda: [rule(*given)]))
        if definition is ops.contract:
            return [ops.complex_product(op.again, *_joined(_all_parts(operands), operands))]
        if definition is ops.pad:
            real, imag = _parts(operands[0])
            return [ops.complex_op(op.again(real), op.again(imag, value=0))]
        if definition.is_linear or definition in _ON_EACH_PART:
            parts = [*map(_parts, operands)]
            halves = [op.again(*(x[side] for x in parts)) for side in (0, -1)]
            return halves[:1] if not op.result.dtype.is_complex() else [ops.complex_op(*halves)]
        return self.copy(op, [*map(_interleaved, operands)])

    def _with_parts(self, region: Block) -> Block:
        types = [
            x.type.cast(real_dtype(x.dtype))
            for x in region.args
            for _ in range(1 + x.dtype.is_complex())
        ]
        return graph.build(
            types, lambda *parts: _all_parts(self.inline(region, _joined(parts, region.args)))
        )


@function_pass("split-complex")
def split_complex(function: Function) -> Function:
    """Replace decomposed ops on complex numbers by ops on their real and imaginary parts."""
    old = function.body
    if not any(map(_has_complex, old.walk())):
        return function
    with graph.isolated():
        body = graph.build(
            [x.type for x in old.args],
            lambda *args: [*map(_interleaved, _Splitter().inline(old, args))],
        )
    return folded(Function(function.name, body, function.weights))
