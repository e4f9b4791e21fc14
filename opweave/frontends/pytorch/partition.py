"""Cuts a graph into as few compiled regions as its fallbacks allow."""

import operator
from collections import defaultdict

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from opweave.frontends.pytorch.flow import Flow, example_of, is_store
from opweave.frontends.pytorch.lowerings import LOWERINGS, TAKES_COMPLEX, add_library_ops
from opweave.frontends.pytorch.tensors import DTYPES


def _refusal(node: Node) -> str | None:
    if node.target not in LOWERINGS and not is_store(node):
        return "it has no lowering"
    takes_complex = node.target in TAKES_COMPLEX or is_store(node)
    for tensor in tree_leaves([*map(example_of, (node, *node.all_input_nodes))]):
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            return "it has no lowering for tensors that are not dense"
        if tensor.dtype not in DTYPES or (tensor.is_complex() and not takes_complex):
            return f"it has no lowering for {tensor.dtype}"
    return None


def refusals(module: GraphModule) -> dict[Node, str]:
    """Why each node cannot be compiled, as far as that shows before it is lowered."""
    add_library_ops()
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return {
        node: reason
        for node in calls
        if node.target is not operator.getitem and (reason := _refusal(node))
    }


def partition(flow: Flow) -> list[list[Node] | Node]:
    """The regions, each a list of nodes, and the nodes that PyTorch runs, in running order.

    Every node goes in the earliest turn that it can. PyTorch has the even turns.
    """
    turns: dict[Node, int] = {}
    by_turn: dict[int, list[Node]] = defaultdict(list)
    last_effect = 0  # Effects, random numbers among them, keep their order.
    for node in flow.work:
        turn = max((turns.get(other, 0) for other in flow.awaited(node)), default=0)
        if node in flow.refused:
            if node.is_impure():
                turn = last_effect = max(turn, last_effect)
            turn += turn % 2
        elif node.target is operator.getitem:
            turn = turns[node.args[0]]
        else:
            turn |= 1
        turns[node] = turn
        by_turn[turn].append(node)
    steps: list[list[Node] | Node] = []
    for turn, nodes in sorted(by_turn.items()):
        steps += [nodes] if turn % 2 else nodes
    return steps
