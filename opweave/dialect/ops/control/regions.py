"""Ops that mark a part of a program, and the ones that passes bring in."""

from collections.abc import Callable, Sequence
from typing import Any

from opweave import trees
from opweave.dialect.core.definition import primitive
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.core.types import Shape, TensorType, Type
from opweave.errors import ArgumentError, ShapeError

__all__ = [
    "barrier", "call", "call_op", "checkpoint", "custom_jvp", "custom_vjp", "fusion", "launch",
    "tiled",
]  # fmt: skip


def _applied(region: Block, args: Sequence[Value]) -> list[Type]:
    takes, given = [x.type for x in region.args], [x.type for x in args]
    if takes != given:
        raise ShapeError(f"the region takes {takes}, but is given {given}")
    return region.types


@primitive(name="call")
def call_op(body: Block, callee: str = "") -> list[Type]:
    """A subgraph, with its arguments already in place."""
    return _applied(body, [])


def call(graph: Callable[..., Any], *args: Any, prefix: str = "") -> list[Value]:
    """Calls another graph, and returns its results as a list.

    `prefix` goes before the names of the weights that it declares.
    """
    if not hasattr(graph, "_call_traced"):
        raise ArgumentError(f"call: expected a graph, got {graph!r}", "Wrap it in dsl.graph.")
    return list(trees.leaves(graph._call_traced(args, {}, prefix)))


@primitive()
def checkpoint(body: Block) -> list[Type]:
    """A region whose intermediates reverse mode computes again instead of keeping."""
    return _applied(body, [])


@primitive()
def custom_vjp(
    args: Sequence[Value], body: Block, forward: Block, backward: Block, name: str = ""
) -> list[Type]:
    """A region with its own reverse-mode rule.

    `forward` gives the results and then residuals; `backward` takes the residuals and a cotangent
    for each float result, and gives one for each float argument.
    """
    results, both = _applied(body, args), _applied(forward, args)
    floats = [t for t in results if t.dtype.is_inexact()]
    if both[: len(results)] != results:
        raise ShapeError(
            f"the forward rule gives {both[: len(results)]}, but {name} gives {results}"
        )
    if [x.type for x in backward.args] != both[len(results) :] + floats:
        raise ShapeError("the backward rule must take the residuals and the cotangents")
    if backward.types != (wanted := [x.type for x in args if x.dtype.is_inexact()]):
        raise ShapeError(f"the backward rule of {name} gives {backward.types}, not {wanted}")
    return results


@primitive()
def custom_jvp(args: Sequence[Value], body: Block, rule: Block, name: str = "") -> list[Type]:
    """A region with its own forward-mode rule.

    `rule` takes the arguments and a tangent for each float one. It gives the same of the results.
    """
    results = _applied(body, args)
    given = _applied(rule, [*args, *(x for x in args if x.dtype.is_inexact())])
    if given != (wanted := results + [t for t in results if t.dtype.is_inexact()]):
        raise ShapeError(f"the rule of {name} gives {given}, not {wanted}")
    return results


@primitive(spans_devices=True)
def barrier(x: Value, after: Sequence[Value]) -> TensorType:
    """`x`, but not before `after` are computed, and never merged with `x` itself."""
    return x.tensor_type


barrier.jvp(lambda op, tangent, *others: tangent)
barrier.vjp(lambda op, g: [g, *[None] * len(op.operands[1:])])
barrier.batch(lambda op, x, *after: barrier(x, after))


@primitive()
def tiled(
    body: Block,
    shared: str,
    band: str = "",
    low: DimParameter | None = None,
    high: DimParameter | None = None,
) -> list[Type]:
    """Contractions and row ops that run as one kernel, a tile of the `shared` letters at a time.

    Every value has the `shared` axes first, and contractions agree on their letters. If `band`
    is a letter, only its positions from `row + low` to `row + high` affect the results, where
    `row` is the position along the last shared letter.
    """
    return _applied(body, [])


@primitive()
def fusion(inputs: Sequence[Value], body: Block) -> list[Type]:
    """Ops that become one kernel."""
    return _applied(body, inputs)


@primitive(spans_devices=True)
def launch(
    inputs: Sequence[Value],
    kernel: str,
    sizes: Shape,
    types: Sequence[TensorType],
    failures: Sequence[Any] = (),
) -> list[Type]:
    """Runs a kernel function on tensors and the values of some dims.

    `failures` has a message, a file, a line and a function for each check in the kernel.
    """
    return list(types)
