"""The failures of linear algebra, for which eager mode raises `torch.linalg.LinAlgError`.

Compiled code raises `CheckError`, and its message tells these from other checks.
"""

import torch
from torch.fx import GraphModule

from opweave.dsl import Value, ops
from opweave.errors import CheckError

CHECK = torch.ops.aten._linalg_check_errors.default

_NOT_FINITE = "The algorithm failed to converge because the input contained non-finite values."
# By a part of the function's name. The first that fits counts.
_REASONS = {
    "inv": "The inversion could not be completed because the input matrix is singular.",
    "solve": "The solver failed because the input matrix is singular.",
    "cholesky": "The factorization failed because the input is not positive-definite.",
    "svd": _NOT_FINITE,
    "eig": _NOT_FINITE,
}
# Eager mode raises a plain `RuntimeError` for this one.
_ZERO_PIVOT = "A pivot is zero, and using it on lu_solve would result in a division by zero."


def check(succeeded: Value, function: str) -> None:
    """The graph raises unless PyTorch's `function` has `succeeded` for every matrix."""
    reason = next((text for part, text in _REASONS.items() if part in function), _ZERO_PIVOT)
    ops.check(succeeded, f"{function}: {reason}")


def is_one(error: CheckError) -> bool:
    return error.message.endswith(tuple(_REASONS.values()))


def unwrap_checks(module: GraphModule) -> None:
    """AOTAutograd wraps each check as an effect, with a token that is no tensor when it runs."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, op, *args = node.args
        if op is CHECK:
            for result in list(node.users):
                result.replace_all_uses_with(token)
                graph.erase_node(result)
            with graph.inserting_before(node):
                graph.call_function(op, tuple(args), node.kwargs).meta = node.meta | {"val": None}
            graph.erase_node(node)
