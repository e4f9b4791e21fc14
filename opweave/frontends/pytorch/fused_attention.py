"""What tracing must know of PyTorch's fused attention ops, one for the CPU and three for CUDA."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._C import DispatchKey
from torch.fx import Graph, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from opweave.frontends.pytorch.upsampling import with_kernels

_WHOLE = torch.ops.aten.scaled_dot_product_attention.default
_STATISTICS = "logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset".split()


def _names(node: Node) -> list[str]:
    return [argument.name for argument in node.target._schema.arguments]


def has_no_dropout(node: Node) -> bool:
    """Whether it is such an op, or its derivative, and draws no random numbers."""
    if not str(node.target).startswith("aten._scaled_dot_product_"):
        return False
    return not (dict(zip(_names(node), node.args, strict=False)) | node.kwargs).get("dropout_p")


def drop_statistics(joint: Graph) -> None:
    """Our derivative works them out for itself, so the forward graph need not."""
    for node in filter(has_no_dropout, joint.nodes):
        for position, name in enumerate(_names(node)):
            if name in _STATISTICS:
                node.update_arg(position, None)


def _chosen(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: Any = 0.0, *rest: Any, **options: Any
) -> Any:
    with sdpa_kernel(SDPBackend.MATH) if dropout_p else nullcontext():
        composite = DispatchKey.CompositeImplicitAutograd
        return _WHOLE._op_dk(composite, q, k, v, mask, dropout_p, *rest, **options)


def unfused_with_dropout() -> AbstractContextManager[None]:
    """On CUDA, PyTorch would fuse attention with dropout too, which has no lowering."""
    keys = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    return with_kernels(_WHOLE, dict.fromkeys(keys, _chosen))
