"""The checker of the tensor level: what must hold of every function, after every pass."""

from opweave import dims
from opweave.dialect.core import graph
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.errors import ArgumentError, IRError, ShapeError

MOST_NESTING = 64  # Passes recurse into regions, and Python's stack is short.


def check_symbols(function: Function) -> None:
    """Raises unless every symbolic dim has a value before it is used, and nesting is in bounds."""

    def check(block: Block, known: set[str], depth: int) -> None:
        for op in block.ops:
            for region in op.regions:
                if depth >= MOST_NESTING and op.definition.name not in ("fusion", "tiled"):
                    message = f"loops, branches and subgraphs may nest {MOST_NESTING} deep at most"
                    raise ArgumentError(message, source=op.source)
                check(region, set(known), depth + 1)
            known |= op.binds
            if unknown := sorted(op.symbols() - known):
                error = ShapeError(
                    f"the dim {unknown[0]} has no value here",
                    "A dim is named by an input's type, by ops.rebind or by an op's out_dim.",
                    op.source,
                )
                error.op = op.definition.name
                raise error

    sizes = [size for argument in function.inputs for size in argument.shape]
    named = {name for size in sizes if (name := dims.symbol_name(size))}
    if unknown := sorted(dims.symbols(*(s for a in function.body.args for s in a.shape)) - named):
        raise ShapeError(f"the dim {unknown[0]} must be a whole axis of some input")
    check(function.body, named, 0)


def check_function(function: Function) -> None:
    """Raises unless each value is defined before its uses, and has its op's type."""
    with graph.isolated():
        _check_block(function.body, set())
    check_symbols(function)


def _check_block(block: Block, outside: set[Value]) -> None:
    visible = {*outside, *block.args}
    for op in block.ops:
        if not visible.issuperset(op.operands):
            raise _fault(op, "uses a value that is not defined before it")
        for region in op.regions:
            _check_block(region, set() if op.definition.name == "fusion" else visible)
        with graph.at(op):
            inferred = list(op.definition.infer(op.operands, op.attrs, op.regions))
        if inferred != (stated := [x.type for x in op.results]):
            raise _fault(op, f"gives {inferred}, but its results are {stated}")
        visible.update(op.results)
    if not visible.issuperset(block.outputs):
        raise IRError("a block gives a value that is not defined in it or before it")


def _fault(op: Op, message: str) -> IRError:
    return IRError(f"ow.{op.definition.name} {message}", source=op.source)
