"""Expands elementary functions into arithmetic, the same way for every back end."""

from dataclasses import replace
from typing import Any

from opweave.dialect.convert import is_kernel
from opweave.dialect.mlir import ir
from opweave.dialect.scalar import Rewriter, Scalar
from opweave.lowering.elementary import EXPANSIONS
from opweave.lowering.linalg.reader import read_kernel
from opweave.lowering.linalg.writer import write_kernel
from opweave.passes.kernel import Kernel
from opweave.passes.registry import module_like, read_or_keep, register_pass


def _expand(node: Scalar) -> Scalar:
    return EXPANSIONS[node.op](*node.args) if node.op in EXPANSIONS else node


def expand_math(kernel: Kernel) -> Kernel:
    rewriter = Rewriter(change=_expand)
    return replace(kernel, stages=[stage.rewritten(rewriter) for stage in kernel.stages])


@register_pass("expand-math")
def _(module: Any) -> Any:
    """Replace exp, log and the other elementary functions in each kernel by arithmetic."""
    result = module_like(module)
    for op in module.body.operations:
        if is_kernel(op):
            kernel = expand_math(read_kernel(op))
            write_kernel(result, op.attributes["sym_name"].value, kernel)
        else:
            read_or_keep(op, compiles=True)
            op.operation.clone(ip=ir.InsertionPoint(result.body))
    return result
