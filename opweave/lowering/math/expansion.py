"""Expands elementary functions into arithmetic, the same way for every back end."""

from collections.abc import Collection
from dataclasses import replace

from opweave.dialect.core.scalar import Rewriter, Scalar
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel
from opweave.lowering.math.functions import EXPANSIONS


def expand_math(kernel: Kernel, kept: Collection[str] = ()) -> Kernel:
    """The ops that are named in `kept` stay as they are in f32."""

    def expand(node: Scalar) -> Scalar:
        stays = node.op not in EXPANSIONS or (node.op in kept and node.dtype is DType.float32)
        return node if stays else EXPANSIONS[node.op](*node.args)

    rewriter = Rewriter(change=expand)
    return replace(kernel, stages=[stage.rewritten(rewriter) for stage in kernel.stages])
