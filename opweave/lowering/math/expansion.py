"""Expands elementary functions into arithmetic, the same way for every back end."""

from dataclasses import replace

from opweave.dialect.core.scalar import Rewriter, Scalar
from opweave.kernel.stages import Kernel
from opweave.lowering.math.functions import EXPANSIONS


def _expand(node: Scalar) -> Scalar:
    return EXPANSIONS[node.op](*node.args) if node.op in EXPANSIONS else node


def expand_math(kernel: Kernel) -> Kernel:
    rewriter = Rewriter(change=_expand)
    return replace(kernel, stages=[stage.rewritten(rewriter) for stage in kernel.stages])
