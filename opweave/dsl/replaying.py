"""`dsl.from_mlir`: a graph whose function emits traced IR again."""

from collections.abc import Mapping, Sequence
from typing import Any

from opweave.dialect import ops
from opweave.dialect.cloning import Cloner
from opweave.dialect.graph import Function
from opweave.dialect.value import Value
from opweave.dsl import shipping
from opweave.dsl.graphs import GraphFunction
from opweave.errors import ArgumentError


def _replay(function: Function, args: Sequence[Value]) -> list[Value]:
    """Emits a traced function on `args`, declaring its weights by their names."""
    weights = zip(function.weights, function.body.args[len(function.inputs) :], strict=True)
    declared = [ops.constant_external(source.names[0], x.tensor_type) for source, x in weights]
    return Cloner().inline(function.body, [*args, *declared])


def from_mlir(text: str, weights: Mapping[str, Any] | None = None) -> GraphFunction:
    """A graph from traced IR: the module's `@main`, or else its first function.

    `weights` has an array for the name in each `ow.weight` argument.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"from_mlir takes the text of a module, not a {type(text).__name__}")
    return from_function(shipping.read_traced(text), weights, "cpu")


def from_function(
    function: Function, weights: Mapping[str, Any] | None, device: str
) -> GraphFunction:
    def run(*args: Value) -> Any:
        results = _replay(function, args)
        return results[0] if len(results) == 1 else tuple(results)

    run.__name__ = function.name
    return GraphFunction(run, [x.type for x in function.inputs], device, weights, ())
