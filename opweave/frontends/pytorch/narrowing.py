"""Keeps an f32 weight as bf16 where that loses no bit, as when its checkpoint was in bf16.

The arithmetic stays f32. A product with few rows waits on memory, and then reads half as much.
"""

import sys
from typing import Any

import torch
from torch.fx import Node

from opweave.dsl import DType
from opweave.frontends.pytorch.tensors import to_array

aten = torch.ops.aten

FEWEST_ELEMENTS = 2**16
# The operand that each of these ops can read as it is stored, without widening it first.
_READS_NARROW = {aten.mm.default: 1, aten.addmm.default: 2, aten.embedding.default: 0}
_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)


def _is_read_narrow(node: Node) -> bool:
    return all(
        _is_read_narrow(user)
        if user.target in _TRANSPOSES
        else [i for i, x in enumerate(user.args) if x is node] == [_READS_NARROW.get(user.target)]
        for user in node.users
    )


def stored_form(node: Node, tensor: Any) -> Any:
    """A view of the weight that `node` stands for: of all its bits, or of their upper halves."""
    array = to_array(tensor)
    is_matrix = tensor.dtype is torch.float32 and tensor.ndim == 2 and tensor.is_contiguous()
    if not (is_matrix and array.size >= FEWEST_ELEMENTS and _is_read_narrow(node)):
        return array
    halves, upper = array.view("u2"), int(sys.byteorder == "little")
    lower = halves[:, 1 - upper :: 2]
    if lower[0].any() or lower.any():  # For most weights, the first row tells.
        return array
    return halves[:, upper::2].view(DType.bfloat16.to_numpy())
