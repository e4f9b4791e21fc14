"""A user's pass, which trades a little accuracy for speed.

opt-tool --load examples/fast_gelu_pass.py --fast-gelu=quick examples/mlp.mlir
"""

from opweave.dialect.mlir import ir
from opweave.passes import register_pass


@register_pass("fast-gelu")
def fast_gelu(module: ir.Module, form: str = "tanh") -> None:
    """Replace each exact GELU by an approximation: tanh or quick."""

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "ow.gelu" and "approximate" not in op.attributes:
            op.attributes["approximate"] = ir.StringAttr.get(form)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
