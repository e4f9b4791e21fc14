"""Takes a module from any stage before the target back to one function, as tracing gives it."""

from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.graph import Function, WeightSource
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.types import Type
from opweave.errors import IRError
from opweave.passes.analysis.dead_code import prune
from opweave.passes.module import Module
from opweave.passes.weights.panels import panel_product, qmatmul_from_panels


def with_plain_weights(function: Function, module: Module) -> Function:
    """`function`, taking the weights themselves and preparing them in each call."""
    if not any(weight.prepared_by for weight in function.weights):
        return function
    preparers = {found.name: found.body for found in module.functions}
    count, types = len(function.inputs), dict[str, Type]()
    for weight, x in zip(function.weights, function.body.args[count:], strict=True):
        body = preparers[weight.prepared_by] if weight.prepared_by else None
        sources = body.args if body else [x]
        pairs = zip(weight.names, sources, strict=False)
        agree = all(types.setdefault(name, source.type) == source.type for name, source in pairs)
        if not agree or len(sources) != len(weight.names) or (body and body.types != [x.type]):
            raise IRError(f"the weights {list(weight.names)} are not of the types that use them")
    names = sorted(types, key=lambda name: (len(name), name))  # So weight2 precedes weight10.

    def run(*args: Value) -> list[Value]:
        named, prepared = dict(zip(names, args[count:], strict=True)), list[Value]()
        for weight in function.weights:
            sources = [named[name] for name in weight.names]
            by = weight.prepared_by
            prepared += Cloner().inline(preparers[by], sources) if by else sources
        return Cloner().inline(function.body, [*args[:count], *prepared])

    with graph.isolated():
        block = graph.build([*(x.type for x in function.inputs), *(types[x] for x in names)], run)
    return Function(function.name, block, [WeightSource((name,)) for name in names])


class _Unfuser(Cloner):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.definition is ops.fusion:
            return self.inline(op.regions[0], operands)
        if op.definition is ops.move:
            return [ops.transfer_to(operands[0], op.device)]
        if op.definition is panel_product:
            return [qmatmul_from_panels(op, operands)]
        return self.copy(op, operands)


def as_traced(module: Module) -> Function:
    """The module's first function. Its launches must have been read as their kernels."""
    function = with_plain_weights(module.functions[0], module)
    if any(op.definition in (ops.fusion, ops.move, panel_product) for op in function.body.walk()):
        function = _Unfuser().function(function)
        prune(function.body)
    return function
