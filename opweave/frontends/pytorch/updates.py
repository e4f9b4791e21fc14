"""Orders the nodes of a graph that updates its inputs, so that each update is made in place."""

from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from opweave.frontends.pytorch.flow import example_of, is_elementwise, is_store

MOST_NODES = 48  # Of the arithmetic before one store.


def _arithmetic(store: Node, among: set[Node]) -> set[Node]:
    """The elementwise nodes that lead to a store, and have its shape."""
    found, pending, shape = set[Node](), [store.args[1]], str(example_of(store).shape)
    while pending and len(found) < MOST_NODES:
        node = pending.pop()
        if node in among and node not in found and is_elementwise(node):
            if isinstance(x := example_of(node), torch.Tensor) and str(x.shape) == shape:
                found.add(node)
                pending += node.all_input_nodes
    return found


def in_order(nodes: Sequence[Node]) -> Iterator[Node]:
    """A store comes straight after its value, which can then be computed in the buffer.

    Stores that share arithmetic, as a parameter's and its moments' do, come together after all of
    it. No other store then comes between, so one kernel makes them all.
    """
    among, groups = set(nodes), dict[Node, set[Node]]()
    for store in filter(is_store, nodes):
        group = {store, store.args[1]} & among | _arithmetic(store, among)
        group = group.union(*(groups[node] for node in group if node in groups))
        groups |= dict.fromkeys(group, group)
    for node in nodes:
        group = groups.get(node, set())
        stores = sorted(filter(is_store, group))
        values = sorted(group - set(stores)) or [node]
        if len(stores) < 2:
            yield node
        if group and node is values[-1]:
            yield from (*values, *stores)
