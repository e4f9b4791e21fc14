"""PyTorch's own decompositions, for the ops that have no lowering."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves

from opweave.frontends.pytorch.lowerings import LOWERINGS, is_expanded

# Their decompositions are right for complex tensors, and give only ops that take those.
_TAKE_COMPLEX = """
    _chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate addcdiv addr alias_copy
    as_strided_copy block_diag channel_shuffle col2im count_nonzero diag_embed diagonal_backward
    diagonal_copy dist expand_copy im2col lerp linalg_cross linalg_vector_norm narrow_copy norm
    permute_copy pixel_shuffle pixel_unshuffle renorm roll rot90 select_backward sigmoid_backward
    sinc split_with_sizes_copy squeeze_copy std std_mean t_copy tanh_backward trace
    transpose_copy unbind_copy unfold_backward unfold_copy unsqueeze_copy
"""


def _takes_complex(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.startswith("_foreach_") or name in _TAKE_COMPLEX.split()


def _of_real_tensors(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """An op on complex tensors stays whole: its parts might be wrong, or each fall back."""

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
    is_kept = op in LOWERINGS or op.name().startswith(("aten::sym_", "aten::_assert"))
    return not (is_kept or op._schema.is_mutable or not _is_dispatched(op) or is_expanded(op))


_SAME_NAME = "abs add clamp_max clamp_min div exp lerp mul neg pow reciprocal rsqrt sign sqrt sub"
# What each op on lists of tensors, which optimisers use, does to one of them.
_FOR_EACH = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "addcdiv": lambda x, a, b, value=1: x + value * (a / b),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "copy": torch.ops.aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    if len(args) == 4 and isinstance(args[3], torch.Tensor):  # A factor for each, as a vector.
        args = (*args[:3], args[3].unbind())
    columns = (x if isinstance(x, list | tuple) else [x] * count for x in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _linspace(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Eager mode makes the ends whole for an integer result. Its decomposition does not."""
    dtype = kwargs.get("dtype")
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        args = tuple(x.long() if isinstance(x, torch.Tensor) else torch.sym_int(x) for x in args)
    return decompose(*args, **kwargs)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(decomposition_table)
    for op, decompose in decomposition_table.items():
        if getattr(op, "overloadpacket", None) is torch.ops.aten.linspace:
            table[op] = functools.partial(_linspace, decompose)
    for name, function in _FOR_EACH.items():
        packet = getattr(torch.ops.aten, f"_foreach_{name}")
        overloads = (getattr(packet, overload) for overload in packet.overloads())
        table |= dict.fromkeys(overloads, functools.partial(_for_each, function))
    wanted = {op: f for op, f in table.items() if _is_wanted(op)}
    return {op: f if _takes_complex(op) else _of_real_tensors(f) for op, f in wanted.items()}
