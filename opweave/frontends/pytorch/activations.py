"""Splits a joint graph: chooses what the forward pass saves for the backward one, and how."""

import operator
from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from opweave.frontends.pytorch.flow import is_random

aten = torch.ops.aten


def split_joint(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    # Attention's derivative works its own statistics out, so the forward graph need not.
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in joint.graph.find_nodes(op="call_function", target=backward):
        node.update_arg(5, None)
    # A checkpoint could draw the same random numbers again only through PyTorch's own generator.
    for node in filter(is_random, joint.graph.nodes):
        for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
            if "recompute" in kept.meta:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *args, **kwargs)
