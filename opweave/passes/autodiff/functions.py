"""`opt-tool --autodiff`: the derivative of a whole function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from opweave.dialect.core import graph
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Block, Value
from opweave.errors import DerivativeError
from opweave.passes.autodiff.forward import push
from opweave.passes.autodiff.reverse import linearize
from opweave.passes.registry import function_pass
from opweave.passes.simplify.buffers import Pure, without_buffers
from opweave.passes.simplify.canonicalize import canonical


def prepare(block: Block) -> Pure:
    """`block` as the transforms want it: without buffers, and with its idioms raised."""
    pure = without_buffers(block)
    return replace(pure, block=canonical(pure.block))


def _positions(function: Function, argnums: Sequence[int]) -> list[int]:
    floats = [i for i, x in enumerate(function.inputs) if x.dtype.is_inexact()]
    for number in (number for number in argnums if number not in floats):
        raise DerivativeError(f"@{function.name} has no float argument {number}")
    return list(argnums) or floats


@function_pass("autodiff", imports=True)
def autodiff(
    function: Function, mode: Literal["reverse", "forward"] = "reverse", argnums: Sequence[int] = ()
) -> list[Function]:
    """Add @NAME_vjp, or with mode=forward @NAME_jvp, in the float arguments or in argnums=0,1.

    The new function takes the inputs, and then a cotangent for each float result or a tangent for
    each chosen argument. It gives the results, and then their derivatives.
    """
    wrt, old, count = _positions(function, argnums), function.body, len(function.inputs)
    floats = [i for i, x in enumerate(old.outputs) if x.dtype.is_inexact()]
    seeded = [old.outputs[i] for i in floats] if mode == "reverse" else [old.args[i] for i in wrt]

    def body(*values: Value) -> Sequence[Value]:
        args = [*values[:count], *values[count + len(seeded) :]]
        seeds = dict(zip(floats if mode == "reverse" else wrt, values[count:], strict=False))
        operands, positions = pure.operands(args), range(len(pure.block.outputs))
        if mode == "reverse":
            outputs, pullback = linearize(pure.block, operands, wrt)
            return [*pure.finish(args, outputs), *pullback([*map(seeds.get, positions)])]
        tangents = [*map(seeds.get, range(len(args)))]
        results, found = push(pure.block, operands, tangents, [i in floats for i in positions])
        return [*pure.finish(args, results), *(found[i] for i in floats)]

    types = [x.type for x in old.args]
    with graph.isolated():
        pure = prepare(old)
        block = canonical(
            graph.build([*types[:count], *(x.tensor_type for x in seeded), *types[count:]], body)
        )
    return [
        function,
        Function(
            f"{function.name}_{'vjp' if mode == 'reverse' else 'jvp'}", block, function.weights
        ),
    ]
