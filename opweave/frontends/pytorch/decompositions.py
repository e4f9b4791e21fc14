"""PyTorch's own decompositions, for the ops that have no lowering."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves

from opweave.frontends.pytorch.flow import ASSERTIONS
from opweave.frontends.pytorch.lowerings import LOWERINGS, is_expanded


def _of_real_tensors(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """An op on complex tensors stays whole: its parts would each fall back."""

    def attempt(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in leaves)
        return NotImplemented if is_complex else decompose(*args, **kwargs)

    return attempt


def _is_dispatched(op: Any) -> bool:
    """Some overloads are TorchScript's functions of plain numbers."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def _is_wanted(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    is_kept = (
        op in LOWERINGS or op in ASSERTIONS or op.name().startswith(("aten::sym_", "aten::_assert"))
    )
    return not (is_kept or op._schema.is_mutable or not _is_dispatched(op) or is_expanded(op))


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: _of_real_tensors(f) for op, f in decomposition_table.items() if _is_wanted(op)}
