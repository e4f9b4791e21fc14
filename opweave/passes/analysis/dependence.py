"""Which values depend on which, through branches and loops."""

from collections.abc import Iterable

from opweave.dialect import ops
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.nodes import Block, Op, Value


def _differentiable_inputs(op: Op) -> list[Value]:
    if isinstance(op.definition, Elementwise):
        return [x for i, x in enumerate(op.operands) if i in op.definition.partials]
    return list(op.operands[:1] if op.definition is ops.barrier else op.inputs)


def depends(block: Block, sources: Iterable[Value], smoothly: bool = False) -> set[Value]:
    """`sources`, and all that depends on them. If `smoothly`, only through derivatives."""
    reached = set(sources)

    def add(values: Iterable[Value]) -> None:
        reached.update(x for x in values if not smoothly or x.dtype.is_inexact())

    def follow(sources: Iterable[Value], targets: Iterable[Value]) -> None:
        add([target for source, target in zip(sources, targets, strict=True) if source in reached])

    def visit(block: Block) -> None:
        for op in block.ops:
            if not any(
                x in reached for x in (_differentiable_inputs(op) if smoothly else op.inputs)
            ):
                continue
            if op.definition is ops.while_op:
                test, body = op.regions
                follow(op.operands, body.args)
                count = -1
                while count != (count := len(reached)):
                    visit(body)
                    follow(body.outputs, body.args)
                follow(body.args, test.args)
                visit(test)
                follow(body.args, op.results)
                add(op.results if test.outputs[0] in reached else ())
            elif op.definition in (ops.cond_op, ops.checkpoint, ops.call_op, ops.tiled):
                for region in op.regions:
                    visit(region)
                    follow(region.outputs, op.results)
                add(op.results if any(x in reached for x in op.operands) else ())
            else:
                add([*op.results, *(x for x in op.operands if x.is_buffer)])

    visit(block)
    return reached


def influences(block: Block, outputs: Iterable[Value]) -> set[Value]:
    """The values in or captured by `block` in which `outputs` may have a derivative."""
    reached = {x for x in outputs if x.dtype.is_inexact()}
    for op in reversed(block.ops):
        if any(x in reached for x in (*op.results, *(x for x in op.operands if x.is_buffer))):
            reached.update(x for x in _differentiable_inputs(op) if x.dtype.is_inexact())
    return reached
